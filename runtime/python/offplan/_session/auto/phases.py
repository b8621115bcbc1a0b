"""Runs of calls that train nothing: an evaluation, generation or sampling between steps, or a script of inference.

Each is known by the model that it calls first, and has a recording and a plan for inference of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from offplan._features.inference.calls import new_input_size
from offplan._features.inference.recorder import CallRecorder
from offplan._memory.devices import say
from offplan._session.auto.stage import Plan, Stage, Take, describe
from offplan._session.auto.training import Patience
from offplan._step.features import Call

MOST_PHASES = 4


@dataclass(eq=False)
class Phase:
    take: Take
    calls: CallRecorder
    plan: Plan | None = None
    is_planned: bool = False  # From all that has been recorded, even if in vain.
    largest: dict[str, int] = field(default_factory=dict)  # By model, the most input on record.
    patience: Patience = field(default_factory=lambda: Patience(1))
    lacks: int | None = None  # It is to record the next call with at least this much input.


class Phases:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.known: dict[str, Phase] = {}  # The one that was used last comes last.
        self.current: Phase | None = None
        self.latest: tuple[str, int] = "", 0  # The model and the input of the call before.

    def adopt(self, take: Take, calls: CallRecorder) -> None:
        """The run's first recording has turned out to be of such calls."""
        self.current = self.known[next(iter(calls.calls))] = Phase(take, calls)

    def enter(self, name: str) -> Phase:
        phase = self.known.pop(name, None)
        if phase is None:
            calls = CallRecorder(self.stage.session, lambda _: None)
            phase = Phase(self.stage.new_take(calls), calls)
        if len(self.known) == MOST_PHASES:
            self.drop(next(iter(self.known)))
        self.known[name] = phase
        return phase

    def drop(self, name: str) -> None:
        phase = self.known.pop(name)
        self.stage.drop(phase.take)
        self.stage.discard(*filter(None, [phase.plan]))

    def leave(self) -> None:
        phase, self.current = self.current, None
        if phase is None:
            return
        self.judge(phase)
        self.stage.suspend()
        if not phase.calls.infers:  # It has run into a backward pass.
            self.drop(next(name for name, other in self.known.items() if other is phase))

    def judge(self, phase: Phase) -> None:
        """A call that was larger than any on record is worth recording only when its like comes again."""
        if any(self.stage.departures()) and phase.patience.runs_out():
            name, size = self.latest
            phase.lacks = size if size > phase.largest.get(name, size) else 0

    def begin_call(self, call: Call) -> None:
        phase = self.current = self.current or self.enter(call.name)
        self.judge(phase)
        size, count = new_input_size(call.inputs), phase.calls.calls[call.name]
        self.latest = call.name, size
        goes_on = self.stage.current is phase.take and count < self.stage.planner.options.calls
        if not count or goes_on or (phase.lacks is not None and size >= phase.lacks):
            self.record(phase, call.name, size)
        else:
            self.plan(phase)
            self.stage.use(phase.plan)

    def record(self, phase: Phase, name: str, size: int) -> None:
        self.stage.count_as_recorded()
        phase.calls.infers, phase.is_planned, phase.lacks = True, False, None
        phase.largest[name] = max(phase.largest.get(name, 0), size)
        self.stage.record(phase.take)
        if phase.calls.calls and not phase.take.is_warm:
            phase.take.is_warm = True
            self.stage.allow_room()

    def plan(self, phase: Phase) -> None:
        if phase.is_planned:
            return
        visits, old = self.stage.session.about_to_train, phase.plan
        phase.plan = self.stage.make_plan(phase.take, 0, visits, keeps=not visits) or old
        phase.is_planned = True
        if old is not None and phase.plan is not old:
            self.stage.discard(old)
        elif old is None and phase.plan is not None and not visits:
            say(f"going on under a plan for inference, with {describe(phase.plan)}")
            self.stage.session.claim(False)

    def forget_plans(self) -> None:
        for phase in self.known.values():
            self.stage.discard(*filter(None, [phase.plan]))
            phase.plan, phase.is_planned = None, False
