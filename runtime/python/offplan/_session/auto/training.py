"""Chooses the plan for each pass of training, and decides when to record and to plan. It goes by counts and sizes."""

from __future__ import annotations

import time
from collections import Counter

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


class Training:
    def __init__(self, stage: Stage, take: Take, learns: bool) -> None:
        self.stage, self.learns = stage, learns
        self.take: Take | None = take
        self.owed = RECORDED_STEPS  # The take is being recorded until it has so many steps.
        self.sizes: dict[str, tuple[int, int]] = {}  # By model, the least and most input of its recorded passes.
        self.plans: list[Plan] = []
        self.plan: Plan | None = None  # The latest in force.
        self.failed = False  # To plan, from this take.
        self.passes: Counter[Plan] = Counter()
        self.short_passes: Counter[Plan] = Counter()
        self.largest: dict[Plan, int] = {}
        self.outgrown: dict[Plan, int] = {}  # The input with which a step needed more than it allows for.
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
        self.stage.discard(*self.plans)
        self.plans, self.plan, self.failed = [], None, False
        for table in (self.passes, self.short_passes, self.largest, self.outgrown):
            table.clear()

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
        return max(size, int(SHORTEST * max((plan.capacity for plan in self.plans), default=0)))

    def choose(self, size: int) -> None:
        if self.failed or (self.plans and not self.learns):
            return
        size = self.counted_as(size)
        plan = min((plan for plan in self.plans if plan.capacity >= size), key=lambda p: p.capacity, default=None)
        if plan is None:
            if size <= self.most_recorded or (self.knows_growth and size <= REACH * self.most_recorded):
                self.add_plan(size)
            elif not self.record_sizes():
                self.plan = max(self.plans, key=lambda p: p.capacity, default=None)
            return
        self.plan = plan
        self.passes[plan] += 1
        self.largest[plan] = max(self.largest.get(plan, 0), size)
        if plan in self.outgrown:
            if TELLING * size >= self.outgrown[plan] and self.record_sizes():
                self.retire(plan)
        elif len(self.plans) < MOST_PLANS and plan.figures["plain_peak_bytes"] > plan.figures["limit_bytes"]:
            self.tighten(plan, size)

    def tighten(self, plan: Plan, size: int) -> None:
        self.short_passes[plan] += SHORT * size < plan.capacity
        if self.short_passes[plan] == SHORT_PASSES:
            self.short_passes[plan] = 0
            if self.knows_growth or not self.record_sizes():
                self.add_plan(size)
        elif self.passes[plan] == SETTLED_PASSES and TELLING * self.largest[plan] < plan.capacity:
            self.add_plan(self.largest[plan], with_margin=False)

    def record_sizes(self) -> bool:
        """Adds the rest of this step to the recording, if that can be done from here."""
        if self.take is None or not self.stage.can_resume(self.take):
            return False
        self.owed = self.stage.steps_of(self.take) + 1
        self.stage.count_as_recorded()
        return True

    def retire(self, plan: Plan) -> None:
        self.plans.remove(plan)
        self.stage.discard(plan)
        self.plan = None if plan is self.plan else self.plan
        for table in (self.passes, self.short_passes, self.largest, self.outgrown):
            table.pop(plan, None)

    def add_plan(self, size: int, with_margin: bool = True) -> None:
        assert self.take is not None
        self.has_planned = True
        varies = any(least < most for least, most in self.sizes.values())
        margin = MARGIN if self.knows_growth else BLIND_MARGIN
        capacities = [int(margin * size), size] if varies and with_margin else [size]
        is_largest = all(plan.capacity <= capacities[0] for plan in self.plans)
        plan = self.stage.make_plan(self.take, capacities, visits=False, keeps=is_largest)
        if plan is None:
            self.failed, self.plan = True, max(self.plans, key=lambda p: p.capacity, default=None)
            return
        if not self.plans:
            self.tell(f"going on under a plan, with {describe(plan)}")
        if len(self.plans) == MOST_PLANS:
            self.retire(min(self.plans, key=lambda p: p.capacity))
        self.plans.append(plan)
        self.plan, self.stage.planner.limit = plan, max(self.stage.planner.limit, plan.figures["limit_bytes"])

    # ---- Steps ----

    def after_step(self, was_whole: bool) -> None:
        """`was_whole` is false if calls that belong to every step were left out of its recording."""
        had_planned = self.has_planned
        self.note_departures()
        if self.take is not None and self.stage.current is self.take:
            self.after_recorded_step(self.take, was_whole)
        elif self.plan is not None and self.learns:
            self.judge(self.plan)
        elif not (self.plans or self.is_recording or self.failed):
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
        self.take_up_plan(self.counted_as(max(self.inputs, default=0)) if self.plans else self.most_recorded)

    def take_up_plan(self, size: int) -> None:
        self.add_plan(size)
        self.stage.use(self.plan)
        self.stage.start_step()

    def judge(self, plan: Plan) -> None:
        if not self.strayed:
            self.straying.count = 0
            if self.grew and self.growing.runs_out():
                self.outgrown[plan] = max(self.inputs, default=0)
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
