"""A forked child must see its tensors as they were at the fork, while the parent goes on writing to their homes.

So on the CPU the homes in use are copied first, on the disk, and the child maps the copy. CUDA does not survive a fork.
"""

from __future__ import annotations

import os
import threading
from functools import partial

from offplan import _native, _torch
from offplan._memory import exports
from offplan._memory.buffers import Buffer
from offplan._memory.devices import say
from offplan._memory.registry import Registry


class Copies:
    """A loader forks its workers in a row, and they share one copy."""

    def __init__(self) -> None:
        self.locked: dict[int, list[Registry]] = {}  # By the thread that forks.
        self.engine_calls = -1  # When the copy was made.
        self.notes: list[object] = []

    def is_current(self, away: list[Buffer]) -> bool:
        storages = [storage for buffer in away if (storage := buffer.storage()) is not None]
        unwritten = all(_torch.is_watched(_torch.key_of(s)) and not exports.may_change_unseen(s) for s in storages)
        return unwritten and (self.engine_calls, self.notes) == (_native.engine_calls(), self.notes_on(away))

    def notes_on(self, away: list[Buffer]) -> list[object]:
        """A mark that was renewed after a write has another."""
        return [id(_torch.note_of(storage)) for buffer in away if (storage := buffer.storage()) is not None]

    def make(self, away: list[Buffer], is_alone: bool) -> None:
        """A mark that is set beside another thread's kernel could hide that one's write."""
        self.engine_calls = -1
        _native.forget_copies()
        for buffer in away:
            if (storage := buffer.storage()) is not None and buffer.note_writes():
                if is_alone:
                    _torch.watch(storage)
                _native.copy_for_child(buffer.address, buffer.size)
        if is_alone:
            self.engine_calls, self.notes = _native.engine_calls(), self.notes_on(away)

    def before_fork(self) -> None:
        registries = [registry for registry in Registry.living if registry.device.gpu < 0]
        for registry in registries:
            registry.lock.acquire()
            self.locked.setdefault(threading.get_ident(), []).append(registry)
        buffers = [buffer for registry in registries for buffer in list(registry.by_key.values())]
        away = [buffer for buffer in buffers if buffer.away and buffer.note_writes()]
        try:
            if not self.is_current(away):
                _native.alone(partial(self.make, away), False)
        except _native.Error as error:
            say(
                f"{error}; the forked child will die if it touches a tensor that is offloaded, so free some space there"
            )

    def in_parent(self) -> None:
        for registry in self.locked.pop(threading.get_ident(), ()):
            registry.lock.release()

    def in_child(self) -> None:
        self.in_parent()
        self.engine_calls = -1
        Registry.living.clear()


def watch() -> None:
    copies = Copies()
    os.register_at_fork(before=copies.before_fork, after_in_parent=copies.in_parent, after_in_child=copies.in_child)
