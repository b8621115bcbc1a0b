"""The buffers of one engine."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory import exports, mapped
from offplan._memory.buffers import ACTIVATION, GRADIENT, PARAMETER, STATE, Buffer
from offplan._memory.devices import Device
from offplan._memory.gpu_state import GpuState

# A saved tensor that the script still holds after this many ticks, a block or two, is merely being kept, as in
# autocast's cache of weights or a key-value cache.
IDLE_TICKS = 128

FOREIGN = "in memory that is shared or that PyTorch does not own"


class Registry(_native.Ledger[Buffer]):
    living: ClassVar[weakref.WeakSet[Registry]] = weakref.WeakSet()
    absorbed: ClassVar[weakref.WeakKeyDictionary[UntypedStorage, bool]] = weakref.WeakKeyDictionary()

    def __init__(self, engine: _native.Engine, device: Device) -> None:
        super().__init__(engine, Buffer, device.allocate(0), IDLE_TICKS)
        self.device = device
        self.lock = threading.RLock()  # Calls of the engine must not overlap.
        self.by_name: dict[tuple[int, str], Buffer] = {}
        self.living.add(self)

    def new_buffer(self, tensor: Tensor, kind: int) -> Buffer | None:
        """`adopt` asks this about all but the most ordinary tensors."""
        if self.obstacle(tensor) and not self.absorb(tensor, kind):
            return None
        is_gpu_state = kind == STATE and self.device.gpu >= 0
        return GpuState(self, tensor) if is_gpu_state else Buffer(self, kind, tensor.untyped_storage())

    def obstacle(self, tensor: Tensor) -> str | None:
        """Why a tensor that has no buffer cannot have one."""
        if tensor.device != self.device.where:
            return "on another device"
        key = _torch.storage_key(tensor)
        address, context, _ = _native.peek(key) if key else (0, 0, 0)
        if not address:
            return "sparse" if tensor.layout != torch.strided else f"of class {type(tensor).__name__}"
        storage = tensor.untyped_storage()
        ours = exports.are_all_known(storage) and (address == context or _torch.has_our_mark(storage))
        return vars(storage).get(exports.REASON_TO_STAY) if ours else FOREIGN

    def absorb(self, tensor: Tensor, kind: int) -> bool:
        """Takes over a weight that is mapped from a file, or that an earlier runtime took over."""
        if kind != PARAMETER or self.device.gpu >= 0 or self.obstacle(tensor) != FOREIGN:
            return False
        storage = tensor.untyped_storage()
        if storage not in self.absorbed:
            _native.alone(partial(self.copy_out_of_file, storage), False)
        return self.absorbed.get(storage, False)

    def copy_out_of_file(self, storage: UntypedStorage, is_alone: bool) -> None:
        key = _torch.key_of(storage)
        address, _, size = _native.peek(key)
        if not is_alone or exports.may_change_unseen(storage):
            return
        verdict = self.absorbed[storage] = mapped.is_own_file(address, size)
        if verdict:
            block = self.device.allocate(address % _native.CPU_ALIGNMENT + size)
            _native.absorb(key, _torch.key_of(block))
        if verdict and _torch.tensor_count(key) == 1:
            exports.vouch_for(storage)

    def rename(self, buffer: Buffer, name: str) -> None:
        self.engine.name(buffer.handle, name)
        previous = self.by_name.get((buffer.kind, name))
        if previous is not None:
            previous.name = None
        buffer.name, self.by_name[buffer.kind, name] = name, buffer

    def parameter_of(self, buffer: Buffer) -> Buffer | None:
        """That of a gradient."""
        return self.by_name.get((PARAMETER, buffer.name or "")) if buffer.kind == GRADIENT else None

    def free_loose_names(self) -> Iterator[str]:
        """For parameters that belong to no model. One that replaces a dead one gets the name that a plan knows."""

        def is_free(name: str) -> bool:
            holder = self.by_name.get((PARAMETER, name))
            return holder is None or holder.storage() is None

        return filter(is_free, map("parameter#{}".format, itertools.count(1)))

    def forget_names(self, is_outdated: Callable[[str], bool]) -> None:
        for key in [key for key in self.by_name if is_outdated(key[1])]:
            self.by_name.pop(key).name = None

    def repeat_names(self) -> None:
        """For an engine that has been given another plan."""
        for (_, name), buffer in self.by_name.items():
            if buffer.handle:
                self.engine.name(buffer.handle, name)

    def adopt_kept(self) -> None:
        """Gives buffers to the saved activations that the plan never moves, because the guard has come to need them."""
        for saved in self.take_kept():
            if (buffer := self.adopt(saved.tensor, ACTIVATION)) is not None:
                saved.attach(buffer)
                if saved.computed:  # Which its detached alias no longer shows.
                    buffer.idle_from = min(buffer.idle_from, saved.born + self.idle_ticks)

    def bring_back(self) -> None:
        """All but those whose addresses are in use, which can stay at their homes if kernels reach those."""
        self.engine.restore()
        if any(isinstance(buffer, GpuState) and buffer.on_host for buffer in self.by_key.values()):
            raise _native.Error("optimizer state cannot return to the GPU while the script has exported it; drop that")

    def close(self) -> None:
        """Lets go of every buffer on the device. If any is left at its home, so are the engine and the homes."""
        for buffer in self.by_key.values():
            buffer.recipe = None
        self.bury()
        for buffer in [buffer for buffer in self.by_key.values() if not buffer.away]:
            if (storage := buffer.storage()) is not None:
                _torch.unwatch(storage)
            self.remove(buffer)
        if not self.by_key:
            self.living.discard(self)
            self.engine.close()
