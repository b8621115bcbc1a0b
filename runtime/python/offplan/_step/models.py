"""Names for the script's modules and parameters, the same in every run of it.

A module that is called before any parent of it is a root. The first root is "", and its parts have their usual dotted
paths; later roots are "Class#2" and so on.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from offplan import _torch


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def describe(name: str, parameter: Tensor) -> str:
    return f"{name} {str(parameter.dtype).removeprefix('torch.')}[{','.join(map(str, parameter.shape))}]"


def lines_of(root: nn.Module, prefix: str) -> list[str]:
    """Describes a root as it is before its first call, when a lazy module's parameters have no shape yet."""
    named = list(root.named_parameters(prefix)) or _torch.named_weights(root, prefix)
    return [describe(name, p) for name, p in named if not nn.parameter.is_lazy(p)]


def prefix_of(name: str) -> str:
    """The root's name, from that of a module or parameter."""
    numbered = re.match(r"[^.#]+#\d+(?=\.|$)", name)
    return numbered[0] if numbered else ""


def number_of(prefix: str) -> int:
    return int(prefix_of(prefix).partition("#")[2] or 1)


def lines_by_root(lines: Iterable[str]) -> dict[str, list[str]]:
    roots: dict[str, list[str]] = {}
    for line in lines:
        roots.setdefault(prefix_of(line), []).append(line)
    return roots


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_trained_by_call(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and is_trainable(module)


class Models:
    def __init__(self) -> None:
        self.known: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}  # By id: modules need not be hashable.
        self.roots: list[tuple[str, weakref.ref[nn.Module]]] = []
        self.table: list[tuple[str, str, int]] = []  # Name, class and parent, for the profile.
        self.last_number = 0

    def name_of(self, module: nn.Module) -> str | None:
        entry = self.known.get(id(module))
        return entry[0] if entry is not None and entry[1]() is module else None

    def is_root(self, module: nn.Module) -> bool:
        """Not if it brings no weights of its own, like a loss or a slice of a Sequential. Those are often made anew
        for each call."""
        return any(self.name_of(part) is None and _torch.own_weights(part) for part in module.modules())

    def new_name(self, root: nn.Module, after: int = 0) -> str:
        self.last_number = max(self.last_number, after) + 1
        return f"{type(root).__name__}#{self.last_number}" if self.last_number > 1 else ""

    def living_roots(self) -> dict[str, nn.Module]:
        return {prefix: root for prefix, reference in self.roots if (root := reference()) is not None}

    def name_anew(self, roots: dict[str, nn.Module]) -> None:
        """A part that several share is named after the first."""
        self.known.clear()
        self.roots, self.table = [], []
        for prefix in sorted(roots, key=number_of):
            self.add_root(roots[prefix], prefix)

    def add_root(self, root: nn.Module, prefix: str) -> None:
        self.roots = [*(entry for entry in self.roots if entry[1]() is not None), (prefix, weakref.ref(root))]
        for key in [key for key, entry in self.known.items() if entry[1]() is None]:
            del self.known[key]
        self._add(root, prefix, -1)

    def _add(self, module: nn.Module, name: str, parent: int) -> None:
        if self.name_of(module) is not None:
            return
        self.known[id(module)] = name, weakref.ref(module)
        self.table.append((name, type(module).__name__, parent))
        index = len(self.table) - 1
        for part_name, part in module.named_children():
            self._add(part, join(name, part_name), index)

    def _by_root(self) -> Iterator[list[tuple[str, nn.Parameter]]]:
        for prefix, reference in self.roots:
            root = reference()
            if root is not None:
                yield list(root.named_parameters(prefix))

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for named in self._by_root():
            yield from named

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, root in self.living_roots().items():
            yield from _torch.named_weights(root, prefix)

    def signature(self, trained: Iterable[Tensor]) -> list[str]:
        """A line for each parameter of the roots that `trained` belong to, and for those of `trained` in none."""
        loose = {id(parameter): parameter for parameter in trained}
        lines = []
        for named in self._by_root():
            if [loose.pop(id(parameter)) for _, parameter in named if id(parameter) in loose]:
                lines += [describe(name, parameter) for name, parameter in named]
        return lines + [describe("(outside any module)", parameter) for parameter in loose.values()]
