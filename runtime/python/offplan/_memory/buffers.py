"""A storage that the engine may move.

A buffer that leaves keeps its storage object, which is pointed at the buffer's home. So every tensor that shares it,
known to us or not, stays valid and current.
"""

from __future__ import annotations

import torch
from torch import UntypedStorage

from offplan import _native, _torch
from offplan._memory import exports

# The enumerations of offrt.h.
ACTIVATION, PARAMETER, GRADIENT, STATE = range(4)
ON_DEVICE, AT_HOME, HOST_ONLY = range(3)
WRITTEN, PINNED, EXPOSED = 1, 2, 4


class Buffer(_native.Block):
    """The engine calls the methods from `allocate` on, and those of the base, which are those of offrt_options and
    off_witness; each may be called again after an interrupt, to the same effect."""

    def switch_to(self, storage: UntypedStorage) -> None:
        self.registry.by_key.pop(self.key, None)
        self.follow(storage)
        self.registry.by_key[self.key] = self

    def pinned(self, storage: UntypedStorage) -> bool:
        aliases = _torch.tensor_count(self.key) - self.saver_count - (self.kind != ACTIVATION) - self.own_aliases
        if self.registry.addresses_fixed and (aliases > 0 or self.kind != ACTIVATION):
            return True
        if exports.is_exported(storage) or (aliases > 0 and not exports.are_all_known(storage)):
            return True
        return aliases > 0 and self.kind == ACTIVATION and not self.away and self.registry.clock < self.idle_from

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
        self.block = block = self.registry.device.allocate(size)
        return _torch.address_of(block)

    def matches(self, offset: int, size: int) -> bool:
        """Compares bits, in words where it can. The engine counts from the start of the aligned block."""
        storage, skip = self.storage(), max(self.skew - offset, 0)
        if storage is None or self.block is None:
            return True
        start, dtype = offset + skip - self.skew, torch.uint8 if self.skew % 8 or size % 8 else torch.int64
        with _torch.out_of_modes():
            ours, homes = _torch.view(storage)[start : start + size - skip], _torch.view(self.block)[skip:size]
            return torch.equal(ours.view(dtype), homes.view(dtype))

    def discard(self) -> bool:
        return self.recipe is not None and bool(self.recipe.drop(self))

    def recompute(self) -> int:
        """Spends the recipe, if it has one."""
        if self.recipe is not None:
            self.recipe.fill(self)
        self.recipe = None
        return self.address
