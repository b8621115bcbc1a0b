"""Sleep under a plan or a recording. From a sleep until all is awake again, or until training goes on, nothing ticks.

So whatever the script does meanwhile, such as generating a different number of tokens each time, is in no profile, and
the run keeps its place in the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import UntypedStorage, nn
from torch.utils.hooks import RemovableHandle

from offplan import _native, _torch
from offplan._features.sleep.selection import tensors_in
from offplan._features.sleep.sleepers import Sleeper
from offplan._memory import exports
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._step.features import Feature
from offplan._step.models import is_trained_by_call
from offplan._step.operations import Operations
from offplan._step.ticks import parameters_at


class Pause(Sleeper, Feature):
    """One of the run's features for as long as it lasts."""

    def __init__(self, operations: Operations) -> None:
        super().__init__(operations.ticker.buffers)
        self.ticker, self.operations = operations.ticker, operations
        self.borrowed: list[Buffer] = []  # What the run does not manage. It is never there at a tick.
        self.was_watching = False
        self.capture_hook: RemovableHandle | None = None

    def run(self, work: Callable[[], None]) -> None:
        self.ticker.call(work)

    def before_sleep(self) -> None:
        if not self.ticker.paused:
            self.was_watching = self.operations.watching
            self.operations.close()
            self.run(self.begin)

    def begin(self) -> None:
        self.ticker.features.add(self)
        self.ticker.pause()
        _native.pause_begin(self.registry.engine)

    def adopt(self, storage: UntypedStorage) -> Buffer:
        self.borrowed.append(super().adopt(storage))
        return self.borrowed[-1]

    def waking(self, models: Sequence[nn.Module], for_passes: list[Buffer], wait: bool) -> int:
        return 0 if self.call(_native.asleep_bytes, list(self.registry.by_key.values())) else self.end()

    def serves(self, module: nn.Module) -> bool:
        if is_trained_by_call(module):
            self.end()
            return False
        uses = self.uses_of(module)
        if any(buffer.away for buffer in uses):
            self.run(partial(self.serve, uses))
        return True

    def uses_of(self, module: nn.Module) -> list[Buffer]:
        return self.registry.find_all(tensors_in(list(parameters_at(module))))

    def serve(self, uses: list[Buffer]) -> None:
        _native.pause_serve(self.registry.engine, uses)

    def on_resume(self) -> None:
        self.end()

    def on_capture(self, begins: bool) -> None:
        if begins:
            self.before_capture()
        elif self.capture_hook is not None:
            self.capture_hook.remove()

    def before_capture(self) -> None:
        """A generation engine captures its graphs in the room that sleep has made, so what sleeps must not come back.
        The weights that are awake stay on the device for good, and sleeping ones that the graph calls, at home."""
        weights = [buffer for buffer in self.registry.by_key.values() if buffer.kind == PARAMETER]
        awake = [buffer for buffer in weights if not self.call(_native.asleep_bytes, [buffer])]
        self.call(_native.pause_serve, awake)
        self.pin(awake)
        self.capture_hook = nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: self.pin(self.uses_of(module))
        )

    def pin(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if (storage := buffer.storage()) is not None:
                exports.pin(storage, self.ticker)

    def end(self) -> int:
        """Returns the size of the copies that it starts."""
        if self not in self.ticker.features.all:
            return 0
        copied = self.call(self.resume, self.borrowed)
        if self.was_watching:
            self.operations.open()
        return copied

    def resume(self, engine: _native.Engine, borrowed: Sequence[Buffer]) -> int:
        self.ticker.resume()
        self.ticker.features.remove(self)
        copied = _native.pause_end(engine, borrowed)
        for buffer in borrowed:
            if buffer.handle and not buffer.away:
                if (storage := buffer.storage()) is not None:
                    _torch.unwatch(storage)
                self.registry.remove(buffer)
        return copied
