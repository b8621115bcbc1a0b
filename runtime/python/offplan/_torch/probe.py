"""Checks, at the start, that this PyTorch works the way that the package and the extension assume."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from offplan import _native
from offplan._torch import autograd, modes, patches
from offplan._torch.tensors import key_of, local, storage_key, tensor_count, twin, unwatch, view, watch

_C: Any = torch._C


def _storages_behave() -> bool:
    tensor, donor = torch.ones(8, device="cpu"), torch.zeros(8, device="cpu")
    storage, key = tensor.untyped_storage(), storage_key(tensor)
    address = storage.data_ptr()
    if not key == key_of(storage) == _C._storage_address(tensor):
        return False
    if _native.peek(key) != (address, address, storage.nbytes()) or tensor_count(key) != 1:
        return False
    watch(storage)
    if tensor.sum() != tensor.numel() or _native.peek(key)[1] == address:
        return False
    tensor.data.add_(1)
    if _native.peek(key)[:2] != (address, address):
        return False
    copy = twin(storage)
    tensor.add_(1)
    if view(copy, like=tensor).sum() != 2 * tensor.numel() or tensor_count(key_of(copy)):
        return False
    _native.transplant(key, storage_key(donor))
    alive = weakref.ref(storage)
    del storage
    moved = alive() is not None and tensor.sum() == 0
    del tensor
    return bool(moved) and alive() is None


def _survives_new_memory() -> bool:
    resized, repointed, other = (UntypedStorage(8, device="cpu") for _ in range(3))
    watch(resized)
    watch(repointed)
    resized.resize_(16)
    _native.repoint(key_of(repointed), other.data_ptr(), 8)
    try:
        unwatch(resized)
        unwatch(repointed)
    except RuntimeError:
        return False
    return True


def _introduce() -> None:
    """Gives the extension what it calls at every tick."""
    _native.learn_torch(
        {
            "Parameter": nn.Parameter,
            "Tensor": Tensor,
            "current_node": _C._current_autograd_node,
            "local": local,
            "refuse_modified": autograd.refuse_modified,
            "set_compiler": _C._dynamo.eval_frame.set_eval_frame,
            "storage_at": UntypedStorage._new_with_weak_ptr,
            "top_saved_tensor_hooks": _C._autograd._top_saved_tensors_default_hooks,
            "unseen": modes.unseen,
        }
    )


def _fault() -> str | None:
    _introduce()
    with torch.no_grad():
        works = _storages_behave() and _survives_new_memory()
    autograd.withdraw_saved_tensor_hooks(Tensor.detach)
    modes.profiler_is_running()
    if not _native.watch_threads(False):
        return "it gives up the GIL in a way that offplan cannot see"
    return None if works else "its storages are laid out differently"


@functools.cache
def probe() -> None:
    """Raises if it does not."""
    try:
        fault = _fault()
    except (AttributeError, RuntimeError, TypeError) as error:
        fault = str(error)
    if fault is not None:
        raise patches.mismatch(patches.CORE, fault)
