"""Calls of pure functions as they were made, and formulas that make an activation again by repeating a few of them.

No code of the script runs twice, so no hook, counter or cache sees a replay. Calls refer to storages, not tensors, so
views need no record.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._features.recompute import pure
from offplan._torch import leaves

# A longer formula is seldom cheaper than a copy, and trying it would bring too much onto the device at once.
MAX_CALLS = 24
MAX_SOURCES = 8

CONSTANTS = (
    bool,
    int,
    float,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.memory_format,
    torch.layout,
    torch.Size,
)


class UnrepeatableError(Exception):
    """A call has an argument that cannot be had again."""


class Origin(NamedTuple):
    """A call's `position`th result, or the `position`th tensor that it saves for backward."""

    call: Call
    position: int
    is_saved: bool


class Value:
    """What one large storage holds until it is next written to. The storage carries it as the note on its mark."""

    __slots__ = ("dropped", "origin", "storage")

    def __init__(self, storage: UntypedStorage, origin: Origin | None) -> None:
        self.storage, self.origin = weakref.ref(storage), origin
        self.dropped = False  # Its storage has no memory to mark, and is to be filled with it again.

    def holder(self) -> UntypedStorage | None:
        """Its storage, if that still holds it."""
        storage = self.storage()
        if storage is None or _torch.note_of(storage) is self:
            return storage
        return storage if self.dropped and not _native.peek(_torch.key_of(storage))[0] else None


class Operand:
    """A tensor argument: its layout, and a value or the copy of a small storage."""

    __slots__ = ("content", "dtype", "offset", "requires_grad", "shape", "strides")

    def __init__(self, tensor: Tensor, content: Value | UntypedStorage) -> None:
        self.content, self.dtype, self.requires_grad = content, tensor.dtype, tensor.requires_grad
        self.offset, self.shape, self.strides = tensor.storage_offset(), tensor.shape, tensor.stride()

    def over(self, storage: UntypedStorage) -> Tensor:
        """Kernels and saved tensors depend on `requires_grad`."""
        tensor = _torch.over(storage, self.dtype, self.offset, self.shape, self.strides)
        return tensor.requires_grad_() if self.requires_grad else tensor


class Writable(torch.autograd.Function):
    """A tensor on the same storage that, unlike a leaf or its view, may be changed in place."""

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return _torch.view(tensor.untyped_storage(), like=tensor)


class EnoughError(Exception):
    """Ends a replay that has saved all that is wanted, often before its kernel has started."""


class Saves:
    """What the call that is being replayed saves for backward."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.enough = 0

    def pack(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if len(self.tensors) == self.enough:
            raise EnoughError


def mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)([mapped(function, part) for part in argument])
    return function(argument)


class Call:
    numbers = itertools.count()

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any],
        conditions: pure.Conditions,
        tick: int,
    ) -> None:
        """The tensors among the arguments have been replaced by operands."""
        self.function, self.args, self.kwargs, self.conditions, self.tick = function, args, kwargs, conditions, tick
        self.number = next(self.numbers)
        self.in_place = function in pure.IN_PLACE or bool(kwargs.get("inplace"))
        parts = leaves((*args, *kwargs.values()))
        self.reads = [part.content for part in parts if type(part) is Operand and type(part.content) is Value]
        self.saves = 0
        self.depth = 1  # Of the calls behind it, as far back as activations.

    def replay(self, storages: dict[Value, UntypedStorage], wanted: Mapping[Value, Origin], saves: Saves) -> None:
        """Adds the storages of `wanted` to those that it reads."""

        def revive(leaf: object) -> object:
            if not isinstance(leaf, Operand):
                return leaf
            return leaf.over(storages[leaf.content] if isinstance(leaf.content, Value) else leaf.content)

        only_saves = all(origin.is_saved for origin in wanted.values())
        saves.enough = 1 + max(origin.position for origin in wanted.values()) if only_saves else 0
        args, kwargs = mapped(revive, self.args), {key: mapped(revive, part) for key, part in self.kwargs.items()}
        if self.in_place and args[0].requires_grad:
            args = (Writable.apply(args[0]), *args[1:])  # type: ignore[no-untyped-call]
        results: list[Any] = []
        saves.tensors.clear()
        with suppress(EnoughError):
            results = leaves(self.function(*args, **kwargs))
        for value, origin in wanted.items():
            storages[value] = (saves.tensors if origin.is_saved else results)[origin.position].untyped_storage()
        saves.tensors.clear()  # The graph holds the hook, which would close a cycle.


class Formula:
    """The calls that make `target` from `sources`."""

    def __init__(self, target: Value, is_source: Callable[[Value], bool]) -> None:
        self.target = target
        self.outside: pure.Conditions | None = None
        self.sources: list[Value] = []
        self.products: dict[Call, dict[Value, Origin]] = {}
        pending, seen = [target], {target}
        for value in pending:
            if value is not target and is_source(value):
                self.sources.append(value)
            elif value.origin is None:
                raise UnrepeatableError
            else:
                self.products.setdefault(value.origin.call, {})[value] = value.origin
                pending += [read for read in dict.fromkeys(value.origin.call.reads) if read not in seen]
                seen.update(value.origin.call.reads)
            if len(self.products) > MAX_CALLS or len(self.sources) > MAX_SOURCES:
                raise UnrepeatableError
        # In their first order, each value is read before anything overwrites it in place.
        self.calls = sorted(self.products, key=lambda call: call.number)

    def steps(self) -> Iterator[tuple[Call, list[Value]]]:
        """Each call, with the values that nothing reads after it."""
        last_reader = {value: call for call in self.calls for value in call.reads}
        for call in self.calls:
            yield call, [value for value in dict.fromkeys(call.reads) if last_reader[value] is call]

    def evaluate(self, sources: list[UntypedStorage], size: int) -> UntypedStorage:
        """A replay that draws borrows the global generator, so no other thread may be in PyTorch meanwhile."""
        if any(call.conditions.random is not None for call in self.calls):
            return _native.alone(partial(self.replay, sources, size, True), True)
        return self.replay(sources, size, False, True)

    def replay(self, sources: list[UntypedStorage], size: int, random: bool, is_safe: bool) -> UntypedStorage:
        if not is_safe:
            raise _native.Error(
                "a dropout cannot be repeated while another thread stays inside one PyTorch call, which may draw "
                "random numbers too; generate the plan with `--set recompute=false`"
            )
        storages = dict(zip(self.sources, sources, strict=True))
        where = self.calls[0].conditions.where
        configurable = any(call.conditions.is_configurable() for call in self.calls)
        node = _torch.forward_node()  # Autograd orders a backward pass by this counter, which replays advance.
        saves = Saves()
        with _torch.out_of_modes(), _torch.saved_tensor_hook(saves.pack):
            # If Ctrl-C strikes while they are being put back, the next attempt still knows the script's conditions.
            present = None
            if self.outside is None:
                present = self.outside = pure.Conditions(where, random, configurable, torch.is_autocast_cache_enabled())
            try:
                for call, spent in self.steps():
                    call.conditions.establish(present)
                    present = call.conditions
                    call.replay(storages, self.products[call], saves)
                    for value in spent:
                        del storages[value]
            finally:
                saves.tensors.clear()
                _torch.set_forward_node(node)
                self.outside.establish(None)
                self.outside = None
        result = storages[self.target]
        if result.nbytes() != size:
            raise _native.Error(f"a recomputed activation has {result.nbytes()} bytes instead of {size}")
        return result
