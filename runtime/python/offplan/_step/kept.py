"""Saved activations that the plan never moves. They get no buffers unless the guard comes to need them."""

from __future__ import annotations

import weakref

from offplan._memory.buffers import ACTIVATION, IDLE_TICKS, Registry
from offplan._step.saved import Saved


class Kept:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # By storage, oldest first: the tick of its first save, and whatever has saved it.
        self.by_key: dict[int, tuple[int, list[weakref.ref[Saved]]]] = {}

    def holds(self, key: int) -> bool:
        """A dead storage's key is reused."""
        if key in self.by_key:
            for saver in self.by_key[key][1]:
                if saver() is not None:
                    return True
            del self.by_key[key]
        return False

    def add(self, key: int, saved: Saved) -> None:
        self.by_key.setdefault(key, (self.registry.clock, []))[1].append(weakref.ref(saved))

    def forget_dead(self) -> None:
        for key in list(self.by_key):
            self.holds(key)

    def adopt_all(self) -> None:
        for born, savers in self.by_key.values():
            for saved in filter(None, (saver() for saver in savers)):
                if saved.buffer is None and (buffer := self.registry.adopt(saved.tensor, ACTIVATION)) is not None:
                    buffer.saved_by(saved)
                    saved.buffer = buffer
                    if saved.original is None:  # It was computed, which its detached copy no longer shows.
                        buffer.idle_from = min(buffer.idle_from, born + IDLE_TICKS)
        self.by_key.clear()
