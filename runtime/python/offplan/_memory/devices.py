"""What differs between training on the CPU and on a GPU: where blocks come from, and how memory is counted."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from offplan import _native
from offplan._features.parallel import company as _ranks
from offplan._memory import writes as _writes
from offplan._memory.buffers import Buffer, Registry


class Budget(NamedTuple):
    """A plan's figures, in bytes."""

    limit: int
    peak: int
    base: int
    slack: int


def say(message: str, speaker: str = "offplan") -> None:
    rank = _ranks.current()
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
    """The engine calls `memory`, `sample` and `warn`. `budget` is None while recording."""

    gpu = -1

    def __init__(self, where: torch.device, budget: Budget | None) -> None:
        self.where, self.budget = where, budget

    def open_engine(self, plan: bytes | None, spill_dir: str | None, strict: bool, profiled: bool) -> _native.Engine:
        """`profiled` keeps a recording's hands off CUPTI."""
        _writes.watcher.start(on_gpu=self.gpu >= 0)
        folder = None if spill_dir is None else os.fsencode(spill_dir)
        return _native.Engine(self, self.gpu, plan, folder, strict, profiled)

    def allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=self.where)

    def share(self, storage: torch.UntypedStorage) -> None:  # noqa: B027
        """The storage is getting a new block, which the script must be able to use wherever it could the old one."""

    def new_buffer(self, registry: Registry, kind: int, tensor: torch.Tensor) -> Buffer:
        return Buffer(registry, kind, tensor.untyped_storage())

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """What counts against the limit now, without cached blocks, and the process's peak."""

    @abstractmethod
    def sample(self) -> tuple[int, int, int]:
        """Bytes allocated, and since the previous sample the most allocated and the most outside the allocator."""

    def warn(self, message: bytes) -> None:
        say(message.decode(errors="replace"))

    def before_tick(self, engine: _native.Engine) -> None:  # noqa: B027
        """Tells the engine whatever it must know about the moment."""

    def after_step(self, engine: _native.Engine) -> None:  # noqa: B027
        pass

    @abstractmethod
    def release_cache(self) -> None:
        """Returns the allocator's free blocks to the system."""

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:  # noqa: B027
        pass
