"""PyTorch's private interfaces to its CUDA allocator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
SET_SETTINGS = (_C, "_accelerator_setAllocatorSettings")
EMPTY_CACHE = [(_C, name) for name in ("_cuda_emptyCache", "_accelerator_emptyCache") if hasattr(_C, name)]
ALLOCATE_RAW = (_C, "_cuda_cudaCachingAllocator_raw_alloc")
SHARE_WITH_PROCESS = (torch.UntypedStorage, "_share_cuda_")

# As they are before any wrapping.
set_settings: Callable[[str], None] = getattr(*SET_SETTINGS)
empty_cache: Callable[[], None] = getattr(*EMPTY_CACHE[0])


class Counts(NamedTuple):
    """In bytes. What was requested is without the allocator's rounding."""

    requested: int
    peak_requested: int
    reserved: int
    peak_reserved: int


def counts(gpu: int) -> Counts:
    stats = _C._cuda_memoryStats(gpu)
    requested, reserved = stats["requested_bytes"]["all"], stats["reserved_bytes"]["all"]
    if not requested["allocated"]:  # Only the native allocator counts it.
        requested = stats["allocated_bytes"]["all"]
    return Counts(requested["current"], requested["peak"], reserved["current"], reserved["peak"])


def settings() -> str:
    """The latest ones given, by the environment or by a call."""
    text: str = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]  # type: ignore[no-untyped-call]
    return text


def is_in_use(gpu: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(gpu))
