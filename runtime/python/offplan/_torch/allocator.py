"""PyTorch's private interfaces to its CUDA allocator."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def set_settings(text: str) -> None:
    """Past our own patch, like the next."""
    inspect.unwrap(_C._accelerator_setAllocatorSettings)(text)


def empty_cache() -> None:
    inspect.unwrap(_C._cuda_emptyCache)()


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
