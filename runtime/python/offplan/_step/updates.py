"""Runs the script's own optimizer so that only a few parameters' state need be on the device at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _torch
from offplan._memory.buffers import GRADIENT, STATE, Buffer
from offplan._step.features import UPDATE, Call, Feature, Member, Update
from offplan._step.operations import Operations
from offplan._step.optimizers import (
    INDEPENDENT,
    can_slice,
    changed_by,
    members_of,
    parameters_of,
    state_by_path,
    step_on,
    tensors_of,
)
from offplan._step.ticks import owner
from offplan._torch import parallel

# Slices share a call where the plan has room. Each tick names the buffers of all that wait, so they are few.
MOST_JOINED = 16


class Slice(NamedTuple):
    members: list[Member]
    tensors: list[Any]
    buffers: list[Buffer]


class Updater:
    def __init__(self, operations: Operations, check: Callable[[Optimizer], None]) -> None:
        """`check` runs between any closure and the update."""
        self.ticker, self.operations, self.check = operations.ticker, operations, check

    def step(self, update: Update) -> Any:
        self.operations.close()
        args, kwargs = update.args, update.kwargs
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"closure"} or not can_slice(update):
            return self.step_whole(update)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.prepare(update.optimizer)
        self.step_in_slices(update)
        return loss

    def slices(self, optimizer: Optimizer) -> Iterator[tuple[str, list[Member]]]:
        """Each one's label, and its members that have gradients."""
        members = members_of(optimizer)
        for part in self.ticker.slices([parameter for _, parameter in members], all_count=True):
            label = self.label([parameter for _, parameter in members[part]])
            used = [member for member in members[part] if member[1].grad is not None]
            self.ticker.features.tell(Feature.on_slice, optimizer, label, used, True)
            yield label, used

    def step_in_slices(self, update: Update) -> None:
        run: list[Slice] = []
        done = self.ticker.features.tell(Feature.has_updated, update) or ()
        for label, members in self.slices(update.optimizer):
            used = [member for member in members if id(member[1]) not in done]
            if run and (len(run) == MOST_JOINED or not self.ticker.engine.may_overlap(UPDATE, label, len(run))):
                self.step_run(update, run)
                run = []
            tensors = tensors_of(update.optimizer, [parameter for _, parameter in used])
            run.append(Slice(used, tensors, self.ticker.buffers.find_all(tensors)))
            self.ticker.tick(UPDATE, label, [buffer for joined in run for buffer in joined.buffers])
        if run:
            self.step_run(update, run)

    def step_run(self, update: Update, run: list[Slice]) -> None:
        members = [member for joined in run for member in joined.members]
        parameters = [parameter for _, parameter in members]
        step_on(update, members)
        before = [id(tensor) for joined in run for tensor in joined.tensors]
        if before != list(map(id, tensors_of(update.optimizer, parameters))):
            self.adopt_state(update.optimizer, parameters)

    def step_whole(self, update: Update) -> Any:
        """Each operation of the optimizer ticks. Where that cannot be had, all its tensors are brought in."""
        optimizer, args, kwargs = update.optimizer, update.args, update.kwargs
        begin = partial(self.begin_whole, optimizer)
        try:
            if args and callable(args[0]):
                args = (partial(begin, args[0]), *args[1:])
            elif callable(kwargs.get("closure")):
                kwargs = {**kwargs, "closure": partial(begin, kwargs["closure"])}
            else:
                begin(lambda: None)
            result = update.own_step(optimizer, *args, **kwargs)
            self.end_whole(optimizer)
        finally:
            self.operations.end_update()
        return result

    def begin_whole(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self.prepare(optimizer)
        label = self.label(parameters_of(optimizer))
        self.ticker.features.tell(Feature.on_slice, optimizer, label, members_of(optimizer), False)
        self.tick_whole(optimizer, label)
        return loss

    def tick_whole(self, optimizer: Optimizer, label: str) -> None:
        parameters = parameters_of(optimizer)
        by_name = {self.name(parameter): parameter for parameter in parameters}

        def adopt_state(operands: list[Buffer]) -> None:
            self.adopt_state(optimizer, [by_name[name] for name in map(owner, operands) if name in by_name])

        self.ticker.tick(UPDATE, label, [] if self.operations.possible() else self.buffers(optimizer, parameters))
        self.operations.begin_update(self.ticker.buffers.find_all(changed_by(optimizer, parameters)), adopt_state)

    def end_whole(self, optimizer: Optimizer) -> None:
        self.operations.close()
        self.adopt_state(optimizer, parameters_of(optimizer))

    def name(self, parameter: Tensor) -> str | None:
        buffer = self.ticker.buffers.find(parameter)
        return None if buffer is None else buffer.name

    def label(self, parameters: list[Tensor]) -> str:
        return next(filter(None, map(self.name, parameters)), "")

    def buffers(self, optimizer: Optimizer, parameters: list[Tensor]) -> list[Buffer]:
        return self.ticker.buffers.find_all(tensors_of(optimizer, parameters))

    def prepare(self, optimizer: Optimizer) -> None:
        ticker, parameters = self.ticker, parameters_of(optimizer)
        self.operations.close()
        self.check(optimizer)
        ticker.adopt_parameters(parameters)
        parameters = [parameter for parameter in parameters if ticker.buffers.find(parameter) is not None]
        loose_names = ticker.buffers.free_loose_names()
        for parameter in parameters:
            if self.name(parameter) is None:
                ticker.adopt_parameter(parameter, next(loose_names))
            gradient = ticker.buffers.find(parameter.grad)
            if gradient is None or gradient.name is None or ticker.buffers.deaths:
                ticker.adopt(parameter.grad, GRADIENT, self.name(parameter))
        self.adopt_state(optimizer, parameters)

    def adopt_state(self, optimizer: Optimizer, parameters: list[Tensor], steps: bool = True) -> None:
        for parameter in parameters:
            name = self.name(parameter)
            for key, value in state_by_path(optimizer, parameter) if name is not None else ():
                buffer = self.ticker.buffers.find(value)
                if buffer is None and (not isinstance(value, Tensor) or _torch.is_small(value)):
                    continue
                if buffer is None or buffer.name is None or self.ticker.buffers.deaths:
                    buffer = self.ticker.adopt(value, STATE, f"{name}:{key}")
                # An unknown optimizer may hand it to a kernel of its own, and a DTensor cannot hold a CPU tensor.
                if buffer is not None:
                    buffer.exposed = type(optimizer) not in INDEPENDENT or parallel.is_distributed(value)
                    buffer.exposed |= not steps or (isinstance(key, str) and "/" in key)
                    self.operations.keepsakes.name([buffer], at_once=True)


class HiddenUpdates(Feature):
    """Finds the state of optimizers whose `step` is never called, because hooks update each parameter in backward. The
    recording then sees where it is used."""

    def __init__(self, updater: Updater, optimizers: Iterable[Optimizer]) -> None:
        self.updater, self.optimizers = updater, optimizers
        self.latest: list[Tensor] = []

    def after_accumulation(self, parameter: Tensor) -> None:
        """The script's hook for this one may be still to come."""
        hooked = [parameter] if _torch.gradient_hook_count(parameter) > 1 else []
        self.adopt([*self.latest, *hooked])
        self.latest = hooked

    def before_call(self, call: Call) -> None:
        self.adopt(self.latest)
        self.latest = []

    def adopt(self, parameters: list[Tensor]) -> None:
        for optimizer in self.optimizers if parameters else ():
            self.updater.adopt_state(optimizer, parameters, steps=False)
