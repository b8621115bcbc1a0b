"""What recording and running a plan have in common: there is one in a process, and it ends with that."""

from __future__ import annotations

import atexit
import os
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from offplan import _native
from offplan._features.parallel.job import Job
from offplan._memory.devices import Budget, say
from offplan._step.hooks import Hooks
from offplan._step.run import Run
from offplan._step.ticks import Ticker
from offplan._torch import compiling, ranks
from offplan._torch.ranks import Rank


class Session(Run):
    """`claim` says that this is the process that trains, and whether it may yet start further ranks."""

    current: ClassVar[Session | None] = None

    def __init__(self, device_type: str | None, budget: Budget | None, claim: Callable[[bool], None]) -> None:
        if Session.current is not None:
            raise _native.Error("a plan is already in force in this process; close it before loading another")
        super().__init__(device_type, budget)
        self.claim, self.hooks = claim, Hooks(self)
        self.rank: Rank | None = None
        self.job = Job(self) if torch.distributed.is_available() else None
        self.features.add(*filter(None, [self.job]))
        Session.current = self
        atexit.register(self.at_exit)

    @abstractmethod
    def finish(self, ticker: Ticker) -> None:
        """The process is ending."""

    @abstractmethod
    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        """The process has turned out to be one of several."""

    def opened(self, ticker: Ticker) -> None:
        if ticker.device.gpu >= 0:
            self.hooks.watch_streams()
        self.find_rank(ticker)
        self.claim(True)

    def vouch_for_model(self) -> None:
        super().vouch_for_model()
        if self.ticker is not None:
            self.find_rank(self.ticker)
        self.claim(False)

    def find_rank(self, ticker: Ticker) -> None:
        """A process that no launcher has numbered may build its model before it joins a process group."""
        if self.rank is None and (rank := ranks.current()) is not None:
            self.rank = rank
            self.join_job(ticker, rank)

    def held_by_job(self) -> tuple[int, int]:
        """The most bytes in DDP's buckets, and in FSDP's gathered weights."""
        return (0, 0) if self.job is None else (self.job.replicas.bucket_bytes, self.job.shards.gathered_bytes)

    def detach(self) -> None:
        atexit.unregister(self.at_exit)
        super().detach()
        Session.current = None

    def at_exit(self) -> None:
        """Tensors stay where they are, and their homes stay mapped, for whatever runs after this."""
        if compiling.process.has_had_calls and not self.steps and not (self.ticker and self.ticker.models.roots):
            say("no model was called outside compiled code; compile the model, and not a function that calls it")
        if self.ticker is None:
            return
        try:
            with self.ticker.lock:
                self.ticker.engine.drain()
                self.finish(self.ticker)
        except _native.Error as error:
            say(str(error))


def _leave_child_alone() -> None:
    """A forked child has the tensors but none of the engine's threads."""
    session = Session.current
    if session is not None:
        session.detach()


os.register_at_fork(after_in_child=_leave_child_alone)
