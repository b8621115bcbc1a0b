"""Lets any optimizer run on the host, by pointing its parameters and their gradients at copies there for a while.

They are copies, not the homes, because an optimizer may keep what it is given. The objects stay the same, because it
may know its parameters by identity.
"""

from __future__ import annotations

import torch
from torch import Tensor

from offplan import _torch
from offplan._features.host import memory
from offplan._features.host.memory import Fence
from offplan._features.host.state import Lodging
from offplan._step.ticks import Ticker


def refresh(master: Tensor, weights: Tensor) -> None:
    """As in the kernels: a master that does not round to its weight is stale, and the weight takes its place."""
    torch.where(master.to(weights.dtype) == weights, master, weights, out=master)


class Loan:
    """One parameter. Ctrl-C may strike anywhere, so `end` and `write_back` work from any point, and can be repeated."""

    def __init__(self, ticker: Ticker, parameter: Tensor, lodging: Lodging) -> None:
        self.ticker, self.parameter, self.gradient = ticker, parameter, parameter.grad
        self.own_weights = parameter.data
        self.own_gradients = None if self.gradient is None else self.gradient.data
        self.dtype = lodging.dtype
        self.master = None
        if self.dtype != parameter.dtype:
            if lodging.master is None or lodging.master.shape != parameter.shape:
                lodging.master = memory.zeros(parameter, self.dtype)
            self.master = lodging.master
        self.result: Tensor | None = None

    def copy_of(self, fence: Fence, tensor: Tensor) -> Tensor:
        if not _torch.is_regular(tensor):
            return memory.to_host(tensor, self.dtype)
        copy = memory.zeros(tensor, self.dtype)
        memory.work_on(self.ticker, fence, [tensor], 0, copy.copy_)
        return copy

    def begin(self, fence: Fence) -> None:
        master = self.master
        if master is not None:
            memory.work_on(self.ticker, fence, [self.parameter], 0, lambda weights: refresh(master, weights))
        if self.gradient is not None:
            self.gradient.data = self.copy_of(fence, self.gradient)
        self.parameter.data = self.copy_of(fence, self.parameter) if master is None else master

    def end(self) -> None:
        if _torch.storage_key(self.parameter) != _torch.storage_key(self.own_weights):
            self.result = self.parameter.data  # The optimizer may have replaced the copy.
            self.parameter.data = self.own_weights
        if self.gradient is not None and self.own_gradients is not None:
            self.gradient.data = self.own_gradients
        gradient, parameter = self.parameter.grad, self.parameter
        if gradient is not None and gradient is not self.gradient and memory.is_cpu(gradient):  # The optimizer's own.
            parameter.grad = memory.to_device(gradient.detach(), parameter.device, parameter.dtype)

    def write_back(self, fence: Fence) -> None:
        result = self.result
        if result is not None:
            if self.master is not None and result.data_ptr() != self.master.data_ptr():
                self.master.copy_(result)
            memory.work_on(self.ticker, fence, [self.parameter], 1, lambda weights: weights.copy_(result))
