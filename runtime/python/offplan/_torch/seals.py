"""What it takes to come between a storage and all who ask for its pointer."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import UntypedStorage

from offplan import _native
from offplan._torch import lineage, operators
from offplan._torch.tensors import key_of, watch

_C: Any = torch._C
# Besides views, these take only a tensor's shape and kind.
_SHAPES_ONLY = frozenset({"aten::set_", "aten::is_set_to", "aten::is_same_size", "aten::_has_same_storage_numel"})


def seal(key: int, message: str) -> None:
    """From now on, asking for the storage's pointer raises this."""
    _C._set_storage_data_ptr_access_error_msg(key, message)


def introduce(lender: object) -> bool:
    """Shows the extension what a seal looks like. False if this PyTorch has none that it can work with."""
    if not hasattr(_C, "_set_storage_data_ptr_access_error_msg") or not lineage.learn_calls():
        return False
    samples = [UntypedStorage(8, device="cpu") for _ in range(3)]
    watch(samples[1])
    seal(key_of(samples[2]), "")
    key = _C._parse_dispatch_key(operators.BACKEND_SELECT)
    return _native.set_lender(lender, int(key), _C.DispatchKeySet(key).raw_repr(), tuple(map(key_of, samples)))


@functools.cache
def touches_values(name: str, overload: str) -> bool:
    """Whether an operator's own kernel may. The operators that it calls are asked about in turn."""
    if not name.startswith("aten::") or name.startswith("aten::resize_"):
        return True
    operator = operators.built_in_operator(name, overload)
    if operators.is_composite(operator):
        return False
    makes_another = (name.endswith("_like") or name.startswith("aten::new_")) and not operator._schema.is_mutable
    return not (operator.is_view or torch.Tag.inplace_view in operator.tags or makes_another or name in _SHAPES_ONLY)
