"""Which of the script's threads ticks. Until one trains, it is whichever came first."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from offplan._memory.buffers import PARAMETER, Registry

# How long a thread that is about to train waits for another's call, which may in turn be waiting for it.
PATIENCE_S = 10


def is_trained_by_call(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


class Turn:
    """Used under the ticker's lock."""

    def __init__(self, lock: threading.RLock, stack: list[str], buffers: Registry) -> None:
        self.stack, self.buffers = stack, buffers
        self.call_ended = threading.Condition(lock)
        self.earned = False  # Its thread trains.
        self.wanted = False  # Another thread is waiting for it.
        self.patience_s = PATIENCE_S
        self.take()

    def take(self) -> None:
        self.thread, self.ident = threading.current_thread(), threading.get_ident()

    def is_mine(self) -> bool:
        return self.ident == threading.get_ident() and not self.wanted

    def is_free(self) -> bool:
        return not (self.stack or self.wanted or self.buffers.visits)

    def is_visiting(self) -> bool:
        return any(ident == threading.get_ident() for ident, _ in list(self.buffers.visits))

    def claim(self, parameters: Iterable[Tensor], may_wait: bool) -> bool:
        """For a thread that starts to train these. What another thread may be at work on moves only while that is
        idle: everything if it trains too or is the main thread, and otherwise the weights that are not trained."""
        if self.is_mine():
            self.earned = True
            return True
        shared = self.earned or self.wanted or self.is_visiting()
        if may_wait and not shared:
            self.await_end_of_call()
        self.earned = True
        if shared or self.stack or self.thread is threading.main_thread():
            self.buffers.contended |= self.thread.is_alive()
        else:
            for buffer in set(self.buffers.by_key.values()).difference(self.buffers.find_all(parameters)):
                buffer.other_user = self.thread if buffer.kind == PARAMETER else None
        if self.stack or self.wanted or self.is_visiting():
            return False
        self.take()
        return True

    def await_end_of_call(self) -> None:
        try:
            self.wanted = True
            if not self.call_ended.wait_for(lambda: not self.stack, self.patience_s):
                self.patience_s = 0
        finally:
            self.wanted = False

    def visit(self, parameters: Iterable[Tensor]) -> Callable[[], None]:
        """Another thread's call does not tick. Its weights stay where they are until it ends, which always works."""
        weights = self.buffers.find_all(parameters)
        key = threading.get_ident(), id(weights)
        self.buffers.visits[key] = weights
        return lambda: self.buffers.visits.__delitem__(key)
