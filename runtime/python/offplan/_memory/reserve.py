"""The device memory beneath PyTorch's CUDA allocator, which runtime/binding/reserve.c keeps within a budget."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from offplan import _native, _torch
from offplan._torch import allocator

# The least that leaves PyTorch's shared segments of 20 MiB alone. A large block that it split would stay in its cache,
# whole, for as long as the smallest piece lived.
NO_SPLITTING = "max_split_size_mb:21"
UNLOCKED = "release_lock_on_cudamalloc:True"  # Or shedding would wait for the GIL under the allocator's lock.
EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")


class Usage(NamedTuple):
    """Sizes are in bytes."""

    chunk: int
    held: int
    used: int
    lent: int  # Host memory that stands in for the device's.
    flushes: int
    stitches: int
    loans: int


def usage(gpu: int) -> Usage:
    return Usage(*_native.reserve_usage(gpu))


def with_ours(settings: str) -> str:
    """The script's settings hold. The heap does the work of expandable segments, which would bypass it."""
    extra = [] if "max_split_size_mb" in settings or "large_segment_size_mb" in settings else [NO_SPLITTING]
    return ",".join(filter(None, [EXPANDABLE.sub("expandable_segments:False", settings).strip(", "), *extra, UNLOCKED]))


@contextmanager
def bypassing() -> Iterator[None]:
    try:
        _native.reserve_bypass(True)
        yield
    finally:
        _native.reserve_bypass(False)


def allocate_raw(allocate: Callable[[int, int], int], size: int, stream: int) -> int:
    """The heap orders a block's work by the current stream, so one for another stream is not its to give."""
    with bypassing() if stream != _torch.raw_stream(torch.cuda.current_device()) else nullcontext():
        return allocate(size, stream)


class Reserve:
    """`make_room` gets the bytes that a request lacks. It may shed, and returns how many more could go later."""

    def __init__(self, where: torch.device, expected: int, make_room: Callable[[int], int]) -> None:
        self.where, self.settings = where, allocator.settings()
        others = [gpu for gpu in range(torch.cuda.device_count()) if gpu != where.index]
        self.token = self.expandable_block() if others else None
        self.set_settings(allocator.set_settings, self.settings)
        _native.reserve_open(where.index, expected, make_room)
        for gpu in others:  # PyTorch may have let them in already.
            if allocator.is_in_use(gpu) and torch.cuda.can_device_access_peer(gpu, where.index):
                _native.reserve_admit(gpu)

    def expandable_block(self) -> UntypedStorage:
        """While it has one, PyTorch copies between GPUs in the way that mapped memory such as ours needs."""
        allocator.set_settings("expandable_segments:True")
        with torch.cuda.stream(torch.cuda.Stream(self.where, priority=-1)):  # type: ignore[no-untyped-call]
            block = UntypedStorage(1, device=self.where)
        allocator.set_settings("expandable_segments:False")
        return block

    def set_settings(self, original: Callable[[str], None], settings: str) -> None:
        original(with_ours(settings))
        self.settings = settings

    def share_with_process(self, share: Callable[..., Any], storage: UntypedStorage) -> Any:
        """Only memory from the real cudaMalloc can be shared, so the storage moves there first."""
        _native.bring_near(storage)
        key = _torch.key_of(storage)
        if storage.device == self.where and _native.reserve_holds(_native.peek(key)[0]):
            with bypassing(), torch.cuda.use_mem_pool(torch.cuda.MemPool(), self.where):  # It has nothing cached.
                block = UntypedStorage(storage.nbytes(), device=self.where)
            with _torch.out_of_modes():
                _torch.view(block).copy_(_torch.view(storage))
            _torch.unwatch(storage)
            _native.transplant(key, _torch.key_of(block))
        return share(storage)

    def close(self) -> None:
        _native.reserve_trim()
        _native.reserve_close()
        allocator.set_settings(self.settings)
