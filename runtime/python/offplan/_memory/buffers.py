"""The storages that the engine may move, and how one is moved.

A buffer that leaves keeps its storage object, which is pointed at the buffer's home. So every tensor that shares it,
known to us or not, stays valid and current.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from offplan import _native
from offplan._memory import exports as _exports
from offplan._memory import mapped as _mapped
from offplan._memory import threads as _threads
from offplan._step.models import prefix_of
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._memory.devices import Device

# The enumerations of offrt.h.
ACTIVATION, PARAMETER, GRADIENT, STATE = range(4)
ON_DEVICE, AT_HOME, HOST_ONLY = range(3)
WRITTEN, PINNED, EXPOSED = 1, 2, 4

# A saved tensor that the script still holds after this many ticks, a block or two, is merely being kept, as in
# autocast's cache of weights or a key-value cache.
IDLE_TICKS = 128

FOREIGN = "in memory that is shared or that PyTorch does not own"
_REASON_TO_STAY = "_offplan_stays"


def leave_in_place(tensor: Tensor, reason: str) -> None:
    """For a storage that other code works on unseen. It becomes no buffer, and if it is one, moves no more."""
    with _private.unseen():
        storage = tensor.untyped_storage()
    if _REASON_TO_STAY not in vars(storage):
        vars(storage)[_REASON_TO_STAY] = reason
        _exports.pin(storage, storage)


class Notice(weakref.ref[Any]):
    """Says that an object has died by putting itself in a list. A callback written in Python would swallow Ctrl-C, and
    in a backward pass would be the likeliest place for it to strike."""

    __slots__ = ("buffer",)
    buffer: Buffer


class Buffer(_native.Block):
    """One storage. The engine calls the methods from `allocate` on, and those of the base, which are those of
    offrt_options and off_witness; each may be called again after an interrupt, to the same effect."""

    # One is made for every activation of every step, so what it starts with stands here.
    handle = 0  # The engine's; 0 once it has let go.
    name: str | None = None
    idle_from = math.inf  # The tick from which an activation may move although the script holds it.

    def __init__(self, registry: Registry, kind: int, storage: UntypedStorage) -> None:
        self.registry, self.kind, self.savers = registry, kind, set()
        self.notices: list[Notice] = []
        self.follow(storage)

    def follow(self, storage: UntypedStorage) -> None:
        self.key = _private.key_of(storage)
        self.address, _, self.size = _native.peek(self.key)
        self.skew = self.address % _native.CPU_ALIGNMENT  # The engine moves whole aligned blocks.
        self.storage = self.notice(storage)

    def notice(self, target: object) -> Notice:
        notice = Notice(target, self.registry.deaths.append)
        notice.buffer = self
        return notice

    def saved_by(self, holder: object) -> None:
        self.savers.add(weakref.ref(holder, self.savers.discard))
        if self.kind == ACTIVATION:
            if len(self.notices) > 2 * len(self.savers):
                self.notices = [notice for notice in self.notices if notice() is not None]
            self.notices.append(self.notice(holder))

    def holders(self) -> list[Any]:
        return [holder for saver in list(self.savers) if (holder := saver()) is not None]

    def switch_to(self, storage: UntypedStorage) -> None:
        self.registry.by_key.pop(self.key, None)
        self.follow(storage)
        self.registry.by_key[self.key] = self

    def declare_over(self, storage: UntypedStorage) -> None:
        self.registry.deaths.append(self.notice(storage))

    def pinned(self, storage: UntypedStorage) -> bool:
        aliases = _private.tensor_count(self.key) - len(self.savers) - (self.kind != ACTIVATION) - self.own_aliases
        if self.registry.addresses_fixed and (aliases > 0 or self.kind != ACTIVATION):
            return True
        if _exports.is_exported(storage):
            return True
        if aliases <= 0:
            return False
        if not storage.resizable():  # NumPy has seen it, perhaps before we were there to note for how long.
            return True
        if self.kind == ACTIVATION:
            return not self.away and self.registry.clock < self.idle_from
        return not self.registry.at_rest and _threads.others_are_busy()  # One of them may be computing on the alias.

    def must_stay(self, storage: UntypedStorage) -> bool:
        return self.pinned(storage) or self.registry.used_by_another_thread(self)

    def allocate(self) -> int:
        if (storage := self.storage()) is not None:
            self.registry.device.share(storage)
        return self.scratch(self.skew + self.size)

    def allocate_if_room(self) -> int:
        try:
            return self.allocate()
        except torch.OutOfMemoryError:
            return 0

    def scratch(self, size: int) -> int:
        self.block = None
        self.block = self.registry.device.allocate(size)
        return self.block.data_ptr()

    def matches(self, offset: int, size: int) -> bool:
        """Compares bits, in words where it can. The engine counts from the start of the aligned block."""
        storage, skip = self.storage(), max(self.skew - offset, 0)
        if storage is None or self.block is None:
            return True
        start, dtype = offset + skip - self.skew, torch.uint8 if self.skew % 8 or size % 8 else torch.int64
        with _private.out_of_modes():
            ours, homes = _private.view(storage)[start : start + size - skip], _private.view(self.block)[skip:size]
            return torch.equal(ours.view(dtype), homes.view(dtype))

    def discard(self) -> bool:
        if self.recipe is None or not self.recipe.drop(self):
            return False
        assert self.recipe.vacancy is not None
        if (snapshot := self.snapshot()) is not None:
            snapshot.part()
        visited = self.registry.visited
        visited[:] = [storage for storage in visited if _private.key_of(storage) != self.key]
        self.switch_to(self.recipe.vacancy)
        return True

    def recompute(self) -> int:
        """Spends the recipe, if it has one."""
        if self.recipe is not None and self.recipe.vacancy is not None:
            self.recipe.fill(self)
            self.follow(self.recipe.vacancy)
            if (snapshot := self.snapshot()) is not None:
                _private.watch(self.recipe.vacancy)
                snapshot.join()
            self.written = True
        self.recipe = None
        return self.address


class Registry:
    """Finds the buffer behind a tensor, and keeps the engine's list of buffers up to date."""

    absorbed: ClassVar[weakref.WeakKeyDictionary[UntypedStorage, bool]] = weakref.WeakKeyDictionary()

    def __init__(self, engine: _native.Engine, device: Device) -> None:
        self.engine, self.device = engine, device
        self.by_key: dict[int, Buffer] = {}
        self.by_name: dict[tuple[int, str], Buffer] = {}
        self.deaths: list[Notice] = []  # Filled at any moment and on any thread, and read at the next tick.
        self.visited: list[UntypedStorage] = []  # Kept alive until the engine returns.
        self.clock = 0
        self.addresses_fixed = False  # A CUDA graph has captured them.
        # The weights of each module call under way on another thread, by that thread and a number.
        self.visits: dict[tuple[int, int], list[Buffer]] = {}
        self.contended = False  # More than one thread trains.
        self.at_rest = False  # By calling sleep or wake, the script says that no other thread is at work on them.

    def used_by_another_thread(self, buffer: Buffer) -> bool:
        if self.contended and buffer.kind != ACTIVATION and _threads.others_are_busy(in_backward_too=True):
            return True
        if buffer.other_user is not None and buffer.other_user.is_alive() and _threads.others_are_busy():
            return True
        return bool(self.visits) and any(buffer in visit for visit in list(self.visits.values()))

    def find(self, tensor: object) -> Buffer | None:
        key = _private.storage_key(tensor if type(tensor) in _private.PLAIN_TYPES else _private.local(tensor))
        return self.find_key(key) if key in self.by_key else None

    def find_key(self, key: int) -> Buffer | None:
        buffer = self.by_key.get(key)
        return None if buffer is None or buffer.storage() is None else buffer  # A dead storage's key is reused.

    def find_all(self, tensors: Iterable[object]) -> list[Buffer]:
        found = map(self.by_key.get, _private.local_keys(tensors))
        return [buffer for buffer in found if buffer is not None and buffer.storage() is not None]

    def adopt(self, tensor: object, kind: int, name: str | None = None) -> Buffer | None:
        """The tensor's buffer, which is new if need be. None for tensors that are small, elsewhere or not ordinary."""
        self.bury()
        tensor = tensor if kind == ACTIVATION else _private.local(tensor)
        key = _private.storage_key(tensor)
        buffer = self.find_key(key)
        if buffer is None and key and isinstance(tensor, Tensor):
            if _native.peek(key)[2] < _native.MIN_BYTES or (self.obstacle(tensor) and not self.absorb(tensor, kind)):
                return None
            buffer = self.device.new_buffer(self, kind, tensor)
            self.engine.add(buffer, kind, buffer.address - buffer.skew, buffer.skew + buffer.size)
            self.by_key[key] = buffer
            if kind == ACTIVATION and tensor.grad_fn is not None:  # Not the data set, which other threads may read.
                buffer.idle_from = self.clock + IDLE_TICKS
        if buffer is not None and name is not None and buffer.name is None and buffer.kind == kind:
            self.rename(buffer, name)
        return buffer

    def obstacle(self, tensor: Tensor) -> str | None:
        """Why a tensor that has no buffer cannot have one."""
        if tensor.device != self.device.where:
            return "on another device"
        key = _private.storage_key(tensor)
        address, context, _ = _native.peek(key) if key else (0, 0, 0)
        if not address:
            return "sparse" if tensor.layout != torch.strided else f"of class {type(tensor).__name__}"
        storage = tensor.untyped_storage()
        ours = storage.resizable() and (address == context or _private.has_our_mark(storage))
        return vars(storage).get(_REASON_TO_STAY) if ours else FOREIGN

    def absorb(self, tensor: Tensor, kind: int) -> bool:
        """Takes over a weight that is mapped from a file, or that an earlier runtime took over."""
        if kind != PARAMETER or self.device.gpu >= 0 or self.obstacle(tensor) != FOREIGN:
            return False
        storage = tensor.untyped_storage()
        verdict = self.absorbed.get(storage)
        if verdict is None:
            key = _private.key_of(storage)
            address, _, size = _native.peek(key)
            verdict = self.absorbed[storage] = _mapped.is_private_file(address, size)
            if verdict:
                block = self.device.allocate(address % _native.CPU_ALIGNMENT + size)
                _native.absorb(key, _private.key_of(block))
        return verdict

    def rename(self, buffer: Buffer, name: str) -> None:
        self.engine.name(buffer.handle, name)
        previous = self.by_name.get((buffer.kind, name))
        if previous is not None:
            previous.name = None
        buffer.name, self.by_name[buffer.kind, name] = name, buffer

    def free_loose_names(self) -> Iterator[str]:
        """For parameters that belong to no model. One that replaces a dead one gets the name that a plan knows."""
        for name in (f"parameter#{number}" for number in itertools.count(1)):
            holder = self.by_name.get((PARAMETER, name))
            if holder is None or holder.storage() is None:
                yield name

    def forget_names(self, roots: Container[str]) -> None:
        for key in [key for key in self.by_name if prefix_of(key[1]) in roots]:
            self.by_name.pop(key).name = None

    def bury(self) -> None:
        while self.deaths:
            buffer = self.deaths[0].buffer
            if buffer.handle and buffer.is_over():
                self.remove(buffer)
            del self.deaths[0]

    def remove(self, buffer: Buffer) -> None:
        if self.by_key.get(buffer.key) is buffer:
            del self.by_key[buffer.key]
        if buffer.away and (snapshot := buffer.snapshot()) is not None:
            snapshot.leave_home()
        self.engine.remove([buffer])
        buffer.storage, buffer.notices, buffer.recipe = lambda: None, [], None  # They refer to the buffer in turn.

    def clear(self) -> None:
        """Lets go of every buffer. All must be on the device."""
        for buffer in self.by_key.values():
            buffer.recipe = None
        self.bury()
        for buffer in list(self.by_key.values()):
            storage = buffer.storage()
            if storage is not None:
                _private.unwatch(storage)
            self.remove(buffer)
