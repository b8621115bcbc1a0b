"""Tells the calls that belong to a step of training from those between steps, and hands each to whoever plans it."""

from __future__ import annotations

from offplan._features.inference.recorder import CallRecorder
from offplan._session.auto.phases import Phases
from offplan._session.auto.stage import Stage, Take
from offplan._session.auto.training import Training
from offplan._step.features import Call, Feature, Update

# A step may start with so many calls without gradients, as of a teacher or an encoder. More make a phase.
MOST_LEADING_CALLS = 8


class Learner(Feature):
    def __init__(self, stage: Stage, learns: bool) -> None:
        """The engine's first recorder is at work. Unless it `learns`, there is only one plan for training."""
        self.stage, self.run, self.learns = stage, stage.session, learns
        first = Take(0, CallRecorder(self.run, self.count_call))
        self.training, self.phases = Training(stage, first, learns), Phases(stage)
        self.awaits_backward = False  # Unless backward has begun since the latest call with gradients.
        self.leading: list[str] = []  # The models of the calls without gradients that this step has begun with.
        self.usual: set[str] = set()  # Those of the step before, unless they made a phase.
        self.was_whole = True
        stage.adopt(first)

    def count_call(self, _calls: int) -> None:
        take = self.stage.current
        if isinstance(take, Take) and not take.is_warm and not self.run.about_to_train:
            take.is_warm = True
            self.stage.allow_room()

    def ahead_of_call(self, call: Call) -> None:
        with self.run.staying_open():
            self.hand_over(call)

    def hand_over(self, call: Call) -> None:
        trains = call.with_gradients and self.run.about_to_train
        passes, in_backward = self.stage.engine.progress()
        self.awaits_backward &= not in_backward
        if self.awaits_backward:  # Its activations have their places in the plan that is in force.
            return
        if not trains and not self.training.inputs and len(self.leading) <= MOST_LEADING_CALLS:
            self.leading.append(call.name)
        if not trains and self.is_of_phase(call, at_start=not (passes or in_backward)):
            if self.phases.current is None:
                self.training.note_departures()
            self.was_whole &= call.name not in self.usual or len(self.leading) > MOST_LEADING_CALLS
            self.phases.begin_call(call)
        elif trains:
            self.phases.leave()
            self.awaits_backward = True
            self.training.begin_pass(call)

    def is_of_phase(self, call: Call, at_start: bool) -> bool:
        training, take = self.training, self.training.take
        if self.phases.current is not None:
            return True
        if self.run.updating or (training.has_planned and not self.learns):
            return False
        if not training.is_recording:
            return not self.stage.engine.expects(call.kind, call.name)
        if take is None or take.calls is None or not take.calls.infers:
            return at_start and (call.name not in self.usual or len(self.leading) > MOST_LEADING_CALLS)
        if training.inputs or take.calls.calls[call.name] < self.stage.planner.options.calls:
            return False
        training.take = None
        self.phases.adopt(take, take.calls)
        return True

    def resume_training(self) -> None:
        if self.phases.current is not None:
            self.phases.leave()
            self.training.go_on()

    def runs(self, update: Update) -> None:
        self.awaits_backward = False
        self.resume_training()
        self.stage.discover()

    def on_step_end(self) -> None:
        self.resume_training()

    def after_step(self) -> None:
        self.usual = set(self.leading if len(self.leading) <= MOST_LEADING_CALLS else ())
        was_whole, self.was_whole, self.leading, self.awaits_backward = self.was_whole, True, [], False
        had_planned = self.training.has_planned
        with self.run.staying_open():
            self.training.after_step(was_whole)
        if self.training.has_planned and not had_planned:  # The limit is settled only now.
            self.phases.forget_plans()

    def conclude(self) -> None:
        """At the script's end. The statistics describe the plan in force, which must be the one that was kept."""
        options, training, take = self.stage.planner.options, self.training, self.training.take
        self.stage.discover(False)
        wants_files = options.plan is not None or options.profile is not None
        if take is not None and take.calls is not None and take.calls.infers and take.calls.calls:
            self.phases.adopt(take, take.calls)
        if training.rungs:
            training.rung = training.rungs[-1] if wants_files else training.rung
            self.stage.use(training.plan)
        elif self.phases.current is not None and not self.run.about_to_train and wants_files:
            self.phases.plan(self.phases.current)
        elif wants_files:
            training.tell("the script ended before its recording did, so there is no profile or plan to keep")

    def close(self) -> None:
        self.stage.discover(False)
