"""Training on a GPU: blocks come from PyTorch's allocator, and the limit is on all of the process's device memory."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offplan import _native
from offplan._features.host.state import is_disguised
from offplan._memory import reads as _reads
from offplan._memory import reserve as _reserve
from offplan._memory import self_test as _self_test
from offplan._memory.buffers import HOST_ONLY, STATE, Buffer, Registry
from offplan._memory.devices import Budget, Device
from offplan._memory.reserve import Reserve
from offplan._memory.streams import Streams
from offplan._torch import allocator as _private_allocator
from offplan._torch import tensors as _private


class Gpu(Device):
    # The context grows as kernels and libraries load, which the first steps see to.
    STEPS_TO_SETTLE = 3
    COLLECTIONS_SPARED = 30

    def __init__(self, where: torch.device, budget: Budget | None) -> None:
        super().__init__(where, budget)
        self.gpu = where.index
        self.context = budget.base if budget else 0
        self.stream = self.steps = self.peak = 0
        self.streams = Streams(self.gpu)
        self.reserve: Reserve | None = None
        self.thresholds = gc.get_threshold()
        self.outside = 0  # The process's memory on the device that is not in the heap.

    def open_engine(self, plan: bytes | None, spill_dir: str | None, strict: bool, profiled: bool) -> _native.Engine:
        engine = super().open_engine(plan, spill_dir, strict, profiled)
        try:
            _native.part_twins_in_order()
            _reads.spare_marks()
            _self_test.run(self.where, engine)
        except BaseException:
            engine.close()
            raise
        return engine

    def keep_reserve(self, make_room: Callable[[int], int]) -> None:
        """An allocator that the script has chosen in place of PyTorch's own keeps its reserve itself."""
        self.peak = self.context + _private_allocator.counts(self.gpu).peak_reserved
        caches = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"  # Otherwise it counts on cudaFree's wait.
        if torch.cuda.get_allocator_backend() == "native" and caches:
            self.reserve = Reserve(
                self.where, self.budget.limit if self.budget else 0, partial(self.find_room, make_room)
            )
            self.memory()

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

    def new_buffer(self, registry: Registry, kind: int, tensor: Tensor) -> Buffer:
        return GpuState(registry, tensor) if kind == STATE else super().new_buffer(registry, kind, tensor)

    def share(self, storage: UntypedStorage) -> None:
        self.streams.lend(storage)

    def release_cache(self) -> None:
        self.memory()
        _private_allocator.empty_cache()
        _native.reserve_trim()

    def memory(self) -> tuple[int, int]:
        """Also gives the heap what the limit leaves. PyTorch has some memory from before the heap, and for graphs."""
        if _reserve.usage(self.gpu).lent:  # Or the cache would hand host memory out again.
            _private_allocator.empty_cache()
        counts, heap = _private_allocator.counts(self.gpu), _reserve.usage(self.gpu)
        outside = self.context + counts.reserved - heap.used - heap.lent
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
        counts = _private_allocator.counts(self.gpu)
        torch.cuda.reset_peak_memory_stats(self.gpu)  # Only a recording samples.
        return counts.requested, counts.peak_requested, self.context

    def before_tick(self, engine: _native.Engine) -> None:
        if not self.context:  # A recording's set-up counts it too.
            self.measure_context(engine)
        stream = _private.raw_stream(self.gpu)
        self.streams.note(stream)
        if stream != self.stream:
            engine.set_stream(stream)
            self.stream = stream

    def after_step(self, engine: _native.Engine) -> None:
        self.steps += 1
        if self.steps <= self.STEPS_TO_SETTLE:
            self.measure_context(engine)
        if self.budget is not None and self.outside + _reserve.usage(self.gpu).held > self.budget.limit:
            self.release_cache()  # What the script took beyond the limit.

    def measure_context(self, engine: _native.Engine) -> None:
        heap = _reserve.usage(self.gpu)
        others = _private_allocator.counts(self.gpu).reserved - heap.used - heap.lent
        self.context = max(engine.process_bytes() - heap.held - others, self.budget.base if self.budget else 1)
        self.memory()

    def stats(self) -> dict[str, int]:
        heap = _reserve.usage(self.gpu)
        return {"cache_releases": heap.flushes, "stitched_blocks": heap.stitches, "host_blocks": heap.loans}

    def close(self) -> None:
        gc.set_threshold(*gc.get_threshold()[:2], self.thresholds[2])
        if self.reserve is not None:
            self.reserve.close()
            self.reserve = None


class GpuState(Buffer):
    """Optimizer state under a GPU. At a home that kernels cannot reach it becomes a CPU tensor, which takes another
    storage, so it moves only while a single tensor has it."""

    def __init__(self, registry: Registry, tensor: Tensor) -> None:
        super().__init__(registry, STATE, tensor.untyped_storage())
        self.tensor = weakref.ref(tensor)
        self.on_host = False

    def pinned(self, storage: UntypedStorage) -> bool:
        tensor = self.tensor()
        if tensor is None or _private.storage_key(tensor) != self.key:
            return True
        return not self.on_host and (_private.tensor_count(self.key) > 1 or super().pinned(storage))

    def move(self, address: int, place: int) -> None:
        tensor, old = self.tensor(), self.storage()
        if tensor is None or old is None:
            super().move(address, place)
        elif place == HOST_ONLY:
            self.become_host_tensor(tensor, old, address)
        elif self.on_host:
            self.become_device_tensor(tensor)
        elif old is not self.block:  # It is, if this call repeats one that was interrupted.
            super().move(address, place)

    def become_host_tensor(self, tensor: Tensor, old: UntypedStorage, address: int) -> None:
        new = UntypedStorage(0, device="cpu")
        _native.repoint(_private.key_of(new), address, self.size)
        self.switch(tensor, new, on_host=True)
        _private.unwatch(old)
        _native.repoint(_private.key_of(old), 0, 0)

    def become_device_tensor(self, tensor: Tensor) -> None:
        assert self.block is not None
        self.registry.device.share(self.block)
        if _private.tensor_count(self.key) > 1:
            # The script has made a view meanwhile, which must come along. It then keeps the state on the GPU, so this
            # search is rare.
            for other in gc.get_objects():
                if type(other) in _private.PLAIN_TYPES and other is not tensor and self.registry.find(other) is self:
                    other.data = _private.view(self.block, like=other)
        self.switch(tensor, self.block, on_host=False)
        _private.watch(self.block)

    def switch(self, tensor: Tensor, storage: UntypedStorage, on_host: bool) -> None:
        tensor.data = _private.view(storage, like=tensor)
        self.switch_to(storage)
        self.on_host = self.away = on_host


def copy_to_host(
    registry: Registry, convert: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`Tensor.cpu` and `Tensor.to`. Asked for on the CPU, state that is there only for now must still give a copy."""
    result = convert(tensor, *args, **kwargs)
    if result is not tensor and _private.storage_key(result) != _private.storage_key(tensor):
        return result
    buffer = registry.find(result)
    if not (buffer.on_host if isinstance(buffer, GpuState) else is_disguised(result)):
        return result
    names_device = any(isinstance(value, str | torch.device | Tensor) for value in (*args, *kwargs.values()))
    return result.clone() if names_device or convert.__name__ == "cpu" else result
