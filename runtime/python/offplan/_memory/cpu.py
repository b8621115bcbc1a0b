"""Training on the CPU: PyTorch's large blocks come from our heap, and the limit is on resident memory."""

from __future__ import annotations

import torch

from offplan import _native
from offplan._memory.devices import Budget, Device, say

MARGIN_BYTES = 16 << 20  # For what the base of a recording gains between two ticks.


class Cpu(Device):
    def __init__(self, budget: Budget | None) -> None:
        super().__init__(torch.device("cpu"), budget)
        self.base = 0
        _native.heap_install()
        _native.heap_set_target(0, 0)
        if budget is not None:
            self.set_budget(budget)
        before = _native.heap_usage()[0]
        block = self.allocate(_native.MIN_BYTES)
        if _native.heap_usage()[0] < before + block.nbytes():
            _native.heap_do_without()
            say("this PyTorch has a CPU allocator of its own, so the limit is kept less exactly and at more cost")

    def set_budget(self, budget: Budget) -> None:
        """Where the limit has room, half the slack goes to the heap's cache, and the prediction still holds."""
        self.budget, self.base = budget, budget.base
        spare = min(budget.limit - budget.peak, budget.slack // 2)
        _native.heap_set_target(budget.peak - budget.slack + spare, budget.base)

    def set_room(self, limit: int) -> None:
        """The base may yet grow by any amount, so it is not given."""
        _native.heap_set_target(max(limit - MARGIN_BYTES, 0), 0)
        if self.budget is not None:
            self.budget, self.base = None, 0
            _native.heap_release()

    def memory(self) -> tuple[int, int]:
        allocated, base, peak = _native.heap_usage()
        return allocated + max(base, self.base), peak

    def sample(self) -> tuple[int, int, int]:
        return _native.heap_sample()

    def release_cache(self) -> None:
        _native.heap_release()

    def close(self) -> None:
        _native.heap_set_target(0, 0)
