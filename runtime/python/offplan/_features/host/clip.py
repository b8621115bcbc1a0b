"""Clipping ends by multiplying every gradient by one number. For the host's gradients the host does that, on their
homes, which saves them a trip to the device and back. It does so at once, since the script may look at them next.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from offplan import _native
from offplan._features.host import memory
from offplan._features.host.early import EarlyKernels
from offplan._memory.buffers import GRADIENT
from offplan._step.features import Result
from offplan._step.operations import Operations, is_scaling
from offplan._torch import leaves


class Clipper:
    def __init__(self, operations: Operations, names: Collection[str], early: EarlyKernels) -> None:
        self.ticker, self.operations, self.names, self.early = operations.ticker, operations, names, early
        self.fence, self.call = memory.Fence(), -1  # The parts of one `foreach` call share a fence.

    def performs(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
        if not is_scaling(func, args, kwargs) or self.ticker.buffers.addresses_fixed:
            return None
        return Result(self.multiply(func, args))

    def multiply(self, func: Callable[..., Any], args: Sequence[Any]) -> Any:
        ticker = self.ticker
        tensors = list(leaves(args[0]))
        gradients = [b for b in ticker.buffers.find_all(tensors) if b.kind == GRADIENT and b.name in self.names]
        self.operations.announce(args, unneeded=gradients)
        with ticker.lock:  # The plan may have brought one in for this operation, because another follows.
            idle = [b for b in gradients if ticker.attached and _native.is_idle(ticker.engine, b.handle)]
        on_host: list[object] = []
        on_device: list[object] = []
        for tensor in tensors:
            (on_host if ticker.buffers.find(tensor) in idle else on_device).append(tensor)
        if not on_host:
            return func(*args)
        if self.call != self.operations.calls:
            self.fence, self.call = memory.Fence(), self.operations.calls
        self.early.start()
        self.scale(on_host, self.fence.number(args[1]))
        if on_device:
            func(on_device, args[1])
        return args[0]

    def scale(self, gradients: Sequence[Any], factor: float) -> None:
        for gradient in gradients:
            if factor != 1:  # As it is whenever the norm is within its bound.
                self.early.discard()
                memory.work_on(self.ticker, self.fence, [gradient], 1, lambda values: values.mul_(factor))
            torch.autograd.graph.increment_version(gradient)
