"""Carries out a plan's early updates.

Until `step` the script finds the old weights and state, through any alias and on any thread. `step` commits an update
only if all its inputs are still the same, so a guess costs time and never a result.
"""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offplan import _torch
from offplan._features.early import stand_ins
from offplan._features.early.stand_ins import Draft
from offplan._memory.buffers import Buffer
from offplan._step.features import Call, Feature, Result, Update
from offplan._step.forecast import Forecast, Inputs, Score, describe_factor, is_one, jobs_of
from offplan._step.operations import Operations, is_scaling
from offplan._step.optimizers import step_on


def is_the_optimizers(error: Exception) -> bool:
    """The script's own step will raise that again, if it is due. Any other may come from a signal handler."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(("torch.optim.", "offplan._features.early."))


class EarlyUpdates(Feature):
    def __init__(self, operations: Operations) -> None:
        self.operations, self.ticker = operations, operations.ticker
        self.forecast = Forecast(self.ticker)
        self.drafts: dict[Buffer, Draft] = {}
        self.score, self.falls_back = Score(), False
        self.neutral_factor: tuple[int, object] = -1, None  # The call that had it, and what it was.

    # ---- In backward ----

    def on_gradient(self, parameter: Tensor, buffer: Buffer) -> None:
        due = self.ticker.engine.early_now() if self.forecast.known and self.ticker.attends() else ()
        if not due:
            return
        self.score.due += len(due)
        inputs = Inputs(self.ticker)
        jobs = {one: job for one in due if one not in self.drafts and (job := self.forecast.job_for(one))}
        drafts = {one: Draft(job, known) for one, job in jobs.items() if (known := inputs.of(job)) is not None}
        try:
            with torch.no_grad():
                self.ticker.call(self.begin, drafts)
                self.run([draft for draft in drafts.values() if draft.stand_ins])
            self.drafts |= {
                one: drafts.pop(one) for one in list(drafts) if drafts[one].stand_ins and drafts[one].is_whole()
            }
        except Exception as error:
            if not is_the_optimizers(error):
                raise
        finally:
            self.discard(drafts)

    def begin(self, drafts: dict[Buffer, Draft]) -> None:
        for draft in drafts.values():
            if not draft.begin(self.ticker.buffers):
                draft.discard()

    def run(self, drafts: list[Draft]) -> None:
        for update in {id(draft.job.update): draft.job.update for draft in drafts}.values():
            own = [(draft, draft.lend_gradient()) for draft in drafts if draft.job.update is update]
            state = defaultdict(dict, {weights: draft.state for draft, weights in own})
            step_on(update, [(draft.job.group, weights) for draft, weights in own], state)

    def discard(self, drafts: dict[Buffer, Draft]) -> None:
        def run() -> None:
            while drafts:
                drafts.popitem()[1].discard()

        if drafts:
            self.ticker.call(run)
            drafts.clear()

    # ---- Clipping ----

    def performs(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
        """A norm that is within its bound gives the factor 1, and then the gradients need not be touched."""
        if not self.drafts or not is_scaling(function, args, kwargs):
            return None
        tensors, buffers = _torch.leaves(args[0]), self.ticker.buffers
        gradients = {id(t): b for t in tensors if (b := buffers.find(t)) and buffers.parameter_of(b) in self.drafts}
        if not gradients:
            return None
        factor = self.operations.calls, describe_factor(args[1], self.ticker)
        is_known = any(new is not None and new == old for new, old in zip(factor, self.neutral_factor, strict=True))
        if not is_known and not is_one(args[1]):
            self.discard(self.drafts)
            self.fall_back(True)
            return None
        self.neutral_factor = factor
        self.operations.announce(args, unneeded=list(gradients.values()))
        if others := [tensor for tensor in tensors if id(tensor) not in gradients]:
            function(others, args[1])
        torch.autograd.graph.increment_version([tensor for tensor in tensors if id(tensor) in gradients])
        return Result(args[0])

    # ---- At the script's call ----

    def has_updated(self, update: Update) -> set[int]:
        self.forecast.learn(update)
        own = [one for one, draft in self.drafts.items() if draft.job.update.optimizer is update.optimizer]
        drafts = {one: self.drafts.pop(one) for one in own}
        committed: set[int] = set()
        try:
            inputs, jobs = Inputs(self.ticker), jobs_of(update, self.ticker) if drafts else {}
            fit = [draft for one, draft in drafts.items() if one in jobs and inputs.of(jobs[one]) == draft.inputs]
            with torch.no_grad():
                self.ticker.call(self.commit, fit, committed)
        finally:
            self.discard(drafts)
        self.score.done += len(committed)
        if not self.score.due or self.score.has_failed(len(self.drafts)):
            self.discard(self.drafts)
            self.fall_back(True)
        return committed

    def commit(self, drafts: list[Draft], committed: set[int]) -> None:
        drafts = [draft for draft in drafts if draft.exchange(self.ticker.buffers)]
        stand_ins.copy_small(drafts)
        committed.update(id(draft.job.parameter) for draft in drafts)

    def fall_back(self, wanted: bool) -> None:
        if wanted != self.falls_back and self.ticker.attends():
            self.falls_back = wanted
            self.ticker.call(self.ticker.engine.fall_back, wanted)
            self.ticker.follow_engine()

    def on_step_end(self) -> None:
        self.close()
        self.score.end_step(self.ticker)
        self.fall_back(self.score.rest > 0)

    def before_call(self, call: Call) -> None:
        """Another pass would fetch the old weights."""
        self.close()

    def on_restore(self) -> None:
        self.close()

    def close(self) -> None:
        self.discard(self.drafts)
        self.forecast.forget_jobs()
