"""Finds out, during a recording, which updates would have been committed if they had run early."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from offplan import _torch
from offplan._memory.buffers import Buffer
from offplan._step.features import Call, Feature, Member, Result, Update
from offplan._step.forecast import Forecast, Inputs, Job, is_one, jobs_of
from offplan._step.operations import Operations, is_scaling
from offplan._step.optimizers import state_of


def writes_to_gradient(job: Job) -> bool:
    """SGD's kernels for lists add the momentum to it."""
    is_listed = job.group.get("foreach") or (job.group.get("foreach") is None and job.parameter.is_cuda)
    return bool(job.group.get("nesterov") and is_listed and not job.group.get("fused"))


class EarlySurvey(Feature):
    """It tries one step, which is not timed. The latest factors of clipping count."""

    def __init__(self, operations: Operations) -> None:
        self.operations, self.ticker = operations, operations.ticker
        self.forecast = Forecast(self.ticker)
        self.inputs: dict[Buffer, object] = {}  # By parameter, as when its gradient was ready.
        self.fit: set[Buffer] = set()
        self.found: dict[str, str] = {}  # The label of each parameter's slice.
        self.factors: dict[str | None, object] = {}
        self.tries = self.has_tried = False

    def before_call(self, call: Call) -> None:
        self.inputs.clear()
        self.forecast.forget_jobs()

    def on_gradient(self, parameter: Tensor, buffer: Buffer) -> None:
        self.tries |= bool(self.forecast.known) and not self.has_tried
        if self.tries:
            self.note(self.ticker.buffers.find(parameter))

    def note(self, buffer: Buffer | None) -> None:
        if buffer is not None and (job := self.forecast.job_for(buffer)) and not writes_to_gradient(job):
            self.inputs[buffer] = Inputs(self.ticker).of(job)

    def is_unchanged(self, buffer: Buffer, job: Job | None) -> bool:
        known = self.inputs.get(buffer)
        return job is not None and known is not None and Inputs(self.ticker).of(job) == known

    def performs(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
        if not is_scaling(function, args, kwargs):
            return None
        buffers = self.ticker.buffers
        owners = list(filter(None, map(buffers.parameter_of, buffers.find_all(_torch.leaves(args[0])))))
        self.factors |= {owner.name: args[1] for owner in owners}
        if not self.tries:
            return None
        unchanged = [owner for owner in owners if self.is_unchanged(owner, self.forecast.job_for(owner))]
        result = self.operations.on_device(function, args, kwargs)
        for owner in unchanged:
            self.note(owner)
        return Result(result)

    def has_updated(self, update: Update) -> None:
        self.forecast.learn(update)
        jobs = jobs_of(update, self.ticker) if self.tries else {}
        self.fit = {buffer for buffer, job in jobs.items() if self.is_unchanged(buffer, job) and self.is_movable(job)}

    def is_movable(self, job: Job) -> bool:
        tensors = [
            value for value in state_of(job.update.optimizer, job.parameter).values() if isinstance(value, Tensor)
        ]
        return all(self.ticker.buffers.find(tensor) or _torch.is_small(tensor) for tensor in tensors)

    def on_slice(self, optimizer: Optimizer, label: str, members: Sequence[Member], sliced: bool) -> None:
        """One tick's parameters are offered together, or not at all. The small ones stay with the script's call."""
        buffers = self.ticker.buffers.find_all(parameter for _, parameter in members) if self.fit else []
        if sliced and self.fit.issuperset(buffers):
            self.found |= {buffer.name: label for buffer in buffers if buffer.name}

    def on_step_end(self) -> None:
        self.has_tried, self.tries, self.fit = self.has_tried or self.tries, False, set()
        self.inputs.clear()
        self.forecast.forget_jobs()

    def candidates(self) -> dict[str, tuple[object, ...]]:
        with _torch.out_of_modes():
            factors = {id(factor): factor for factor in self.factors.values()}
            fires = not all(map(is_one, factors.values()))
        return {} if fires else {name: (label, name in self.factors) for name, label in self.found.items()}
