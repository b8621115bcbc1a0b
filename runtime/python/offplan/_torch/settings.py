"""What picks kernels or rounding, each as a getter and a setter."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def flushes_denormals() -> bool:
    """PyTorch has no getter, but Python computes on the same unit."""
    return sys.float_info.min / 2 == 0


def general_settings() -> list[Setting]:
    """The getters and setters that any kernel may depend on."""
    warn_only = _C._get_deterministic_algorithms_warn_only
    return [
        (torch.is_grad_enabled, _C._set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (flushes_denormals, torch.set_flush_denormal),
        (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
        (_C._get_deterministic_algorithms, lambda on: _C._set_deterministic_algorithms(on, warn_only=warn_only())),
    ]


def layer_settings() -> list[Setting]:
    """The others behind `torch.backends`, as far as this version has them."""
    same = """
        cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_deterministic nnpack_enabled
        sdp_priority_order math_sdp_allow_fp16_bf16_reduction cublas_allow_fp16_accumulation blas_preferred_backend
    """
    names = [(name, name) for name in same.split()]
    for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3", "fa4"):
        names.append((f"{kernel}_sdp_enabled", f"sdp_use_{kernel}"))
    pairs = [
        (getattr(_C, f"_get_{get}"), getattr(_C, f"_set_{put}")) for get, put in names if hasattr(_C, f"_get_{get}")
    ]
    for dtype in ("bf16", "fp16"):
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        pairs.append(
            (
                getattr(_C, f"_get_{name}"),
                functools.partial(lambda put, flags: put(*flags), getattr(_C, f"_set_{name}")),
            )
        )
    for place in itertools.product(("cuda", "mkldnn"), ("matmul", "conv")):
        pairs.append(
            (
                functools.partial(_C._get_fp32_precision_getter, *place),
                functools.partial(_C._set_fp32_precision_setter, *place),
            )
        )
    return pairs


_GETTERS = [get for get, _ in general_settings() + layer_settings() if get is not torch.is_grad_enabled]


def snapshot() -> list[Any]:
    """Two calls of a kernel with the same arguments give the same bits if this is the same for both."""
    return [get() for get in _GETTERS]
