"""Where a recorded script stops. The rest of its loop's body, such as a scheduler or a checkpoint, belongs to the last
step, so the stop comes at the first sign of the next."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import NoReturn

from torch import nn

from offplan._memory.buffers import Buffer
from offplan._session.launcher import Launcher
from offplan._step.features import ACCUMULATE, GRADIENT_READY, UNPACK, Call, Feature, Report, Update
from offplan._step.run import Run
from offplan._step.ticks import Ticker
from offplan._torch import ranks

POLL_S = 0.05


class Stop(Feature):
    def __init__(self, run: Run, ticker: Ticker, launcher: Launcher, ranks_here: int, patience_s: float) -> None:
        self.boundaries, self.models, self.launcher = run.boundaries, ticker.models, launcher
        self.ranks_here, self.patience_s = ranks_here, patience_s

    def before_call(self, call: Call) -> None:
        self.now()

    def serves(self, module: nn.Module) -> None:
        if self.models.name_of(module) is not None:
            self.now()

    def around_tick(self, report: Report, kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
        """A model that is a function, or is called within compiled code, shows only in backward."""
        if kind in (UNPACK, ACCUMULATE, GRADIENT_READY):
            self.now()
        report(kind, label, uses, input_bytes)

    def runs(self, update: Update) -> None:
        """Another optimizer's update is still part of the last step."""
        if self.boundaries.anchor is not None and self.boundaries.anchor() is update.optimizer:
            self.now()

    def now(self) -> NoReturn:
        try:
            self.await_other_nodes()
        finally:
            self.launcher.rest(self.patience_s)

    def at_exit(self) -> None:
        """The node's first rank is no other's child, so holding its parent holds up no rank."""
        self.await_other_nodes()
        if (rank := ranks.current()) is None or rank.speaks_for_node():
            self.launcher.leave(self.patience_s)

    def await_other_nodes(self) -> None:
        """The end of this node's `torchrun` makes the others kill their ranks, which may still be recording."""
        rank, deadline = ranks.current(), time.monotonic() + self.patience_s
        if rank is None or rank.world_size <= self.ranks_here or not ranks.has_process_group():
            return
        with contextlib.suppress(RuntimeError):  # The store's node has seen them all arrive, and is gone.
            ranks.add_to_job_counter("stopped", 1)
            while ranks.add_to_job_counter("stopped", 0) < rank.world_size and time.monotonic() < deadline:
                time.sleep(POLL_S)
