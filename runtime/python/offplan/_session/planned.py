"""A session that runs a plan."""

from __future__ import annotations

import os
from collections.abc import Callable

from torch import nn

from offplan import _native
from offplan._features.recompute.tape import Tape
from offplan._memory import devices
from offplan._memory.devices import Budget, Device
from offplan._session import kit
from offplan._session.limited import LimitedSession
from offplan._session.session import Session
from offplan._step.features import Feature
from offplan._step.ticks import Ticker
from offplan._torch.ranks import Rank


class PlannedSession(LimitedSession):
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
        self.elsewhere: str | None = None  # The kind of device that a model was called on before any was on the plan's.
        self.said_unused = False
        self.planned: list[Feature] = []  # The features that the plan needs.
        device_type, *figures = _native.read_plan(self.plan)
        super().__init__(device_type, Budget(*figures), claim, stats_path)
        self.reports = reports

    def open_engine(self, device: Device) -> _native.Engine:
        engine = device.open_engine(self.plan, self.spill_dir, self.strict, False)
        if self.stats_path is not None:
            engine.keep_timeline()
        return engine

    def opened(self, ticker: Ticker) -> None:
        self.follow_plan(ticker)
        super().opened(ticker)

    def follow_plan(self, ticker: Ticker) -> None:
        self.planned = [*([Tape(ticker)] if ticker.engine.has_recipes() else ()), *kit.for_plan(self, ticker)]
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
