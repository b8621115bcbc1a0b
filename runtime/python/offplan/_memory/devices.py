"""What differs between training on the CPU and on a GPU: where blocks come from, and how memory is counted."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from offplan import _native
from offplan._memory import writes
from offplan._torch import ranks
from offplan._torch.patches import Patches


class Budget(NamedTuple):
    """A plan's figures, in bytes."""

    limit: int
    peak: int
    base: int
    slack: int


def say(message: str, speaker: str = "offplan") -> None:
    rank = ranks.current()
    if sys.stderr is not None:  # In one write, or the lines of several ranks would mix.
        sys.stderr.write(f"{speaker}: {message}\n" if rank is None else f"{speaker}: rank {rank.number}: {message}\n")
        sys.stderr.flush()


def gpu_may_be_used() -> bool:
    """Asks no driver, since the script may not have set CUDA_VISIBLE_DEVICES yet."""
    driver = any(os.path.exists(node) for node in ("/dev/nvidiactl", "/dev/dxg"))
    return bool(torch.version.cuda) and driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def kind_of(where: torch.device) -> str:
    """The device's kind as plans name it."""
    return where.type


class Device(ABC):
    """The engine calls `memory`, `sample` and `warn`. `budget` is None while no limit is known."""

    gpu = -1

    def __init__(self, where: torch.device, budget: Budget | None) -> None:
        self.where, self.budget = where, budget

    def open_engine(self, plan: bytes | None, spill_dir: str | None, strict: bool, profiled: bool) -> _native.Engine:
        """`profiled` keeps a recording's hands off CUPTI."""
        self.watch_libraries()
        writes.watcher.start(on_gpu=self.gpu >= 0)
        folder = None if spill_dir is None else os.fsencode(spill_dir)
        return _native.Engine(self, self.gpu, plan, folder, strict, profiled)

    def watch_libraries(self) -> None:
        """Has the gate see the threads that enter PyTorch, or an extension that has been loaded since the last time."""
        _native.watch_threads(self.gpu >= 0)

    def measure_context(self, engine: _native.Engine) -> None:  # noqa: B027
        """Kernels may have been loaded."""

    def allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=self.where)

    def share(self, storage: torch.UntypedStorage) -> None:  # noqa: B027
        """The storage is getting a new block, which the script must be able to use wherever it could the old one."""

    def attach(self, own: Patches, make_room: Callable[[int], int]) -> None:  # noqa: B027
        """Starts to keep the limit. `make_room` gets the bytes that an allocation lacks, and returns how many more
        could go later."""

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget

    @abstractmethod
    def set_room(self, limit: int) -> None:
        """For a recording within a limit, in place of a plan's budget. With 0 the allocator holds the least it can."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """What counts against the limit now, without cached blocks, and the process's peak."""

    @abstractmethod
    def sample(self) -> tuple[int, int, int]:
        """Bytes allocated, and since the previous sample the most allocated and the most outside the allocator."""

    def warn(self, message: bytes) -> None:
        say(message.decode(errors="replace"))

    def before_tick(self, engine: _native.Engine) -> None:  # noqa: B027
        """Comes at least before the first tick on each stream, and again whenever the stream has changed."""

    def after_step(self, engine: _native.Engine) -> None:  # noqa: B027
        pass

    @abstractmethod
    def release_cache(self) -> None:
        """Returns the allocator's free blocks to the system."""

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:  # noqa: B027
        pass
