"""Tensors and their storages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from offplan import _native
from offplan._torch.modes import out_of_all_modes, out_of_modes, unseen

_C: Any = torch._C

PLAIN_TYPES = (Tensor, nn.Parameter)
SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}

foreach_norm: Callable[..., Any] = torch._foreach_norm
foreach_copy: Callable[..., Any] = torch._foreach_copy_
version_of: Callable[[Tensor], int] = attrgetter("_version")
key_of: Callable[[UntypedStorage], int] = attrgetter("_cdata")
storage_key, tensor_count, is_watched = _native.storage_key, _native.tensor_count, _native.is_watched
watch, unwatch, twin = _native.watch, _native.unwatch, _native.twin
has_our_mark, note_of = _native.has_our_mark, _native.note_of


def use_count(tensor: Tensor) -> int:
    """How many references to it C++ has."""
    with unseen():
        return int(_C.TensorBase._use_count(tensor))


def storage_of(tensor: Tensor) -> UntypedStorage:
    """Out of sight of the script's modes and subclasses."""
    with unseen():
        return tensor.untyped_storage()


def address_of(storage: UntypedStorage) -> int:
    """Unlike `data_ptr`, it counts as no access."""
    return _native.peek(key_of(storage))[0]


def leaves(value: object) -> list[Any]:
    """What is in nested lists and tuples."""
    if not isinstance(value, (list, tuple)):
        return [value]
    found = []
    for part in value:
        if isinstance(part, (list, tuple)):
            found += leaves(part)
        else:
            found.append(part)
    return found


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def is_regular(tensor: Tensor) -> bool:
    """Whether its values are one plain array."""
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and is_dense(tensor)


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def local(value: Any) -> Any:
    """This rank's part of a distributed tensor. Anything else is its own."""
    plain = type(value) in PLAIN_TYPES or not isinstance(value, Tensor)
    return value if plain else getattr(value, "_local_tensor", value)


def is_small(tensor: Tensor) -> bool:
    """Too small to move, with no tensors inside that could."""
    return (
        type(tensor) in PLAIN_TYPES and (key := storage_key(tensor)) != 0 and _native.peek(key)[2] < _native.MIN_BYTES
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, dtype and layout are all there is to it."""
    return type(tensor) in PLAIN_TYPES and _is_as_stored(tensor)


def has_plain_values(tensor: Tensor) -> bool:
    """The same for what a kernel sees of it."""
    with unseen():
        return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and _is_as_stored(tensor)


def _is_as_stored(tensor: Tensor) -> bool:
    return storage_key(tensor) != 0 and not (
        tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    )


def view(storage: UntypedStorage, like: Tensor | None = None) -> Tensor:
    """A tensor over a storage, made out of sight of the script's modes."""
    with out_of_modes():
        if like is None:
            return over(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
        return over(storage, like.dtype, like.storage_offset(), like.shape, like.stride())


@functools.cache
def _empty(dtype: torch.dtype, where: torch.device) -> Any:
    """Its `data` is a new tensor, at a third of the cost of another."""
    with out_of_all_modes():
        return torch.empty(0, dtype=dtype, device=where)


def over(storage: UntypedStorage, dtype: torch.dtype, offset: Any, shape: Any, strides: Any) -> Tensor:
    result: Tensor = _empty(dtype, storage.device).data.set_(storage, offset, shape, strides)
    return result


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a subclass such as a quantised weight wraps, by their paths. A distributed tensor stands
    for its local part instead."""
    if type(tensor) in PLAIN_TYPES or type(tensor).__module__.startswith("torch.distributed"):
        return {}
    found = {}
    for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
        part = getattr(tensor, name)
        if isinstance(part, Tensor):
            found.update({f"/{name}{path}": inner for path, inner in (inner_tensors(part) or {"": part}).items()})
    return found


def attached_tensors(weight: Tensor) -> dict[str, Tensor]:
    """The large ones among a subclass's attributes and theirs, by their paths. bitsandbytes keeps its scales so."""
    found: dict[str, Tensor] = {}
    for name, value in () if type(weight) in PLAIN_TYPES else vars(weight).items():
        parts = {} if isinstance(value, Tensor | nn.Module | type) else getattr(value, "__dict__", {})
        for path, part in ((name, value), *((f"{name}/{key}", inner) for key, inner in parts.items())):
            if type(part) is Tensor and not part.requires_grad and not is_small(part):
                found[f"/{path}"] = part
    return found


def unwrapped(values: Iterable[Any]) -> list[Any]:
    """With the tensors that each one wraps in its place."""
    found: list[Any] = []
    for value in values:
        if type(value) not in PLAIN_TYPES and isinstance(value, Tensor) and (inner := inner_tensors(value)):
            found += inner.values()
        else:
            found.append(value)
    return found


def is_lent(storage: UntypedStorage) -> bool:
    """Whether something has taken the place of a mark, as sharing a GPU's storage with another process does. Writes
    to it would go unseen."""
    key = key_of(storage)
    return is_watched(key) and not _native.may_be_far(key) and not _C._is_cow_tensor(view(storage))


def generator(where: torch.device) -> torch.Generator:
    return torch.default_generator if where.type == "cpu" else torch.cuda.default_generators[where.index]


def raw_stream(gpu: int) -> int:
    handle: int = _C._cuda_getCurrentRawStream(gpu)
    return handle


with out_of_all_modes():
    _sample = torch.empty(0, device="cpu")
    _native.learn_tensors(_sample, _sample._cdata, Tensor.__basicsize__)
