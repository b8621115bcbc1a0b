"""Notes the pure calls of a forward pass, and gives a saved activation its recipe.

Every large storage that such a call reads or makes is marked, and so any write to it by anything else shows. An
activation has a recipe only if it comes from sources that are unchanged, through calls that were all noted.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage, nn

from offplan import _native
from offplan._features.recompute import pure as _pure
from offplan._features.recompute.calls import (
    CONSTANTS,
    MAX_CALLS,
    Call,
    Formula,
    Operand,
    Origin,
    UnrepeatableError,
    Value,
    mapped,
)
from offplan._features.recompute.casts import Casts
from offplan._features.recompute.recipes import Recipe, Snapshot
from offplan._memory import exports as _exports
from offplan._memory import threads as _threads
from offplan._memory.buffers import ACTIVATION, PARAMETER, Buffer
from offplan._step.models import FAST_PATHS
from offplan._step.operations import leaves
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._step.ticks import Ticker

NARROW_FLOATS = (torch.bfloat16, torch.float16)


def takes_fast_path(module: nn.Module) -> bool:
    return isinstance(module, FAST_PATHS) and not module.training


def narrowing(widening: Call, wide: Tensor, value: Value) -> Origin | None:
    """A way back to a whole narrow tensor that was cast to float32 and then saved, as norms do. Without it a narrow
    residual stream, which nothing saves, would lead back through the whole network."""
    narrow = widening.args[0] if widening.function in _pure.CASTS else None
    if not isinstance(narrow, Operand) or not isinstance(narrow.content, Value) or narrow.dtype not in NARROW_FLOATS:
        return None
    storage = narrow.content.storage()
    alike = wide.dtype == torch.float32 and (wide.shape, wide.stride()) == (narrow.shape, narrow.strides)
    if (
        not alike
        or narrow.offset
        or not wide.is_contiguous()
        or storage is None
        or storage.nbytes() != 2 * wide.numel()
    ):
        return None
    call = Call(Tensor.to, (Operand(wide, value), narrow.dtype), {}, widening.conditions, widening.tick)
    call.number = -1  # It stands in for the call that first made the narrow tensor.
    return Origin(call, 0, False)


class Tape(_private.FunctionMode):
    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.where = ticker, ticker.device.where
        self.installed = False
        self.call: Call | None = None  # The one under way.
        self.marked: list[weakref.ref[UntypedStorage]] = []
        self.casts = Casts(self.where.type)

    def begin_pass(self, model: nn.Module, trains: bool) -> None:
        wanted = trains and self.ticker.engine.wants() & _native.WANTS_TAPE and not self.installed
        if wanted and self.is_possible():
            self.__enter__()
            self.installed = True
        self.casts.begin_pass(model, self.installed)

    def is_possible(self) -> bool:
        if _private.function_mode_count() or _private.has_compiled() or self.ticker.buffers.addresses_fixed:
            return False
        return not any(map(takes_fast_path, self.ticker.models.fast.values()))

    def entering(self, module: nn.Module) -> None:
        """For what could not be foreseen when the pass began."""
        if takes_fast_path(module) or _private.is_compiled(module):
            self.close()
            self.casts.blind = True

    def end_pass(self) -> None:
        self.close()
        self.casts.end_pass()

    def close(self) -> None:
        """Leaves no mark where nothing needs one: PyTorch ignores `record_stream` on a marked storage."""
        self.installed = self.installed and not _private.remove_function_mode(self)
        while self.marked:
            storage = self.marked.pop()()
            if storage is not None and self.ticker.buffers.find_key(_private.key_of(storage)) is None:
                _private.unwatch(storage)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func not in _pure.FUNCTIONS:
            return func(*args, **kwargs)
        call = self.note(func, args, kwargs)
        if call is None:
            return func(*args, **kwargs)
        try:
            self.call = call
            result = func(*args, **kwargs)
        finally:
            self.call = None
        call.depth += max((value.origin.call.depth for value in call.reads if value.origin is not None), default=0)
        for position, tensor in enumerate(leaves(result)) if call.depth <= MAX_CALLS else ():
            self.value_of(tensor, Origin(call, position, False))
        return result

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call | None:
        if not self.ticker.attends():
            return None
        if self.casts.are_cached() and not self.casts.are_fresh(leaves((args, list(kwargs.values()))), self.mark):
            return None
        if not self.ticker.engine.wants() & _native.WANTS_CALLS or "out" in kwargs or not args:
            return None
        random = _pure.draws(function, args, kwargs)
        if _private.is_transformed() or _pure.is_tuned(function, self.where) or (random and _threads.others_may_draw()):
            return None
        try:
            args, kwargs = mapped(self.describe, args), {key: mapped(self.describe, v) for key, v in kwargs.items()}
        except UnrepeatableError:
            return None
        conditions = _pure.Conditions(self.where, random, function in _pure.CONFIGURABLE)
        return Call(function, args, kwargs, conditions, self.ticker.buffers.clock)

    def describe(self, argument: object) -> object:
        if isinstance(argument, CONSTANTS):
            return argument
        if not isinstance(argument, Tensor) or not _private.is_plain(argument):
            raise UnrepeatableError
        address, _, size = _native.peek(_private.storage_key(argument))
        if size < _native.MIN_BYTES and not address % _native.CPU_ALIGNMENT:
            if argument.device != self.where and (argument.dim() or not argument.is_cpu):
                raise UnrepeatableError
            return Operand(argument, _private.view(argument.untyped_storage()).clone().untyped_storage())
        value = self.value_of(argument, None)
        if value is None:
            raise UnrepeatableError
        return Operand(argument, value)

    def value_of(self, tensor: object, origin: Origin | None) -> Value | None:
        """What a large tensor's storage holds, which comes from `origin` unless it is known already."""
        key = _private.storage_key(tensor)
        if not key or not isinstance(tensor, Tensor) or _native.peek(key)[2] < _native.MIN_BYTES:
            return None
        return self.mark(tensor, origin)

    def mark(self, tensor: Tensor, origin: Origin | None = None) -> Value | None:
        key = _private.storage_key(tensor)
        if not key:
            return None
        storage, buffer = tensor.untyped_storage(), self.ticker.buffers.find_key(key)
        value = _private.note_of(storage)
        if isinstance(value, Value):
            return value
        if _exports.is_exported(storage) or (buffer is None and self.ticker.buffers.obstacle(tensor)):
            return None
        if buffer is not None and not buffer.note_writes():
            return None
        value = Value(storage, origin)
        _private.watch(storage, value)
        self.marked.append(value.storage)
        return value

    def source_of(self, value: Value) -> Buffer | None:
        storage = value.holder()
        buffer = None if storage is None else self.ticker.buffers.find_key(_private.key_of(storage))
        return buffer if buffer is not None and buffer.kind in (ACTIVATION, PARAMETER) else None

    def saving(self, tensor: Tensor, fresh: Buffer | None) -> None:
        """Comes before each save tick. `fresh` is the tensor's buffer, if that is new."""
        call = self.call
        if call is not None:
            call.saves += 1
        if fresh is None:
            return
        value = self.value_of(tensor, None if call is None else Origin(call, call.saves - 1, True))
        if value is None or value.origin is None:
            return
        if self.ticker.engine.wants() & _native.WANTS_RECIPE:
            self.ticker.call(self.derive, fresh, value)
        origin, value.origin = value.origin, None  # Later formulas start from here.
        way_back = None if origin.is_saved else narrowing(origin.call, tensor, value)
        if way_back is not None and self.source_of(origin.call.reads[0]) is None:
            origin.call.reads[0].origin = way_back

    def derive(self, buffer: Buffer, value: Value) -> None:
        try:
            formula = Formula(value, lambda read: self.source_of(read) is not None)
        except UnrepeatableError:
            return
        self.offer(buffer, formula, list(filter(None, map(self.source_of, formula.sources))))

    def offer(self, buffer: Buffer, formula: Formula, sources: list[Buffer]) -> None:
        self.ticker.engine.set_recipe(sources)
        buffer.recipe = Recipe(formula, [source.snapshot() or Snapshot(source) for source in sources])

    def unpacking(self, buffer: Buffer) -> None:
        """Comes before each unpack tick of a buffer."""
