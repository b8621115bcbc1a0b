"""Finds the buffers that each operation touches, whichever module owns them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from offplan import _native, _torch
from offplan._memory.buffers import Buffer
from offplan._step.ticks import Ticker


class Uses(_torch.Observer):
    def __init__(self, ticker: Ticker, found: Callable[[list[Buffer]], None]) -> None:
        super().__init__()
        self.ticker, self.found, self.watching = ticker, found, True
        _native.hide_observers(1)

    @staticmethod
    def is_possible() -> bool:
        """One call under a dispatch mode would leave a compiled function eager for good."""
        return not _torch.has_compiled() and _torch.current_dispatch_mode() is None and _native.hide_observers(0)

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self.watching and self.ticker.attends():
            with self.ticker.lock:
                self.found(self.ticker.buffers.find_all(_torch.leaves((args, list(kwargs.values())))))

    def leave(self) -> None:
        self.watching = False
        if _torch.current_dispatch_mode() is self:
            _native.hide_observers(-1)
        super().leave()
