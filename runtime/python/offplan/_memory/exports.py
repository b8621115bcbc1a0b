"""NumPy, DLPack and CuPy keep a raw pointer, which would not follow a move. A storage stays while such an export lives.

The notes are on the storage itself, because it may be exported before it is a buffer. The extension reads them too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._torch import patches

HOLDERS, ALL_KNOWN, ADDRESSED, REASON_TO_STAY = (
    f"_offplan_{name}" for name in ("exports", "seen", "addressed", "stays")
)
LEAST_BYTES = 4096  # No smaller storage ever moves: a home takes whole pages.


class Holder:
    """Something to pin a storage with."""


def is_exported(storage: UntypedStorage) -> bool:
    holders = vars(storage).get(HOLDERS)
    return holders is not None and any(holder() is not None for holder in holders)


def may_change_unseen(storage: UntypedStorage) -> bool:
    """Whether a write could leave its mark in place."""
    return is_exported(storage) or ADDRESSED in vars(storage)


def are_all_known(storage: UntypedStorage) -> bool:
    """NumPy makes a storage one that cannot be resized, perhaps before we were there to note for how long."""
    return storage.resizable() or ALL_KNOWN in vars(storage)


def vouch_for(storage: UntypedStorage) -> None:
    """Every export of it so far is known."""
    vars(storage)[ALL_KNOWN] = True


def pin(storage: UntypedStorage, holder: object) -> None:
    """Keeps a storage in place for as long as `holder` lives. On return no move of it is under way."""
    notes = vars(storage)
    others = [old for old in notes.get(HOLDERS, ()) if old() is not None and old() is not holder]
    notes[HOLDERS] = [*others, weakref.ref(holder)]
    _native.set_number(storage, 0)
    _native.pass_gate()
    _native.bring_near(storage)


def note_address(storage: UntypedStorage) -> None:
    """Someone may write to it through a kept address from now on."""
    vars(storage)[ADDRESSED] = True
    _native.set_number(storage, 0)


def leave_in_place(storage: UntypedStorage, reason: str) -> None:
    """For a storage that other code works on unseen. It becomes no buffer, and if it is one, moves no more."""
    if REASON_TO_STAY not in vars(storage):
        vars(storage)[REASON_TO_STAY] = reason
        pin(storage, storage)


def _pin_tensor(tensor: Tensor, holder: object) -> None:
    key = _torch.storage_key(tensor)
    if key and _native.peek(key)[2] >= LEAST_BYTES:
        storage = _torch.storage_of(tensor)
        if storage.resizable():
            vouch_for(storage)
        pin(storage, holder)
    elif key:
        note_address(_torch.storage_of(tensor))


def as_array(export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    _pin_tensor(tensor, meanwhile := Holder())
    array = export(tensor, *args, **kwargs)
    _pin_tensor(tensor, array)
    del meanwhile
    return array


def as_capsule(export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The capsule keeps the tensor that it is made from, so it is given one of its own, whose death can be seen."""
    alias = tensor.detach().requires_grad_(tensor.requires_grad)
    _pin_tensor(alias, alias)
    return export(alias, *args, **kwargs)


def as_interface(export: Callable[..., Any], tensor: Tensor) -> Any:
    """Whoever reads `__cuda_array_interface__` keeps the tensor itself. Many only ask whether a CPU tensor has one."""
    if tensor.is_cuda:
        _pin_tensor(tensor, tensor)
    return export(tensor)


def to_stream(record: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`record_stream`, which PyTorch ignores on a storage that is marked copy-on-write."""
    if _torch.storage_key(tensor) and _torch.has_our_mark(storage := _torch.storage_of(tensor)):
        _torch.unwatch(storage)
    return record(tensor, *args, **kwargs)


def watch() -> None:
    """For good: a storage that has been vouched for may become a buffer again."""
    handlers: dict[patches.Place, Callable[..., Any]] = {
        patches.TO_NUMPY: as_array,
        patches.TO_DLPACK: as_capsule,
        patches.TO_CUDA_ARRAY: as_interface,
        patches.RECORD_STREAM: to_stream,
    }
    patches.for_good.apply({place: patches.for_good.instead(handler, Tensor) for place, handler in handlers.items()})
