"""PyTorch's private interfaces to its CUDA allocator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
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
    return _counts_in(_stats(gpu))


def _stats(gpu: int) -> Any:
    return getattr(_C._cuda_memoryStats, "__wrapped__", _C._cuda_memoryStats)(gpu)


def _counts_in(stats: Any) -> Counts:
    requested, reserved = stats["requested_bytes"]["all"], stats["reserved_bytes"]["all"]
    if not requested["allocated"]:  # Only the native allocator counts it.
        requested = stats["allocated_bytes"]["all"]
    return Counts(requested["current"], requested["peak"], reserved["current"], reserved["peak"])


class Peaks:
    """A recording restarts the allocator's peaks at every tick. The script still sees those since its own reset."""

    SIZES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.earlier: dict[tuple[str, str], int] = {}

    def restart(self) -> Counts:
        stats = _stats(self.gpu)
        inspect.unwrap(_C._cuda_resetPeakMemoryStats)(self.gpu)
        for name in self.SIZES:
            for pool, figures in stats[name].items():
                self.earlier[name, pool] = max(self.earlier.get((name, pool), 0), figures["peak"])
        return _counts_in(stats)

    def report(self, original: Callable[[int], Any], gpu: int) -> Any:
        stats = original(gpu)
        for (name, pool), peak in self.earlier.items() if gpu == self.gpu else ():
            stats[name][pool]["peak"] = max(stats[name][pool]["peak"], peak)
        return stats

    def forget(self, gpu: int) -> None:
        if gpu == self.gpu:
            self.earlier.clear()


def settings() -> str:
    """The latest ones given, by the environment or by a call."""
    text: str = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]  # type: ignore[no-untyped-call]
    return text


def is_in_use(gpu: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(gpu))
