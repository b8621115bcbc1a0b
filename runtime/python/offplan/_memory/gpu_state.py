"""Optimizer state that the script takes for a GPU's while it is in memory that only the host can reach."""

from __future__ import annotations

import functools
import gc
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory.buffers import HOST_ONLY, STATE, Buffer
from offplan._torch import patches

_disguised: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _copy_if_disguised(result: Tensor, args: tuple[Any, ...] | None, kwargs: dict[str, Any] | None) -> Tensor:
    """After `Tensor.to`, or with no `args` `Tensor.cpu`. What is on the CPU only for now must still give a copy."""
    if _torch.storage_of(result) not in _disguised:
        return result
    values = ("cpu",) if args is None else (*args, *(kwargs or {}).values())
    return result.clone() if any(isinstance(value, str | torch.device | Tensor) for value in values) else result


@functools.cache
def _watch_conversions() -> None:
    _torch.never_compile(_copy_if_disguised)
    patches.intercept(patches.TO_HOST, _native.intercept_conversions, _copy_if_disguised)


def disguise(storage: UntypedStorage, wanted: bool = True) -> None:
    _watch_conversions()
    (_disguised.add if wanted else _disguised.discard)(storage)


class GpuState(Buffer):
    """Optimizer state under a GPU. At a home that kernels cannot reach it becomes a CPU tensor, which takes another
    storage, so it moves only while a single tensor has it."""

    def __init__(self, registry: _native.Ledger[Buffer], tensor: Tensor) -> None:
        super().__init__(registry, STATE, tensor.untyped_storage())
        self.tensor = weakref.ref(tensor)
        self.on_host = False

    def pinned(self, storage: UntypedStorage) -> bool:
        tensor = self.tensor()
        if tensor is None or _torch.storage_key(tensor) != self.key:
            return True
        return not self.on_host and (_torch.tensor_count(self.key) > 1 or super().pinned(storage))

    def move(self, address: int, place: int) -> None:
        tensor, old = self.tensor(), self.storage()
        if tensor is None or old is None:
            super().move(address, place)
        elif place == HOST_ONLY:
            self.become_host_tensor(tensor, old, address)
        elif self.on_host:
            self.become_device_tensor(tensor)
        elif old is not self.block:  # It is, if this call repeats one that was interrupted.
            super().move(address, place)

    def become_host_tensor(self, tensor: Tensor, old: UntypedStorage, address: int) -> None:
        new = UntypedStorage(0, device="cpu")
        _native.repoint(_torch.key_of(new), address, self.size)
        disguise(new)
        self.switch(tensor, new, on_host=True)
        _torch.unwatch(old)
        _native.repoint(_torch.key_of(old), 0, 0)

    def become_device_tensor(self, tensor: Tensor) -> None:
        assert self.block is not None
        self.registry.device.share(self.block)
        if _torch.tensor_count(self.key) > 1:
            # The script has made a view meanwhile, which must come along. It then keeps the state on the GPU, so this
            # search is rare.
            for other in gc.get_objects():
                if type(other) in _torch.PLAIN_TYPES and other is not tensor and self.registry.find(other) is self:
                    other.data = _torch.view(self.block, like=other)
        self.switch(tensor, self.block, on_host=False)
        _torch.watch(self.block)

    def switch(self, tensor: Tensor, storage: UntypedStorage, on_host: bool) -> None:
        tensor.data = _torch.view(storage, like=tensor)
        self.switch_to(storage)
        self.on_host = self.away = on_host
