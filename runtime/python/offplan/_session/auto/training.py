"""Chooses the plan for each pass of training, and decides when to record and to plan. It goes by counts and sizes."""

from __future__ import annotations

import time
from dataclasses import dataclass

from offplan._memory.devices import say
from offplan._session.auto.stage import Plan, Stage, Take, describe
from offplan._step.features import Call

RECORDED_STEPS = 3  # One each to warm up, to discover uses and to time.
STUDIED_PASSES = 3
MOST_PLANS = 8
SECONDS_BETWEEN_NEWS = 15

# Ratios of input sizes. Two sizes on record that differ by the first show how memory grows, up to the second beyond.
TELLING, REACH = 1.1, 2
# A plan for a size that was not foreseen leaves room for larger ones, more of it where growth is understood.
MARGIN, BLIND_MARGIN = 1.2, 1.05
# A pass is short if its plan is for this much more. Those below the last share of the longest count as that long.
SHORT, SHORTEST = 1.5, 1 / 8
SHORT_PASSES = 3  # So many of them get a plan of their own.
SETTLED_PASSES = 50  # After so many, a plan's unused margin is given up.


class Patience:
    """Each time that it runs out it doubles, so that what cannot be learnt costs ever less."""

    def __init__(self, length: int) -> None:
        self.length, self.count = length, 0

    def runs_out(self) -> bool:
        self.count += 1
        if self.count < self.length:
            return False
        self.length, self.count = 2 * self.length, 0
        return True


@dataclass(eq=False)
class Rung:
    """A plan for passes with up to so much input, and how it has served."""

    plan: Plan
    capacity: int
    passes: int = 0
    short_passes: int = 0
    largest: int = 0
    outgrown_at: int | None = None  # The input with which a step needed more than it allows for.


