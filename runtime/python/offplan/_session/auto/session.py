"""The session of `offplan auto` and `offplan.auto`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from offplan import _native, _torch
from offplan._features.host.survey import Survey
from offplan._features.parallel.company import Company, local_count
from offplan._features.recompute.trials import TrialTape
from offplan._memory import devices
from offplan._memory.devices import Budget, Device
from offplan._session.auto.learner import Learner
from offplan._session.auto.planner import Options, Planner
from offplan._session.auto.stage import Stage
from offplan._session.limited import LimitedSession
from offplan._step.ticks import Ticker
from offplan._torch.ranks import Rank

HOST_UPDATE = "--host-update"
PREDICTIONS = ("predicted_peak_bytes", "predicted_step_s")


class AutoSession(LimitedSession):
    stage: Stage  # Like the learner, it comes with the ticker.
    learner: Learner

    def __init__(self, options: Options, claim: Callable[[bool], None]) -> None:
        self.planner = Planner(options)
        on_cpu = not devices.gpu_may_be_used()
        budget = None if on_cpu or not self.planner.limit else Budget(self.planner.limit, self.planner.limit, 0, 0)
        super().__init__("cpu" if on_cpu else None, budget, claim, options.stats)

    def configure(self, options: Options) -> None:
        """What has been recorded stays, and is planned anew."""
        old = self.planner.options
        if len({(o.spill_dir, o.strict, HOST_UPDATE in o.flags) for o in (options, old)}) > 1:
            raise _native.Error("spill_dir, strict and host_update cannot change; close the runtime first")
        self.planner, self.stats_path = Planner(options), options.stats
        if self.ticker is not None:
            self.stage.planner = self.planner
            self.learner.training.forget_plans()
            self.learner.phases.forget_plans()
            self.stage.allow_room()

    def switch(self, plan: str) -> None:
        raise _native.Error("offplan.auto makes its own plans; close it, and use offplan.load")

    def open_engine(self, device: Device) -> _native.Engine:
        options = self.planner.options
        engine = device.open_engine(None, options.spill_dir, options.strict, _torch.profiler_is_running())
        if options.stats is not None:
            engine.keep_timeline()
        if options.host_limit is not None:
            engine.set_host_limit(_native.parse_size(options.host_limit))
        return engine

    def opened(self, ticker: Ticker) -> None:
        """Updates on the host keep their state there, so such a plan is never replaced."""
        options = self.planner.options
        on_host = HOST_UPDATE in options.flags and ticker.device.gpu >= 0
        self.stage = Stage(self, ticker, self.planner)
        if ticker.device.gpu >= 0 and (on_host or options.profile is not None):
            self.stage.survey = Survey(ticker.buffers)
        self.learner = Learner(self.stage, learns=not on_host)
        self.features.add(self.learner, TrialTape(ticker))
        super().opened(ticker)
        self.learner.training.tell(f"recording the first steps on {ticker.device.where}; they are real, but slow")

    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        self.stage.company = Company(self.planner.options.meeting, rank)
        _native.share_host(ticker.engine, local_count(rank))

    def identify(self, ticker: Ticker, describe: Callable[[], list[str]]) -> None:
        self.stage.lines = describe()

    def wrong_device(self, found: str) -> str:
        return f"the run began on {self.device_type}, but the model is on {found}; use the CPU or one CUDA GPU"

    def after_step(self, ticker: Ticker) -> None:
        with ticker.lock:
            self.learner.after_step()

    def stats(self) -> dict[str, Any]:
        stats = super().stats()
        if self.final_stats is not None:
            return stats
        training = self.learner.training
        return {
            **stats,
            **({key: training.plan.figures[key] for key in PREDICTIONS} if training.plan is not None else {}),
            "limit_bytes": self.planner.limit or stats["limit_bytes"],
            "steps_before_plan": training.first_steps,
            "before_plan_s": round(training.first_s, 3),
            "plans_made": self.stage.plan_count,
        }

    def finish(self, ticker: Ticker) -> None:
        self.learner.conclude()
        super().finish(ticker)
