"""Training on a GPU: blocks come from PyTorch's allocator, and the limit is on all of the process's device memory."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import UntypedStorage

from offplan import _native, _torch
from offplan._memory import lender, reads, reserve, self_test
from offplan._memory.devices import Budget, Device
from offplan._memory.reserve import Reserve
from offplan._memory.streams import Streams
from offplan._torch import allocator, patches
from offplan._torch.patches import Patches


class Gpu(Device):
    # The context grows as kernels and libraries load, which the first steps see to.
    STEPS_TO_SETTLE = 3
    COLLECTIONS_SPARED = 30
    CONTEXT_GROWTH = 128 << 20  # What a recording leaves free for kernels that are yet to be loaded.

    def __init__(self, where: torch.device, budget: Budget | None) -> None:
        super().__init__(where, budget)
        self.gpu = where.index
        self.context = budget.base if budget else 0
        self.stream = self.steps = self.peak = 0
        self.streams = Streams(self.gpu)
        self.reserve: Reserve | None = None
        self.peaks = allocator.Peaks(self.gpu)
        self.thresholds = gc.get_threshold()
        self.outside = 0  # The process's memory on the device that is not in the heap.

    def open_engine(self, plan: bytes | None, spill_dir: str | None, strict: bool, profiled: bool) -> _native.Engine:
        lender.prepare()
        engine = super().open_engine(plan, spill_dir, strict, profiled)
        try:
            _native.part_twins_in_order()
            reads.spare_marks()
            self_test.run(self.where, engine)
        except BaseException:
            engine.close()
            raise
        return engine

    def attach(self, own: Patches, make_room: Callable[[int], int]) -> None:
        """An allocator that the script has chosen in place of PyTorch's own keeps its reserve itself."""
        self.collect_less()
        own.apply(
            {
                patches.MEMORY_STATS: own.instead(self.peaks.report),
                patches.RESET_PEAKS: own.around(None, self.peaks.forget),
            }
        )
        self.peak = self.context + allocator.counts(self.gpu).peak_reserved
        caches = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"  # Otherwise it counts on cudaFree's wait.
        if torch.cuda.get_allocator_backend() != "native" or not caches:
            return
        self.reserve = Reserve(self.where, self.budget.limit if self.budget else 0, partial(self.find_room, make_room))
        own.apply(
            {
                patches.SET_ALLOCATOR: own.instead(self.reserve.set_settings),
                patches.SHARE_WITH_PROCESS: own.instead(self.reserve.share_with_process),
                patches.ALLOCATE_RAW: own.instead(reserve.allocate_raw),
                patches.EMPTY_CACHE: own.around(None, self.release_cache),
            }
        )
        self.memory()

    def set_budget(self, budget: Budget) -> None:
        super().set_budget(budget)
        self.outside = 0
        self.memory()

    def set_room(self, limit: int) -> None:
        self.set_budget(Budget(max(limit - self.CONTEXT_GROWTH, 1), limit, 0, 0))

    def find_room(self, make_room: Callable[[int], int], lack: int) -> int:
        """Memory from before the heap may have gone since its budget was set."""
        outside = self.outside
        self.memory()
        return make_room(lack - outside + self.outside)

    def collect_less(self) -> None:
        """What we keep about a step lives long enough to count as old, and would bring on a full collection, which
        stops the host for as long as a step, every dozen steps. A plain run hardly has any."""
        young, middle, old = self.thresholds = gc.get_threshold()
        gc.set_threshold(young, middle, min(old * self.COLLECTIONS_SPARED, 1 << 30))

    def share(self, storage: UntypedStorage) -> None:
        self.streams.lend(storage)

    def release_cache(self) -> None:
        self.memory()
        allocator.empty_cache()
        _native.reserve_trim()

    def measure(self) -> tuple[allocator.Counts, reserve.Usage, int]:
        """Besides the heap, PyTorch has some memory from before it, and for graphs. That is the third figure."""
        if reserve.usage(self.gpu).lent:  # Or the cache would hand host memory out again.
            allocator.empty_cache()
        counts, heap = allocator.counts(self.gpu), reserve.usage(self.gpu)
        return counts, heap, counts.reserved - heap.used - heap.lent

    def memory(self) -> tuple[int, int]:
        """Also gives the heap what the limit leaves."""
        counts, heap, others = self.measure()
        outside = self.context + others
        self.peak = max(self.peak, outside + heap.held)
        if self.reserve is None:
            self.peak = max(self.peak, self.context + counts.peak_reserved)
        elif self.budget is not None and outside != self.outside:
            _native.reserve_set_budget(self.budget.limit - outside)
            if outside + heap.held > self.budget.limit:
                _native.reserve_trim()
        self.outside = outside
        return self.context + counts.requested, self.peak

    def sample(self) -> tuple[int, int, int]:
        counts = self.peaks.restart()
        return counts.requested, counts.peak_requested, self.context

    def before_tick(self, engine: _native.Engine) -> None:
        if not self.context:  # A recording's set-up counts it too.
            self.measure_context(engine)
        stream = _torch.raw_stream(self.gpu)
        self.streams.note(stream)
        if stream != self.stream:
            engine.set_stream(stream)
            self.stream = stream

    def after_step(self, engine: _native.Engine) -> None:
        self.steps += 1
        if self.steps == 1:
            _native.watch_uploads(False)
        if self.steps <= self.STEPS_TO_SETTLE:
            self.measure_context(engine)
        if self.budget is not None and self.outside + reserve.usage(self.gpu).held > self.budget.limit:
            self.release_cache()  # What the script took beyond the limit.

    def measure_context(self, engine: _native.Engine) -> None:
        _, heap, others = self.measure()
        self.context = max(engine.process_bytes() - heap.held - others, self.budget.base if self.budget else 0, 1)
        self.memory()

    def stats(self) -> dict[str, int]:
        heap = reserve.usage(self.gpu)
        ours = {"cache_releases": heap.flushes, "stitched_blocks": heap.stitches, "host_blocks": heap.loans}
        return {**ours, "lent_bytes": lender.lender.lent_bytes}

    def close(self) -> None:
        gc.set_threshold(*gc.get_threshold()[:2], self.thresholds[2])
        if self.reserve is not None:
            self.reserve.close()
            self.reserve = None
