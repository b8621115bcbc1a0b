"""Puts a plan in force, or a recording, or neither, and makes plans from recordings. Which and when is for others."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from offplan import _native, _torch
from offplan._features.early.survey import EarlySurvey
from offplan._features.host.survey import Survey
from offplan._features.inference.recorder import CallRecorder
from offplan._features.parallel import company
from offplan._features.parallel.company import Company
from offplan._memory.devices import Budget, say
from offplan._session import kit
from offplan._session.auto.planner import Planner
from offplan._session.limited import LimitedSession
from offplan._step.features import STEP, Feature
from offplan._step.ticks import Ticker
from offplan._step.uses import Uses

NO_PLAN = -1
DISCOVERY_STEP = 1
PHASE_PATIENCE_S = 2  # For the other ranks, which may not have such calls at all.
COLD_SHARE = 7 / 8  # Of the limit, for the allocator, while libraries are still loading their kernels.


@dataclass(eq=False)
class Take:
    """A recording, which can be suspended and taken up again."""

    number: int
    calls: CallRecorder | None = None  # For as long as it may be one of inference.
    is_warm: bool = False  # It has shown how much memory a pass or a call takes.


@dataclass(eq=False)
class Plan:
    number: int
    budget: Budget
    figures: dict[str, Any]
    visits: bool  # It is for calls between the steps of training.


class Stage:
    def __init__(self, session: LimitedSession, ticker: Ticker, planner: Planner) -> None:
        self.session, self.ticker, self.engine, self.planner = session, ticker, ticker.engine, planner
        self.current: Plan | Take | None = None
        self.own: list[Feature] = []  # The features that it needs.
        self.discovery: Uses | None = None
        self.discarded: list[Plan] = []
        self.company: Company | None = None
        self.survey: Survey | None = None
        self.early = EarlySurvey(session.operations)
        self.lines: list[str] = []  # Describe the model that is trained.
        self.plan_count = 0
        self.has_started = False  # The script's own steps have had a plan.
        self.peak_before = self.reached = 0  # The process's peak before the latest recording, and if that raised it.
        self.counted = (0, 0)

    def ask(self, method: Callable[..., Any], *arguments: object) -> Any:
        answers: list[Any] = []
        self.ticker.call(lambda: answers.append(method(*arguments)))
        if not answers:
            raise _native.Error("plans cannot change while a CUDA graph is being captured, or in a signal handler")
        return answers[0]

    def departures(self) -> tuple[bool, bool]:
        """Whether, since the last time of asking, the run has needed more than planned, and has taken another way."""
        before, self.counted = self.counted, self.engine.departures()
        return self.counted[0] > before[0], self.counted[1] > before[1]

    # ---- Switching ----

    def suspend(self) -> None:
        """Ends a recording for the time being."""
        if isinstance(self.current, Take):
            self.current = None
            self.discover(False)
            self.set_features([])
            self.ask(self.engine.suspend_recorder)
            peak = self.ticker.device.memory()[1]
            self.reached = peak if peak > self.peak_before else self.reached

    def set_features(self, features: list[Feature]) -> None:
        self.session.features.remove(*self.own)
        self.session.features.add(*features)
        self.own = features

    def put_in_force(self, plan: Plan | None) -> None:
        self.suspend()
        self.session.features.tell(Feature.on_restore)
        self.set_features([])
        self.ask(self.engine.use_plan, *((NO_PLAN, False) if plan is None else (plan.number, plan.visits)))
        self.current = plan
        for old in [old for old in self.discarded if old is not plan]:
            self.discarded.remove(old)
            self.ask(self.engine.remove_plan, old.number)

    def use(self, plan: Plan | None) -> None:
        """Without a plan, buffers move as they are needed."""
        if plan is self.current:
            return
        self.put_in_force(plan)
        if plan is not None:
            self.set_features(kit.for_plan(self.session, self.ticker))
            self.ticker.device.set_budget(plan.budget)
        self.ticker.follow_engine()

    def record(self, take: Take) -> None:
        if take is self.current:
            return
        self.put_in_force(None)
        self.peak_before = self.ticker.device.memory()[1]
        self.ask(self.engine.resume_recorder, take.number, _torch.profiler_is_running())
        self.adopt(take)
        self.ticker.follow_engine()

    def adopt(self, take: Take) -> None:
        """The engine is at work on it."""
        self.current = take
        self.set_features(
            [*kit.for_recording(self.session, self.ticker), *filter(None, (take.calls, self.survey, self.early))]
        )
        self.allow_room()

    def allow_room(self) -> None:
        take, device = self.current, self.ticker.device
        if not isinstance(take, Take):
            return
        self.ticker.call(device.measure_context, self.engine)
        sharers = self.company.count() if self.company is not None and device.gpu < 0 else 1
        room = self.planner.room(self.engine.recorded(take.number)[1], self.engine.usable_bytes() // sharers)
        self.engine.set_room(room)
        device.set_room(room if take.is_warm else int(COLD_SHARE * room))

    def discover(self, wanted: bool = True) -> None:
        """Looks for what each operation uses, if this is the step for that."""
        wanted = wanted and isinstance(self.current, Take) and self.steps_of(self.current) == DISCOVERY_STEP
        if wanted and self.discovery is None and Uses.is_possible():
            self.discovery = Uses(self.ticker, self.engine.touch).__enter__()
        elif not wanted and self.discovery is not None:
            discovery, self.discovery = self.discovery, None
            discovery.leave()

    def start_step(self) -> None:
        """For what has come into force just after a step's end."""
        self.engine.repeat_step()
        self.ticker.tick(STEP, "")

    # ---- Recordings ----

    def new_take(self, calls: CallRecorder | None = None) -> Take:
        return Take(self.engine.open_recorder(), calls)

    def count_as_recorded(self) -> None:
        """The steps before the first plan have none to leave."""
        if self.has_started:
            self.engine.count_as_recorded()

    def steps_of(self, take: Take) -> int:
        return self.engine.recorded(take.number)[0]

    def can_resume(self, take: Take) -> bool:
        return self.engine.recorded(take.number)[2]

    def drop(self, take: Take) -> None:
        if take is self.current:
            self.suspend()
        self.ask(self.engine.close_recorder, take.number)

    # ---- Plans ----

    def discard(self, *plans: Plan) -> None:
        """They go at the next switch."""
        self.discarded += plans

    def write_profile(self, take: Take, path: str, capacity: int) -> None:
        options = self.planner.options
        lines = self.lines if take.calls is None else take.calls.lines
        description = kit.describe(self.ticker, lines, options.command)
        candidates = {} if self.survey is None else self.survey.candidates(), self.early.candidates()
        rank = None
        if self.company is not None:
            patience_s = company.PATIENCE_S if take.calls is None else PHASE_PATIENCE_S
            rank = self.company.describe(*self.session.held_by_job(), patience_s)
        if not self.plan_count:  # Measuring the links takes a block of its own.
            self.ticker.device.release_cache()
        spares_disk = not (options.host_limit or options.flags or options.profile)
        arguments = os.fsencode(path), description, candidates, rank, take.number, capacity, spares_disk
        self.ask(self.engine.write_profile, *arguments)

    def make_plan(self, take: Take, capacity: int, visits: bool, keeps: bool, insists: bool = True) -> Plan | None:
        """For passes with this much input. With `keeps`, the user gets its files. Unless it `insists`, it does not
        raise the limit or complain."""
        self.suspend()
        options = self.planner.options
        try:
            with tempfile.TemporaryDirectory(prefix="offplan-") as folder:
                files = os.path.join(folder, "profile.db"), os.path.join(folder, "plan")
                self.write_profile(take, files[0], capacity)
                if insists:
                    figures = self.planner.at_any_limit(*files, visits, self.reached)
                elif (figures := self.planner.within_limit(*files, visits))["limit_bytes"] < self.reached:
                    return None
                number, *budget = self.ask(self.engine.add_plan, os.fsencode(files[1]))
                for made, kept in zip(files, (options.profile, options.plan), strict=True) if keeps else ():
                    self.keep(made, kept)
        except (_native.Error, OSError) as error:
            if insists and options.strict:
                raise
            if insists:
                say(f"no plan could be made, so tensors move only as they are needed, which is slow: {error}")
            return None
        self.planner.pass_on_notes(figures)
        if options.json and not self.plan_count:
            print(json.dumps(figures), flush=True)
        self.has_started |= not visits
        self.plan_count, self.reached = self.plan_count + 1, 0
        return Plan(number, Budget(*budget), figures, visits)

    def keep(self, made: str, kept: str | None) -> None:
        if kept is None:
            return
        try:
            with open(made, "rb") as file:
                _native.write_file(os.fsencode(company.path_for(kept, self.session.rank)), file.read())
        except _native.Error as error:
            say(str(error))


def describe(plan: Plan) -> str:
    size, figures = _native.format_size, plan.figures
    slowdown = figures["predicted_step_s"] / figures["plain_step_s"] if figures["plain_step_s"] else 1
    return (
        f"a peak of {size(figures['predicted_peak_bytes'])} instead of {size(figures['plain_peak_bytes'])}, within "
        f"{size(figures['limit_bytes'])}, at a predicted {slowdown:.2f} times the time"
    )
