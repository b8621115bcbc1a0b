"""Which of the script's threads ticks. Until one trains, it is whichever came first.

Another thread's calls run as they would without us. Its weights may be away or move between its operations, which
always works.
"""

from __future__ import annotations

import threading

from offplan._memory.registry import Registry

# How long a thread that is about to train waits for another's call, which may in turn be waiting for it.
PATIENCE_S = 10


class Turn:
    """Used under the registry's lock."""

    def __init__(self, stack: list[str], buffers: Registry) -> None:
        self.stack, self.buffers = stack, buffers
        self.call_ended = threading.Condition(buffers.lock)
        self.earned = False  # Its thread trains.
        self.wanted = False  # Another thread is waiting for it.
        self.visitors: list[int] = []  # The thread of each call that is under way without the turn.
        self.patience_s = PATIENCE_S
        self.take()

    def take(self) -> None:
        self.buffers.thread = threading.get_ident()

    def take_if_free(self, earns: bool = False) -> bool:
        """For a script that has not trained yet. Returns whether this thread has the turn."""
        if not (self.stack or self.wanted or self.visitors):
            self.take()
        if self.is_mine():
            self.earned = earns
        return self.is_mine()

    def is_mine(self) -> bool:
        return self.buffers.thread == threading.get_ident() and not self.wanted

    def is_visiting(self) -> bool:
        return threading.get_ident() in self.visitors

    def claim(self, may_wait: bool) -> bool:
        """For a thread that starts to train."""
        if not self.is_mine():
            if may_wait and not (self.earned or self.wanted or self.is_visiting()):
                self.await_end_of_call()
            if not (self.stack or self.wanted or self.is_visiting()):
                self.take()
        self.earned = True
        return self.is_mine()

    def await_end_of_call(self) -> None:
        try:
            self.wanted = True
            if not self.call_ended.wait_for(lambda: not self.stack, self.patience_s):
                self.patience_s = 0
        finally:
            self.wanted = False