class Training:
    def __init__(self, stage: Stage, take: Take, learns: bool) -> None:
        self.stage, self.learns = stage, learns
        self.take: Take | None = take
        self.owed = RECORDED_STEPS  # The take is being recorded until it has so many steps.
        self.sizes: dict[str, tuple[int, int]] = {}  # By model, the least and most input of its recorded passes.
        self.rungs: list[Rung] = []  # From the smallest up.
        self.rung: Rung | None = None  # The latest in force.
        self.failed = False  # To plan, from this take.
        self.inputs: list[int] = []  # Of this step's passes.
        self.earlier_inputs: list[int] = []
        self.grew = self.strayed = False
        self.growing, self.straying = Patience(1), Patience(2)
        self.has_planned = False
        self.first_steps, self.first_s = 0, 0.0  # Those before the first plan, and their time with its making.
        self.step_began = self.news_at = time.monotonic()

    @property
    def is_recording(self) -> bool:
        return self.take is None or self.stage.steps_of(self.take) < self.owed

    @property
    def plan(self) -> Plan | None:
        return None if self.rung is None else self.rung.plan

    def note_departures(self) -> None:
        grew, strayed = self.stage.departures()
        self.grew, self.strayed = self.grew or grew, self.strayed or strayed

    def go_on(self) -> None:
        """Takes the stage back from calls between steps."""
        if not self.is_recording:
            return self.stage.use(self.plan)
        if self.take is None:
            self.take = self.stage.new_take()
        if self.stage.current is self.take or self.stage.can_resume(self.take):
            self.stage.record(self.take)
            return self.stage.discover()
        return self.stage.use(None)

    def forget_plans(self) -> None:
        self.stage.discard(*(rung.plan for rung in self.rungs))
        self.rungs, self.rung, self.failed = [], None, False

    # ---- Passes ----

    def begin_pass(self, call: Call) -> None:
        """The size of a step's later passes is not known yet, so the step before stands in for them."""
        if not (self.first_steps or self.inputs):
            self.step_began = time.monotonic()
        self.inputs.append(call.input_bytes)
        if not self.is_recording:
            self.choose(max(self.inputs + (self.earlier_inputs if len(self.earlier_inputs) > 1 else [])))
        self.go_on()
        if self.take is not None and self.stage.current is self.take:
            self.record_pass(self.take, call)

    def record_pass(self, take: Take, call: Call) -> None:
        self.stage.engine.hurry()
        if self.stage.steps_of(take):
            least, most = self.sizes.get(call.name, (call.input_bytes, 0))
            self.sizes[call.name] = min(least, call.input_bytes), max(most, call.input_bytes)
        if len(self.inputs) > 1 and not take.is_warm:
            take.is_warm = True
            self.stage.allow_room()
        self.stage.discover(len(self.inputs) <= STUDIED_PASSES)
        if time.monotonic() > self.news_at + SECONDS_BETWEEN_NEWS and len(self.inputs) > 1:
            self.tell(f"recording pass {len(self.inputs)} of step {self.stage.session.steps + 1}")

    def tell(self, news: str) -> None:
        self.news_at = time.monotonic()
        if (rank := self.stage.session.rank) is None or rank.speaks_for_node():
            say(news)

    @property
    def knows_growth(self) -> bool:
        return any(most >= TELLING * least > 0 for least, most in self.sizes.values())

    @property
    def most_recorded(self) -> int:
        return max((most for _, most in self.sizes.values()), default=0)

    def counted_as(self, size: int) -> int:
        return max(size, int(SHORTEST * self.rungs[-1].capacity)) if self.rungs else size

    def choose(self, size: int) -> None:
        if self.failed or (self.rungs and not self.learns):
            return
        size = self.counted_as(size)
        rung = next((rung for rung in self.rungs if rung.capacity >= size), None)
        if rung is None:
            return self.grow(size)
        self.rung, rung.passes, rung.largest = rung, rung.passes + 1, max(rung.largest, size)
        if rung.outgrown_at is not None:
            if TELLING * size >= rung.outgrown_at and self.record_sizes():
                self.retire(rung)
        elif len(self.rungs) < MOST_PLANS and rung.plan.figures["plain_peak_bytes"] > rung.plan.figures["limit_bytes"]:
            self.tighten(rung, size)
        return None

    def grow(self, size: int) -> None:
        """An estimate is no ground for raising a limit that the user has named."""
        is_estimate = size > self.most_recorded
        can_plan = not is_estimate or (self.knows_growth and size <= REACH * self.most_recorded)
        if can_plan and self.add_rung(size, insists=not is_estimate or self.stage.planner.is_least):
            return
        if self.failed or not self.record_sizes():
            self.rung = self.rungs[-1] if self.rungs else None

    def tighten(self, rung: Rung, size: int) -> None:
        """If the planner refuses, it is not asked again."""
        is_short = SHORT * size < rung.capacity
        rung.short_passes += is_short
        if is_short and rung.short_passes == SHORT_PASSES:
            if (not self.knows_growth and self.record_sizes()) or self.add_rung(size, insists=False):
                rung.short_passes = 0
        elif rung.passes == SETTLED_PASSES and TELLING * rung.largest < rung.capacity:
            self.try_rung(rung.largest, insists=False)

    def record_sizes(self) -> bool:
        """Adds the rest of this step to the recording, if that can be done from here."""
        if self.take is None or not self.stage.can_resume(self.take):
            return False
        self.owed = self.stage.steps_of(self.take) + 1
        self.stage.count_as_recorded()
        return True

    def retire(self, rung: Rung) -> None:
        self.rungs.remove(rung)
        self.stage.discard(rung.plan)
        self.rung = None if rung is self.rung else self.rung

    def add_rung(self, size: int, insists: bool) -> bool:
        """With a margin if sizes vary, and the limit has room for it. A share is of the peak without one."""
        varies = any(least < most for least, most in self.sizes.values())
        margin = MARGIN if self.knows_growth else BLIND_MARGIN
        if varies and self.stage.planner.limit and self.try_rung(int(margin * size), insists=False):
            return True
        return self.try_rung(size, insists)

    def try_rung(self, capacity: int, insists: bool) -> bool:
        assert self.take is not None
        self.has_planned = True
        is_largest = not self.rungs or self.rungs[-1].capacity <= capacity
        plan = self.stage.make_plan(self.take, capacity, visits=False, keeps=is_largest, insists=insists)
        if plan is None:
            self.failed = insists
            return False
        if not self.rungs:
            self.tell(f"going on under a plan, with {describe(plan)}")
        if len(self.rungs) == MOST_PLANS:
            self.retire(self.rungs[0])
        self.rung = Rung(plan, capacity)
        self.rungs = sorted([*self.rungs, self.rung], key=lambda rung: rung.capacity)
        self.stage.planner.limit = max(self.stage.planner.limit, plan.figures["limit_bytes"])
        return True

    # ---- Steps ----

    def after_step(self, was_whole: bool) -> None:
        """`was_whole` is false if calls that belong to every step were left out of its recording."""
        had_planned = self.has_planned
        self.note_departures()
        if self.take is not None and self.stage.current is self.take:
            self.after_recorded_step(self.take, was_whole)
        elif self.rung is not None and self.learns:
            self.judge(self.rung)
        elif not (self.rungs or self.is_recording or self.failed):
            self.take_up_plan(self.most_recorded)
        if self.inputs:
            self.earlier_inputs, self.inputs = self.inputs, []
        self.grew = self.strayed = False
        self.first_s += 0 if had_planned else time.monotonic() - self.step_began
        self.step_began = time.monotonic()

    def after_recorded_step(self, take: Take, was_whole: bool) -> None:
        steps = self.stage.steps_of(take)
        self.owed += steps == self.owed == RECORDED_STEPS and not was_whole
        if not self.has_planned:
            self.first_steps += 1
            self.tell(f"recorded step {steps} of {self.owed} in {time.monotonic() - self.step_began:.1f} s")
        take.is_warm, take.calls = True, None
        if self.is_recording:
            self.stage.allow_room()
            self.stage.discover()
            self.stage.count_as_recorded()
            return
        self.take_up_plan(self.counted_as(max(self.inputs, default=0)) if self.rungs else self.most_recorded)

    def take_up_plan(self, size: int) -> None:
        self.add_rung(size, insists=True)
        self.stage.use(self.plan)
        self.stage.start_step()

    def judge(self, rung: Rung) -> None:
        if not self.strayed:
            self.straying.count = 0
            if self.grew and self.growing.runs_out():
                rung.outgrown_at = max(self.inputs, default=0)
        elif self.straying.runs_out():
            self.record_anew()

    def record_anew(self) -> None:
        """The model is warm, so the recording starts with its second step."""
        assert self.take is not None
        self.tell(f"the script has changed its ways, so it is recorded again from step {self.stage.session.steps + 1}")
        self.forget_plans()
        self.stage.drop(self.take)
        self.take, self.owed, self.sizes = self.stage.new_take(), RECORDED_STEPS, {}
        self.stage.session.identified = False
        self.stage.record(self.take)
        self.stage.start_step()
        self.stage.count_as_recorded()
        self.stage.discover()
