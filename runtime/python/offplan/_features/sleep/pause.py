"""Sleep under a plan or a recording. From a sleep until all is awake again, or until training goes on, nothing ticks.

So whatever the script does meanwhile, such as generating a different number of tokens each time, is in no profile, and
the run keeps its place in the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import UntypedStorage, nn
from torch.utils.hooks import RemovableHandle

from offplan import _native
from offplan._features.sleep.selection import tensors_in
from offplan._features.sleep.sleepers import Sleeper
from offplan._memory import exports as _exports
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._step.ticks import Ticker, parameters_at
from offplan._torch import tensors as _private


class Pause(Sleeper):
    def __init__(self, ticker: Ticker) -> None:
        super().__init__(ticker.buffers)
        self.ticker = ticker
        self.borrowed: list[Buffer] = []  # What the session does not manage. It is never there at a tick.
        self.was_watching = False
        self.capture_hook: RemovableHandle | None = None

    def run(self, work: Callable[[], None]) -> None:
        self.ticker.call(work)

    def before_sleep(self) -> None:
        if self.ticker.pause is None:
            self.was_watching = self.ticker.operations.watching
            self.ticker.operations.close()
            self.run(self.begin)

    def begin(self) -> None:
        self.ticker.pause = self
        _native.pause_begin(self.registry.engine)

    def adopt(self, storage: UntypedStorage) -> Buffer:
        self.borrowed.append(super().adopt(storage))
        return self.borrowed[-1]

    def waking(self, models: Sequence[nn.Module], for_passes: list[Buffer], wait: bool) -> int:
        return 0 if self.call(_native.asleep_bytes, list(self.registry.by_key.values())) else self.end()

    def admits(self, module: nn.Module) -> bool:
        """Serves a module's call in place of a tick, unless the call trains."""
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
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

    def after_capture(self) -> None:
        if self.capture_hook is not None:
            self.capture_hook.remove()

    def pin(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if (storage := buffer.storage()) is not None:
                _exports.pin(storage, self.ticker)

    def end(self) -> int:
        """Returns the size of the copies that it starts."""
        if self.ticker.pause is not self:
            return 0
        copied = self.call(self.resume, self.borrowed)
        if self.was_watching:
            self.ticker.operations.open()
        return copied

    def resume(self, engine: _native.Engine, borrowed: Sequence[Buffer]) -> int:
        self.ticker.pause = None
        copied = _native.pause_end(engine, borrowed)
        for buffer in borrowed:
            if buffer.handle and not buffer.away:
                if (storage := buffer.storage()) is not None:
                    _private.unwatch(storage)
                self.registry.remove(buffer)
        return copied
