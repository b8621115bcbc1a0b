"""Finds the buffers that each operation touches, whichever module owns them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from offplan import _native, _torch
from offplan._memory import addresses, reads
from offplan._memory.buffers import Buffer
from offplan._step.ticks import Ticker
from offplan._torch import compiling


class Uses(_torch.Observer):
    def __init__(self, ticker: Ticker, found: Callable[[list[Buffer]], None]) -> None:
        super().__init__()
        self.ticker, self.found = ticker, found

    def __enter__(self) -> Uses:
        _native.hide_observers(1)
        addresses.listeners.append(self.note)
        reads.listeners.append(self.note)
        super().__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        _native.hide_observers(-1)
        addresses.listeners.remove(self.note)
        reads.listeners.remove(self.note)

    @staticmethod
    def is_possible() -> bool:
        return not compiling.is_under_way() and _torch.current_dispatch_mode() is None and _native.hide_observers(0)

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.note(_torch.leaves((args, list(kwargs.values()))))

    def note(self, values: list[Any]) -> None:
        if self.is_wanted and self.ticker.attends():
            with self.ticker.lock:
                self.found(self.ticker.buffers.find_all(_torch.unwrapped(values)))
