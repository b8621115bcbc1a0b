"""Who moves tensors for sleep and wake: a runtime of their own where there is no plan, and otherwise the session's.

Never both, since each would clear the marks by which the other sees writes.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.hooks import RemovableHandle

from offplan import _native, _torch
from offplan._memory import exports, opening, writes
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._memory.registry import FOREIGN, Registry

EngineCall = Callable[[_native.Engine, Sequence[Buffer]], int | None]

SMALL = f"smaller than {_native.format_size(exports.LEAST_BYTES)}"
EXPORTED = "exported, captured by a CUDA graph, or more than the host has room for"


class Sleeping(Buffer):
    """A storage that only sleep and wake move. From its adoption on every export of it is seen. Its kind is
    a parameter's, which any kernel may use wherever its home is."""

    def pinned(self, storage: UntypedStorage) -> bool:
        return self.registry.addresses_fixed or exports.is_exported(storage)


class Sleeper(ABC):
    def __init__(self, registry: Registry) -> None:
        self.registry, self.device = registry, registry.device

    @abstractmethod
    def run(self, work: Callable[[], None]) -> None:
        """The way into the engine."""

    @abstractmethod
    def before_sleep(self) -> None: ...

    @abstractmethod
    def waking(self, models: Sequence[nn.Module], for_passes: list[Buffer], wait: bool) -> int:
        """A wake has started. Returns the size of any further copies that this takes."""

    def awake(self) -> None:  # noqa: B027
        """A wake has ended."""

    def call(self, function: EngineCall, buffers: Sequence[Buffer]) -> int:
        results: list[int | None] = []
        self.run(lambda: results.append(function(self.registry.engine, buffers)))
        return sum(filter(None, results))

    def synchronize(self) -> None:
        self.run(lambda: _native.synchronize(self.registry.engine))

    def gather(self, tensors: Iterable[Tensor]) -> tuple[list[Buffer], Counter[str]]:
        """A buffer for each storage on the device, and the bytes of those that cannot have one, by the reason."""
        buffers: list[Buffer] = []
        left: Counter[str] = Counter()

        def work() -> None:
            for key, tensor in {_torch.storage_key(tensor): tensor for tensor in tensors}.items():
                buffer = self.current(key)
                if buffer is None and key and tensor.device == self.device.where:
                    if reason := self.obstacle(tensor):
                        left[reason] += _native.peek(key)[2]
                    else:
                        buffer = self.adopt(tensor.untyped_storage())
                if buffer is not None:
                    buffers.append(buffer)

        writes.watcher.catch_up()
        self.device.watch_libraries()
        with _torch.unseen():
            self.run(work)
        return buffers, +left

    def current(self, key: int) -> Buffer | None:
        """A storage's buffer, unless the script has since resized or shared the storage."""
        buffer = self.registry.find_key(key)
        storage = None if buffer is None else buffer.storage()
        if buffer is None or storage is None or (buffer.note_writes() and not _torch.is_lent(storage)):
            return buffer
        self.registry.remove(buffer)
        return None

    def obstacle(self, tensor: Tensor) -> str | None:
        key = _torch.storage_key(tensor)
        address, context, size = _native.peek(key)
        if size < exports.LEAST_BYTES:
            return SMALL
        reason = self.registry.obstacle(tensor)
        if reason not in (None, FOREIGN):
            return reason
        storage = tensor.untyped_storage()
        if exports.is_exported(storage):
            return EXPORTED
        if reason is None:
            return FOREIGN if _torch.is_lent(storage) else None
        if address == context and _torch.tensor_count(key) == 1:  # NumPy has seen it, and has let go of it.
            return None
        return None if self.registry.absorb(tensor, PARAMETER) else FOREIGN

    def adopt(self, storage: UntypedStorage) -> Buffer:
        buffer = Sleeping(self.registry, PARAMETER, storage)
        self.registry.add(buffer)
        return buffer


class Unplanned(Sleeper):
    """One for each device. It keeps its buffers and their homes from one sleep to the next."""

    by_device: ClassVar[dict[torch.device, Unplanned]] = {}

    def __init__(self, where: torch.device, spill_dir: str | None) -> None:
        opening.prepare()
        device = opening.device_at(where, None)
        # An engine for recording that is never ticked, and that leaves CUPTI alone.
        super().__init__(Registry(device.open_engine(None, spill_dir, False, True), device))
        self.spill_dir = spill_dir
        self.inside = self.arriving = False
        self.hooks: list[RemovableHandle] = []
        self.by_device[where] = self

    def run(self, work: Callable[[], None]) -> None:
        with self.registry.lock:
            if self.inside:
                raise _native.Error("a sleep or a wake cannot start in the middle of another, as from a signal handler")
            try:
                self.inside = True
                self.device.before_tick(self.registry.engine)
                self.registry.bury()
                work()
            finally:
                self.inside = False
                self.registry.visited.clear()

    def before_sleep(self) -> None:
        pass

    def waking(self, models: Sequence[nn.Module], for_passes: list[Buffer], wait: bool) -> int:
        """Without ticks, a script that never waits would go on computing on the homes."""
        if wait:
            return 0
        self.arriving, parts = True, {id(module) for model in models for module in model.modules()}

        def before_call(module: nn.Module, _inputs: object) -> None:
            if not torch.compiler.is_compiling() and id(module) in parts:
                hook.remove()
                self.call(_native.wake_finish, for_passes)
                self.awake()

        if any(buffer.away for buffer in for_passes):
            _torch.never_compile(before_call)
            hook = nn.modules.module.register_module_forward_pre_hook(before_call)
            self.hooks.append(hook)
        return 0

    def before_update(self) -> None:
        if self.arriving:
            self.call(_native.wake_finish, list(self.registry.by_key.values()))
            self.awake()

    def awake(self) -> None:
        buffers = list(self.registry.by_key.values())
        self.arriving = any(buffer.block is not None for buffer in buffers)
        while self.hooks and not self.arriving:
            self.hooks.pop().remove()
        if not any(buffer.away for buffer in buffers):
            self.run(lambda: _native.stop_sweeping(self.registry.engine))

    def close(self) -> None:
        """Brings every tensor back, and frees the homes."""
        self.run(self.registry.bring_back)
        self.awake()
        with self.registry.lock:
            self.registry.close()
        del self.by_device[self.device.where]


def _leave_child_alone() -> None:
    """A forked child has the tensors but none of the engine's threads."""
    for sleeper in Unplanned.by_device.values():
        for hook in sleeper.hooks:
            hook.remove()
    Unplanned.by_device.clear()


os.register_at_fork(after_in_child=_leave_child_alone)
