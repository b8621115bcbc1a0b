"""What updates ahead of the script's call need: which are coming, and all that each depends on. If that is the same at
`step` as it was earlier, so is the result."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from itertools import chain
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from offplan import _torch
from offplan._memory import numbers
from offplan._memory.buffers import Buffer
from offplan._step.features import Update
from offplan._step.optimizers import can_slice, family_of, members_of, state_of
from offplan._step.ticks import Ticker
from offplan._torch import ranks, settings

SCALER_ATTRIBUTES = ("grad_scale", "found_inf")
# A step in which more than this share of the updates is missed counts as a failure.
MOST_MISSED = 1 / 4
LONGEST_REST = 256  # In steps.


class UnknownError(Exception):
    """A value could change without a trace."""


class Job(NamedTuple):
    update: Update
    group: dict[str, Any]
    parameter: Tensor


def jobs_of(update: Update, ticker: Ticker) -> dict[Buffer, Job]:
    """By each parameter's buffer. Those that share a tensor with another are updated in an order that counts."""
    optimizer = update.optimizer
    if ranks.has_process_group() or any(getattr(optimizer, name, None) is not None for name in SCALER_ATTRIBUTES):
        return {}
    members = members_of(optimizer)
    keys = [tuple(map(_torch.storage_key, family_of(optimizer, p))) for _, p in members]
    shared = {key for key, count in Counter(chain.from_iterable(keys)).items() if key and count > 1}
    return {
        buffer: Job(update, group, parameter)
        for (group, parameter), own in zip(members, keys, strict=True)
        if (buffer := ticker.buffers.find(parameter)) is not None and shared.isdisjoint(own)
    }


def conditions(ticker: Ticker) -> list[Any] | None:
    if _torch.is_transformed() or _torch.is_any_autocast_on():
        return None
    return [*settings.snapshot(), ticker.device.gpu >= 0 and _torch.raw_stream(ticker.device.gpu)]


def describe(value: object, ticker: Ticker) -> object:
    if isinstance(value, Tensor):
        number = _torch.is_plain(value) and numbers.number_of(value, ticker.buffers)
        if not number:
            raise UnknownError
        return number, value.dtype, value.shape, value.stride(), value.storage_offset()
    if isinstance(value, list | tuple):
        return [describe(part, ticker) for part in value]
    if value is not None and not isinstance(value, Number | str):
        raise UnknownError
    return type(value), value


def describe_factor(factor: object, ticker: Ticker) -> object:
    try:
        return describe(factor, ticker)
    except UnknownError:
        return None


def is_one(factor: Any) -> bool:
    """Whether multiplying by it changes nothing. For a GPU's tensor this waits."""
    return bool(factor == 1) and not settings.flushes_denormals()


class Inputs:
    """Describes jobs. It is good for as long as none of the script's code runs."""

    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.conditions = ticker, conditions(ticker)
        self.groups: dict[int, object] = {}

    def of(self, job: Job) -> object:
        """None if the job cannot run early. Another hook may have begun a write to its gradient that is under way."""
        (_, optimizer, _, _), group, parameter = job
        gradient, state = parameter.grad, state_of(optimizer, parameter)
        if self.conditions is None or gradient is None or gradient.requires_grad:
            return None
        try:
            if id(group) not in self.groups:
                self.groups[id(group)] = describe([group.get(key) for key in optimizer.defaults], self.ticker)
            own = describe([parameter, gradient, *state.values()], self.ticker)
        except UnknownError:
            return None
        is_alone = _torch.gradient_hook_count(parameter) <= 1
        held = (value for value in state.values() if isinstance(value, Tensor) or not isinstance(value, Number))
        objects = list(map(id, (optimizer, parameter, *held)))
        return (objects, self.conditions, self.groups[id(group)], list(state), own) if is_alone else None


class Forecast:
    """The updates that the step is likely to bring: those of the optimizers that have stepped before."""

    def __init__(self, ticker: Ticker) -> None:
        self.ticker = ticker
        self.known: weakref.WeakKeyDictionary[Optimizer, Callable[..., Any]] = weakref.WeakKeyDictionary()
        self.jobs: dict[Buffer, Job] | None = None

    def learn(self, update: Update) -> None:
        self.known[update.optimizer] = update.own_step

    def job_for(self, buffer: Buffer | None) -> Job | None:
        if self.jobs is None:
            updates = [Update(own_step, optimizer, (), {}) for optimizer, own_step in self.known.items()]
            self.jobs = {b: job for one in filter(can_slice, updates) for b, job in jobs_of(one, self.ticker).items()}
        return None if buffer is None else self.jobs.get(buffer)

    def forget_jobs(self) -> None:
        self.jobs = None


class Score:
    """Each failure doubles the number of steps for which nothing is tried, and each success lowers it again."""

    def __init__(self) -> None:
        self.due = self.done = 0  # In this step.
        self.rest = self.next_rest = 0

    def has_failed(self, pending: int = 0) -> bool:
        return self.due - self.done - pending > MOST_MISSED * self.due

    def end_step(self, ticker: Ticker) -> None:
        ticker.tally.update(early_updates=self.done, early_updates_missed=self.due - self.done)
        if self.has_failed():
            self.rest, self.next_rest = self.next_rest, min(2 * self.next_rest + 2, LONGEST_REST)
        else:
            self.rest, self.next_rest = max(self.rest - 1, 0), self.next_rest * 3 // 4 if self.due else self.next_rest
        self.due = self.done = 0
