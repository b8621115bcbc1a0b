"""To have state to load into, a distributed checkpoint steps the optimizer on zero gradients. That comes before the
model has been seen, and is no step of the training. It keeps the limit without ticks, so no plan knows it."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from offplan import _native, _torch
from offplan._memory.buffers import GRADIENT, STATE
from offplan._step.features import Update
from offplan._step.optimizers import can_slice, members_of, state_of, step_on, tensors_of
from offplan._step.run import Run
from offplan._step.ticks import Ticker
from offplan._torch.patches import Function


class ZeroGradients(_torch.FunctionMode):
    """Takes in the gradients that are made for a step that only creates state, one by one."""

    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.watching = ticker, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.zeros_like and self.watching:
            self.ticker.take_in([result], GRADIENT)
        return result

    def step(self, update: Update) -> Any:
        self.watching, ticker, optimizer = False, self.ticker, update.optimizer
        if any((*update.args, *update.kwargs.values())) or not can_slice(update):
            return update.run()
        members = members_of(optimizer)
        for part in ticker.slices([parameter for _, parameter in members]):
            parameters = [parameter for _, parameter in members[part]]
            buffers = ticker.buffers.find_all(tensors_of(optimizer, parameters))
            ticker.call(_native.bring_in, ticker.engine, buffers, 2 * sum(buffer.size for buffer in buffers))
            step_on(update, members[part])
            ticker.take_in([value for p in parameters for value in state_of(optimizer, p).values()], STATE)
        return None


def create_state(run: Run, original: Function, optimizer: Optimizer) -> Any:
    if run.ticker is None or not run.ticker.attends():
        with run.diverting_updates(Update.run):
            return original(optimizer)
    with ZeroGradients(run.ticker) as zeros, run.diverting_updates(zeros.step):
        return original(optimizer)
