"""A session that runs a plan."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from torch import nn

from offplan import _native
from offplan._features.host.updates import HostUpdates
from offplan._features.inference.calls import Streamer
from offplan._features.inference.narrow import NarrowWeights
from offplan._features.parallel import company
from offplan._features.recompute.tape import Tape
from offplan._memory import devices
from offplan._memory.devices import Budget, Device
from offplan._session.session import Session
from offplan._step.features import Feature
from offplan._step.ticks import Ticker
from offplan._torch.ranks import Rank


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
        self.planned: list[Feature] = []  # The features that the plan needs.
        device_type, *figures = _native.read_plan(self.plan)
        super().__init__(device_type, Budget(*figures), claim)

    def open_engine(self, device: Device) -> _native.Engine:
        engine = device.open_engine(self.plan, self.spill_dir, self.strict, False)
        if self.stats_path is not None:
            engine.keep_timeline()
        return engine

    def opened(self, ticker: Ticker) -> None:
        self.follow_plan(ticker)
        super().opened(ticker)

    def follow_plan(self, ticker: Ticker) -> None:
        casts, (on_host, master) = _native.inference_casts(ticker.engine), _native.host_plan(ticker.engine)
        self.planned = [
            *([Tape(ticker)] if ticker.engine.has_recipes() else ()),
            *([HostUpdates(self.updater, on_host, master)] if on_host else ()),
            *([Streamer(self)] if casts is not None else ()),
            *([NarrowWeights(ticker, casts)] if casts else ()),
        ]
        self.features.add(*self.planned)
        ticker.follow_plan()

    def switch(self, plan: str) -> None:
        """Between two steps. If the plan cannot be used, the old one stays in force."""
        ticker, path = self.ticker, os.fsencode(plan)
        device_type, *figures = _native.read_plan(path)
        if Session.current is not self:
            raise _native.Error("the runtime has been closed; use offplan.load")
        if device_type != self.device_type:
            raise _native.Error(
                f"{plan}: the plan is for the {device_type} device, and this run is on {self.device_type}"
            )
        if ticker is not None:
            with ticker.lock:
                if ticker.stack or self.updating or not ticker.attends():
                    raise _native.Error(
                        "a plan can be replaced only between two steps, awake, by the thread that trains"
                    )
                self.operations.close()
                ticker.call(ticker.engine.set_plan, path)
                self.features.tell(Feature.on_restore)
                self.features.remove(*self.planned)
                self.follow_plan(ticker)
        self.plan, self.budget, self.identified = path, Budget(*figures), False
        if self.device is not None:
            self.device.set_budget(self.budget)

    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        _native.follow_busiest_rank(ticker.engine)

    def identify(self, ticker: Ticker, describe: Callable[[], list[str]]) -> None:
        if ticker.roster is not None and ticker.roster.is_complete():
            return
        try:
            ticker.engine.check_model(describe())
        except _native.Error as error:
            raise _native.Error(f"{os.fsdecode(self.plan)}: {error}") from None

    def wrong_device(self, found: str) -> str:
        return (
            f"{os.fsdecode(self.plan)}: the plan is for the {self.device_type} device, and the model is on {found}; "
            "record this script on this device and generate a plan for it"
        )

    def called_elsewhere(self, module: nn.Module) -> None:
        """Where there is a GPU, a pipeline's next model may yet be on it."""
        parameter = next(module.parameters(), None)
        if parameter is not None:
            self.elsewhere = devices.kind_of(parameter.device)
            if self.device_type == "cuda" and not devices.gpu_may_be_used():
                self.say_unused()

    def say_unused(self) -> None:
        if self.ticker is None and self.elsewhere is not None and not self.said_unused:
            self.said_unused = True
            devices.say(f"running without a plan: {self.wrong_device(self.elsewhere)}")

    def at_exit(self) -> None:
        self.say_unused()
        super().at_exit()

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
            devices.say(summary(stats))
        if self.stats_path is not None:
            lines = (f"  {json.dumps(key)}: {json.dumps(stats[key])}" for key in stats)
            path = company.stats_path(self.stats_path, self.rank)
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
            ticker.restore()
            self.detach()
            self.final_stats = stats
            ticker.buffers.close()
            ticker.device.close()
        return None
