"""A script's streams, and the blocks that offplan has put under its tensors.

A block belongs to the stream on which it was allocated, and is reused there as soon as it is freed. But the script may
drop a tensor while the stream that first made it, if that was another, still uses it. So at the tensor's death its
block's stream waits for the others. `record_stream` would withhold the block until the GPU got there, and near the
limit the host would have to wait for that.
"""

from __future__ import annotations

import _thread
import os
import weakref
from typing import Any

import torch
from torch import UntypedStorage

from offplan import _torch

# By the storage's key. A block outlives the session that allocated it.
_loans: dict[int, Loan] = {}


class Loan(weakref.ref[UntypedStorage]):
    __slots__ = ("key", "lender", "streams")
    key: int
    lender: torch.cuda.Stream
    streams: Streams


def _repay(loan: Any, loans: dict[int, Loan] = _loans) -> None:
    """Runs before the block is freed. An exception could go nowhere from here, so Ctrl-C is raised again later."""
    try:
        loans.pop(loan.key, None)
        loan.streams.follow_others(loan.lender)
    except KeyboardInterrupt:
        _repay(loan)
        _thread.interrupt_main()
    except Exception:  # The context is lost, which the script's next call reports, or Python is exiting.
        pass


class Streams:
    """Every one that has been current at a tick."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.process = gpu, os.getpid()
        self.by_handle: dict[int, torch.cuda.Stream] = {}

    def note(self, handle: int) -> None:
        """`handle` is the current stream's."""
        if handle not in self.by_handle:
            self.by_handle[handle] = torch.cuda.current_stream(self.gpu)

    def lend(self, storage: UntypedStorage) -> None:
        """The storage is getting a block of the current stream's."""
        if len(self.by_handle) > 1:
            loan = Loan(storage, _repay)
            loan.key, loan.lender, loan.streams = _torch.key_of(storage), torch.cuda.current_stream(self.gpu), self
            _loans[loan.key] = loan

    def follow_others(self, stream: torch.cuda.Stream) -> None:
        """A capture begins with the GPU idle, and must not be tied to other streams."""
        if os.getpid() == self.process and not torch.cuda.is_current_stream_capturing():
            for other in list(self.by_handle.values()):
                if other != stream:
                    stream.wait_stream(other)
