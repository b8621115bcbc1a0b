"""Acts on a module once the script has imported it. Importing it ourselves would cost every other script a second."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class Imports:
    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self.actions = actions
        for name in [name for name in actions if name in sys.modules]:
            self.act(sys.modules[name])
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        self.actions = {}
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def act(self, module: ModuleType) -> None:
        action = self.actions.pop(module.__name__, None)
        if action is not None:
            action()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.actions else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.act(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
