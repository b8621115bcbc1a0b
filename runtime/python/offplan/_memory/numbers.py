"""Numbers for what storages hold. While a storage has the same number, nothing has written to it."""

from __future__ import annotations

from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory import exports
from offplan._memory.registry import Registry


def mark(storage: UntypedStorage, buffers: Registry) -> bool:
    """False for one that could change without a trace."""
    key, where = _torch.key_of(storage), storage.device
    if (where != buffers.device.where and where.type != "cpu") or buffers.addresses_fixed:
        return False
    if exports.may_change_unseen(storage) or not exports.are_all_known(storage):
        return False
    if _torch.is_watched(key) and not _torch.has_our_mark(storage):
        return False
    if (buffer := buffers.find_key(key)) is not None and not buffer.note_writes():
        return False
    _torch.watch(storage)
    return True


def number_of(tensor: Tensor, buffers: Registry) -> int:
    """A new one if it has none. 0 if it cannot have any."""
    storage = tensor.untyped_storage()
    return _native.number_of(storage) or (_native.set_number(storage) if mark(storage, buffers) else 0)
