"""How a rank meets the others on its node.

Nothing here goes through the script's process groups, so it cannot change the order of their collectives.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable
from functools import partial

import torch

from offplan._torch.ranks import Rank, variable

MEETINGS = 64  # More than a recording has.
POLL_S = 0.0005
# How long a rank waits for the others on its node, besides the time of a step.
PATIENCE_S = 30


def local_count(rank: Rank) -> int:
    """Before the ranks have met. Without a launcher's word, one for each GPU is assumed."""
    told = variable("LOCAL_WORLD_SIZE", variable("SLURM_NTASKS_PER_NODE", 0))
    return told or min(rank.world_size, torch.cuda.device_count())


def path_for(path: str, rank: Rank | None) -> str:
    """Rank 0 has the path itself, and all share one that is a pipe or a terminal."""
    if rank is None or not rank.number or (os.path.exists(path) and not os.path.isfile(path)):
        return path
    stem, ending = os.path.splitext(path)
    return f"{stem}.rank{rank.number}{ending}"


def _open_meeting(path: str) -> int | None:
    """The launcher may be out of sight, as from another container, and its process id another's."""
    try:
        return os.open(path, os.O_RDWR) if os.readlink(path).startswith("/memfd:offprof-meeting") else None
    except OSError:
        return None


class Company:
    """The ranks that one launcher has started, which know of each other by locks on the bytes of a file. The system
    drops a dead process's locks, so nobody waits for the dead.

    Each rank holds a shared lock on one byte for each meeting until it arrives there, and an exclusive one on its seat.
    """

    def __init__(self, path: str | None, rank: Rank) -> None:
        self.rank, self.meetings = rank, 0
        self.most = 1  # Of the ranks that it has counted at once.
        self.missed = False  # Someone did not come, and this rank has gone on alone.
        self.file = None if path is None else _open_meeting(path)
        self._lock(fcntl.LOCK_SH, 0, MEETINGS)
        self._lock(fcntl.LOCK_EX, MEETINGS + rank.number)

    def _lock(self, kind: int, first: int, length: int = 1) -> bool:
        try:
            if self.file is not None:
                fcntl.lockf(self.file, kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB, length, first)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _is_held(self, kind: int, byte: int) -> bool:
        """Whether another rank's lock is in the way of one of this kind."""
        return not (self._lock(kind, byte) and self._lock(fcntl.LOCK_UN, byte))

    def count(self) -> int:
        """Includes those that an earlier count found and that have died since."""
        others = (number for number in range(self.rank.world_size) if number != self.rank.number)
        self.most = max(self.most, 1 + sum(self._is_held(fcntl.LOCK_SH, MEETINGS + number) for number in others))
        return self.most

    def describe(
        self, bucket_bytes: int, gathered_bytes: int, patience_s: float = PATIENCE_S
    ) -> tuple[int, int, int, int, int, Callable[[], None]]:
        """This rank, as a profile has it."""
        return (*self.rank, self.count(), bucket_bytes, gathered_bytes, partial(self.meet, patience_s))

    def meet(self, patience_s: float) -> None:
        """Waits for the others. One may be stuck in a collective that waits for this rank, hence the patience."""
        byte, deadline = self.meetings, time.monotonic() + patience_s
        self.meetings += 1
        self._lock(fcntl.LOCK_UN, byte)
        while not self.missed and byte < MEETINGS and self._is_held(fcntl.LOCK_EX, byte):
            self.missed = time.monotonic() > deadline
            time.sleep(POLL_S)
        if self.missed:
            self._lock(fcntl.LOCK_UN, 0, MEETINGS)
