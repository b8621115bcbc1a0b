"""A session that runs a plan."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from torch import nn

from offplan import _native
from offplan._features.inference.calls import Streamer
from offplan._features.parallel import company as _ranks
from offplan._features.parallel.company import Rank
from offplan._memory import devices as _devices
from offplan._memory.buffers import Buffer
from offplan._memory.devices import Budget, Device
from offplan._step import matching as _matching
from offplan._step.run import Session
from offplan._step.successors import Successors
from offplan._step.ticks import Ticker


def summary(stats: dict[str, Any]) -> str:
    size = _native.format_size
    measured = stats["measured_step_s"]
    time = "" if measured is None else f"; step {measured:.3g} s (predicted {stats['predicted_step_s']:.3g})"
    return (
        f"peak {size(stats['measured_peak_bytes'])} (predicted {size(stats['predicted_peak_bytes'])}, "
        f"limit {size(stats['limit_bytes'])}){time}; {stats['steps_off_plan']} of {stats['steps']} steps left the plan"
    )


class PlannedSession(Session):
    def __init__(
        self,
        plan: str,
        spill_dir: str | None,
        strict: bool,
        claim: Callable[[bool], None],
        stats_path: str | None = None,
        reports: bool = False,
    ) -> None:
        self.plan, self.spill_dir, self.strict = os.fsencode(plan), spill_dir, strict
        self.stats_path, self.reports = stats_path, reports
        self.final_stats: dict[str, Any] | None = None
        self.elsewhere: str | None = None  # The kind of device that a model was called on before any was on the plan's.
        self.said_unused = False
        self.successors: Successors | None = None
        device_type, *figures = _native.read_plan(self.plan)
        super().__init__(device_type, Budget(*figures), claim)

    def open_engine(self, device: Device) -> _native.Engine:
        engine = device.open_engine(self.plan, self.spill_dir, self.strict, False)
        if self.stats_path is not None:
            engine.keep_timeline()
        return engine

    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        def report(kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
            _native.catch_up(ticker.engine, kind, label)
            ticker.engine.tick(kind, label, uses, input_bytes)

        if not isinstance(ticker, Streamer):  # That finds its own place.
            ticker.report = report

    def identify(self, signature: list[str]) -> None:
        assert self.ticker is not None
        if not isinstance(self.ticker, Streamer) and self.match_roots(self.ticker):
            return
        try:
            self.ticker.engine.check_model(signature)
        except _native.Error as error:
            raise _native.Error(f"{os.fsdecode(self.plan)}: {error}") from None

    def match_roots(self, ticker: Ticker) -> bool:
        roots = ticker.models.living_roots()
        named = _matching.match(roots, ticker.engine)
        if any(roots.get(prefix) is not root for prefix, root in named.items()):
            ticker.models.rename(named)
            self.follow_new_names(ticker, roots)
        return bool(named)

    def follow_new_names(self, ticker: Ticker, former: Container[str]) -> None:
        ticker.follow_new_names(former)
        if self.parallel is not None:
            self.parallel.shards.hooked.clear()

    def wrong_device(self, found: str) -> str:
        return (
            f"{os.fsdecode(self.plan)}: the plan is for the {self.device_type} device, and the model is on {found}; "
            "record this script on this device and generate a plan for it"
        )

    def called_elsewhere(self, module: nn.Module) -> None:
        """Where there is a GPU, a pipeline's next model may yet be on it."""
        parameter = next(module.parameters(), None)
        if parameter is not None:
            self.elsewhere = _devices.kind_of(parameter.device)
            if self.device_type == "cuda" and not _devices.gpu_may_be_used():
                self.say_unused()

    def say_unused(self) -> None:
        if self.ticker is None and self.elsewhere is not None and not self.said_unused:
            self.said_unused = True
            _devices.say(f"running without a plan: {self.wrong_device(self.elsewhere)}")

    def at_exit(self) -> None:
        self.say_unused()
        super().at_exit()

    def after_step(self) -> None:
        ticker = self.ticker
        if self.successors is not None:
            self.successors.after_step()
        elif ticker is not None and not isinstance(ticker, Streamer):  # The first step has shown whose plan it is.
            self.successors = Successors(ticker.engine, ticker.models, partial(self.follow_new_names, ticker))
            ticker.place_in_plan = self.successors.place

    def stats(self) -> dict[str, Any]:
        if self.final_stats is not None:
            return self.final_stats
        if self.ticker is None:
            raise _native.Error("there are no statistics before a model is on the plan's device")
        with self.ticker.lock:
            engine = json.loads(self.ticker.engine.stats())
        job = {} if self.rank is None else {"rank": self.rank.number, "world_size": self.rank.world_size}
        return {**job, **engine, **self.ticker.device.stats(), "left_in_place_bytes": dict(self.left_in_place)}

    def finish(self, ticker: Ticker) -> None:
        stats = self.stats()
        if self.reports and stats["steps"]:
            _devices.say(summary(stats))
        if self.stats_path is not None:
            lines = (f"  {json.dumps(key)}: {json.dumps(stats[key])}" for key in stats)
            path = _ranks.stats_path(self.stats_path, self.rank)
            _native.write_file(os.fsencode(path), "{\n" + ",\n".join(lines) + "\n}\n")

    def close(self) -> None:
        """If the tensors cannot come back, the plan stays in force and the error says why."""
        if Session.current is not self:
            return
        ticker = self.ticker
        if ticker is None:
            return self.detach()
        with ticker.lock:
            if ticker.inside or ticker.capturing:  # Say from a signal handler. The tensors are valid meanwhile.
                return None if self.close in ticker.deferred else ticker.deferred.append(self.close)
            stats = self.stats()
            self.restore(ticker)
            self.detach()
            self.final_stats = stats
            ticker.buffers.clear()
            ticker.engine.close()
            ticker.device.close()
        return None
