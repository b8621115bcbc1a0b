"""Notes the pure calls of a forward pass, and gives a saved activation its recipe.

Every large storage that such a call reads or makes is marked, and so any write to it by anything else shows. An
activation has a recipe only if it comes from sources that are unchanged, through calls that were all noted.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from offplan import _native, _torch
from offplan._features.recompute import pure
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
from offplan._memory import exports
from offplan._memory.buffers import ACTIVATION, PARAMETER, Buffer
from offplan._step import features
from offplan._step.ticks import Ticker
from offplan._torch import compiling, leaves, patches
from offplan._torch.patches import Patches

# In evaluation these take a fused path that rounds differently, but not under a function mode.
FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
NARROW_FLOATS = (torch.bfloat16, torch.float16)


def takes_fast_path(module: nn.Module) -> bool:
    return isinstance(module, FAST_PATHS) and not module.training


def narrowing(widening: Call, wide: Tensor, value: Value) -> Origin | None:
    """A way back to a whole narrow tensor that was cast to float32 and then saved, as norms do. Without it a narrow
    residual stream, which nothing saves, would lead back through the whole network."""
    narrow = widening.args[0] if widening.function in pure.CASTS else None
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


class Tape(_torch.FunctionMode, features.Feature):
    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.where = ticker, ticker.device.where
        self.installed = False
        self.call: Call | None = None  # The one under way.
        self.marked: list[weakref.ref[UntypedStorage]] = []
        self.fast: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.casts, self.patches = Casts(self.where.type), Patches()
        self.patches.apply(
            {
                patches.CLEAR_CASTS: self.patches.around(None, self.casts.forget),
                patches.ENTER_AUTOCAST: self.patches.around(self.casts.entering_block, None),
            }
        )
        for name, root in ticker.models.living_roots().items():
            self.on_root(root, name)

    def on_root(self, module: nn.Module, name: str) -> None:
        self.fast.update({id(part): part for part in module.modules() if isinstance(part, FAST_PATHS)})

    def on_call(self, call: features.Call) -> None:
        wanted = call.with_gradients and self.ticker.engine.wants() & _native.WANTS_TAPE and not self.installed
        if wanted and self.is_possible():
            self.__enter__()
            self.installed = True
        self.casts.begin_pass(call.module, self.installed)
        self.on_entry(call.module)

    def is_possible(self) -> bool:
        if _torch.function_mode_count() or compiling.is_under_way() or self.ticker.buffers.addresses_fixed:
            return False
        return not any(map(takes_fast_path, self.fast.values()))

    def on_entry(self, module: nn.Module) -> None:
        """For what could not be foreseen when the pass began."""
        if self.installed and (takes_fast_path(module) or _torch.is_compiled(module)):
            self.stop()
            self.casts.blind = True

    def on_compiled_call(self) -> None:
        self.casts.blind = True

    def on_return(self) -> None:
        self.stop()
        self.casts.end_pass()

    def on_step_end(self) -> None:
        self.stop()

    def close(self) -> None:
        self.stop()
        self.patches.close()

    def stop(self) -> None:
        """Leaves no mark where nothing needs one: PyTorch ignores `record_stream` on a marked storage."""
        self.installed = self.installed and not _torch.remove_function_mode(self)
        while self.marked:
            storage = self.marked.pop()()
            is_bare = storage is None or self.ticker.buffers.find_key(_torch.key_of(storage)) is None
            if storage is not None and is_bare and not _native.number_of(storage):
                _torch.unwatch(storage)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func not in pure.FUNCTIONS or not self.is_wanted(args, kwargs):
            return func(*args, **kwargs)
        if pure.draws(func, args, kwargs):  # No other thread may draw between the note of the state and the call.
            return _native.alone(partial(self.run, func, args, kwargs, True), False)
        return self.run(func, args, kwargs, False, True)

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], random: bool, may_note: bool) -> Any:
        call = self.note(func, args, kwargs, random) if may_note else None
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

    def is_wanted(self, args: Any, kwargs: dict[str, Any]) -> bool:
        if not self.ticker.attends():
            return False
        if self.casts.are_cached() and not self.casts.are_fresh(leaves((args, list(kwargs.values()))), self.mark):
            return False
        return bool(self.ticker.engine.wants() & _native.WANTS_CALLS and "out" not in kwargs and args)

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], random: bool) -> Call | None:
        if _torch.is_transformed() or pure.is_tuned(function, self.where):
            return None
        try:
            args, kwargs = mapped(self.describe, args), {key: mapped(self.describe, v) for key, v in kwargs.items()}
        except UnrepeatableError:
            return None
        conditions = pure.Conditions(self.where, random, function in pure.CONFIGURABLE)
        return Call(function, args, kwargs, conditions, self.ticker.buffers.clock)

    def describe(self, argument: object) -> object:
        if isinstance(argument, CONSTANTS):
            return argument
        if not isinstance(argument, Tensor) or not _torch.is_plain(argument):
            raise UnrepeatableError
        address, _, size = _native.peek(_torch.storage_key(argument))
        if size < _native.MIN_BYTES and not address % _native.CPU_ALIGNMENT:
            if argument.device != self.where and (argument.dim() or not argument.is_cpu):
                raise UnrepeatableError
            return Operand(argument, _torch.view(argument.untyped_storage()).clone().untyped_storage())
        value = self.value_of(argument, None)
        if value is None:
            raise UnrepeatableError
        return Operand(argument, value)

    def value_of(self, tensor: object, origin: Origin | None) -> Value | None:
        """What a large tensor's storage holds, which comes from `origin` unless it is known already."""
        key = _torch.storage_key(tensor)
        if not key or not isinstance(tensor, Tensor) or _native.peek(key)[2] < _native.MIN_BYTES:
            return None
        return self.mark(tensor, origin)

    def mark(self, tensor: Tensor, origin: Origin | None = None) -> Value | None:
        key = _torch.storage_key(tensor)
        if not key:
            return None
        storage, buffer = tensor.untyped_storage(), self.ticker.buffers.find_key(key)
        value = _torch.note_of(storage)
        if isinstance(value, Value):
            return value
        if exports.may_change_unseen(storage) or (buffer is None and self.ticker.buffers.obstacle(tensor)):
            return None
        if buffer is not None and not buffer.note_writes():
            return None
        value = Value(storage, origin)
        _torch.watch(storage, value)
        self.marked.append(value.storage)
        return value

    def source_of(self, value: Value) -> Buffer | None:
        storage = value.holder()
        buffer = None if storage is None else self.ticker.buffers.find_key(_torch.key_of(storage))
        return buffer if buffer is not None and buffer.kind in (ACTIVATION, PARAMETER) else None

    def on_save(self, tensor: Tensor, fresh: Buffer | None) -> None:
        call = self.call
        if call is not None:
            call.saves += 1
        if fresh is None or not self.installed:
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
