"""NumPy, DLPack and CuPy keep a raw pointer, which would not follow a move. A storage stays while such an export lives.

The mark is on the storage itself, because it may be exported before it is a buffer.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from offplan import _native
from offplan._torch import tensors as _private

MARK = "_offplan_exports"
LEAST_BYTES = 4096  # No smaller storage ever moves: a home takes whole pages.


def is_exported(storage: UntypedStorage) -> bool:
    holders = vars(storage).get(MARK)
    return holders is not None and any(holder() is not None for holder in holders)


def pin(storage: UntypedStorage, holder: object) -> None:
    """Keeps a storage in place for as long as `holder` lives."""
    marks = vars(storage)
    others = [old for old in marks.get(MARK, ()) if old() is not None and old() is not holder]
    marks[MARK] = [*others, weakref.ref(holder)]


def _mark(tensor: Tensor, holder: object) -> None:
    key = _private.storage_key(tensor)
    if key and _native.peek(key)[2] >= LEAST_BYTES:
        with _private.unseen():
            pin(tensor.untyped_storage(), holder)


def as_array(export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    array = export(tensor, *args, **kwargs)
    _mark(tensor, array)
    return array


def as_capsule(export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The capsule keeps the tensor that it is made from, so it is given one of its own, whose death can be seen."""
    alias = tensor.detach().requires_grad_(tensor.requires_grad)
    _mark(alias, alias)
    return export(alias, *args, **kwargs)


def as_interface(export: Callable[..., Any], tensor: Tensor) -> Any:
    """Whoever reads `__cuda_array_interface__` keeps the tensor itself."""
    interface = export(tensor)
    _mark(tensor, tensor)
    return interface


def to_stream(record: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`record_stream`, which PyTorch ignores on a storage that is marked copy-on-write."""
    if _private.storage_key(tensor):
        with _private.unseen():
            storage = tensor.untyped_storage()
        if _private.has_our_mark(storage):
            _private.unwatch(storage)
    return record(tensor, *args, **kwargs)


def _through(handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        plain = not torch.compiler.is_compiling() and args and isinstance(args[0], Tensor)
        return handler(original, *args, **kwargs) if plain else original(*args, **kwargs)

    _private.never_compile(call, callees_too=False)
    return call


@functools.cache
def watch_without_session() -> None:
    """For good, since a tensor that has slept once keeps its buffer."""
    for owner, name, handler in (
        (Tensor, "numpy", as_array),
        (Tensor, "__dlpack__", as_capsule),
        (torch, "to_dlpack", as_capsule),
        (torch.utils.dlpack, "to_dlpack", as_capsule),
        (Tensor, "record_stream", to_stream),
    ):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(_through(handler, original)))
    name = "__cuda_array_interface__"
    setattr(Tensor, name, property(_through(as_interface, getattr(Tensor, name).__get__)))
