"""Names for the script's modules and parameters, the same in every run of it.

A module that is called before any parent of it is a root. The first root is "", and its parts have their usual dotted
paths; later roots are "Class#2" and so on.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from offplan._torch import tensors as _private

# In evaluation these take a fused path that rounds differently, but not under a function mode.
FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def describe(name: str, parameter: Tensor) -> str:
    return f"{name} {str(parameter.dtype).removeprefix('torch.')}[{','.join(map(str, parameter.shape))}]"


def lines_of(root: nn.Module, prefix: str) -> list[str]:
    """Describes a root as it is before its first call, when a lazy module's parameters have no shape yet."""
    return [describe(name, p) for name, p in root.named_parameters(prefix) if not nn.parameter.is_lazy(p)]


def outside(modules: Iterable[nn.Module], roots: Iterable[nn.Module]) -> list[nn.Module]:
    within = {id(part) for root in roots for part in root.modules()}
    return [module for module in modules if id(module) not in within]


def prefix_of(name: str) -> str:
    """The root's name, from that of a module or parameter."""
    numbered = re.match(r"[^.#]+#\d+(?=\.|$)", name)
    return numbered[0] if numbered else ""


def number_of(prefix: str) -> int:
    return int(prefix.partition("#")[2] or 1)


def lines_by_root(lines: Iterable[str]) -> dict[str, list[str]]:
    roots: dict[str, list[str]] = {}
    for line in lines:
        roots.setdefault(prefix_of(line), []).append(line)
    return roots


class Models:
    def __init__(self) -> None:
        self.known: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}  # By id: modules need not be hashable.
        self.roots: list[tuple[str, weakref.ref[nn.Module]]] = []
        self.table: list[tuple[str, str, int]] = []  # Name, class and parent, for the profile.
        self.root_count = 0
        self.skipped: list[int] = []  # Numbers below that count which no root has had yet.
        self.fast: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def name_of(self, module: nn.Module) -> str | None:
        entry = self.known.get(id(module))
        return entry[0] if entry is not None and entry[1]() is module else None

    def is_root(self, module: nn.Module) -> bool:
        """Not if it brings no parameters of its own, like a loss or a slice of a Sequential. Those are often made anew
        for each call."""
        return any(self.name_of(part) is None and _private.own_parameters(part) for part in module.modules())

    def new_name(self, root: nn.Module) -> str:
        self.root_count += not self.skipped
        number = self.skipped.pop(0) if self.skipped else self.root_count
        return f"{type(root).__name__}#{number}" if number > 1 else ""

    def living_roots(self) -> dict[str, nn.Module]:
        return {prefix: root for prefix, reference in self.roots if (root := reference()) is not None}

    def rename(self, named: dict[str, nn.Module]) -> None:
        """Gives these roots these names. The others get the remaining numbers, in the order in which they came."""
        others = outside(self.living_roots().values(), named.values())
        by_number = {number_of(prefix): prefix for prefix in named}
        self.known, self.roots, self.root_count = {}, [], max(by_number)
        self.skipped = [number for number in range(1, self.root_count) if number not in by_number]
        for number, prefix in sorted(by_number.items()):
            while others and self.skipped and self.skipped[0] < number:
                self.add_root(others.pop(0))
            self._add_root(named[prefix], prefix)
        for root in others:
            self.add_root(root)

    def exchange(self, one: str, other: str) -> None:
        """Two roots, of which one may have died, take each other's names."""
        names = {one: other, other: one}
        roots = {names.get(prefix, prefix): root for prefix, root in self.living_roots().items()}
        self.known, self.roots, self.table = {}, [], []
        for prefix in sorted(roots, key=number_of):  # A part that they share is named after the first.
            self._add_root(roots[prefix], prefix)

    def add_root(self, root: nn.Module) -> str | None:
        """Names a module and its parts, if it is a root."""
        return self._add_root(root, self.new_name(root)) if self.is_root(root) else None

    def _add_root(self, root: nn.Module, prefix: str) -> str:
        self.roots = [*(entry for entry in self.roots if entry[1]() is not None), (prefix, weakref.ref(root))]
        self.known = {key: entry for key, entry in self.known.items() if entry[1]() is not None}
        self._add(root, prefix, -1)
        return prefix

    def _add(self, module: nn.Module, name: str, parent: int) -> None:
        if self.name_of(module) is not None:
            return
        self.known[id(module)] = name, weakref.ref(module)
        if isinstance(module, FAST_PATHS):
            self.fast[id(module)] = module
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

    def signature(self, trained: Iterable[Tensor]) -> list[str]:
        """A line for each parameter of the roots that `trained` belong to, and for those of `trained` in none."""
        loose = {id(parameter): parameter for parameter in trained}
        lines = []
        for named in self._by_root():
            if [loose.pop(id(parameter)) for _, parameter in named if id(parameter) in loose]:
                lines += [describe(name, parameter) for name, parameter in named]
        return lines + [describe("(outside any module)", parameter) for parameter in loose.values()]


class PlannedModels(Models):
    """A pipeline may call its models in another order than when it was recorded, or leave some out. So under a plan for
    inference a root is known by its class and parameters, and only among equals by the order."""

    def __init__(self, lines: Iterable[str]) -> None:
        super().__init__()
        self.planned = lines_by_root(lines)  # Those that were taken longest ago come first.
        self.root_count = max(map(number_of, self.planned), default=1)

    def free_names(self) -> list[str]:
        taken = self.living_roots()
        return [prefix for prefix in self.planned if prefix not in taken]

    def planned_name(self, root: nn.Module, among: list[str]) -> str | None:
        fitting = (prefix for prefix in among if prefix.partition("#")[0] in ("", type(root).__name__))
        return next((prefix for prefix in fitting if lines_of(root, prefix) == self.planned[prefix]), None)

    def places_within(self, part: nn.Module) -> list[str]:
        """The names that it could have inside a planned root, as when a script first calls only a model's body."""
        own, places = lines_of(part, ""), []
        for lines in map(self.planned.__getitem__, self.free_names() if own else ()):
            for start, line in enumerate(lines):
                path = line.removesuffix(f".{own[0]}")
                if path != line and lines[start : start + len(own)] == [join(path, each) for each in own]:
                    places.append(path)
        return places

    def planned_parts(self, root: nn.Module) -> list[nn.Module]:
        """Its parts that the recording saw called on their own before it, as `generate` does an encoder."""
        free = self.free_names()
        name = self.planned_name(root, free)
        earlier = free if name is None else free[: free.index(name)]
        parts = [part for part in root.modules() if earlier and part is not root and self.name_of(part) is None]
        return [part for part in parts if self.planned_name(part, earlier) is not None]

    def knows(self, root: nn.Module) -> bool:
        whole = self.planned_name(root, self.free_names()) is not None
        return whole or bool(self.places_within(root) or self.planned_parts(root))

    def add_root(self, root: nn.Module) -> str | None:
        parts = self.planned_parts(root) if self.is_root(root) else []
        if len(parts) == 1:
            super().add_root(parts[0])
        return super().add_root(root)

    def new_name(self, root: nn.Module) -> str:
        prefix = self.planned_name(root, self.free_names())
        if prefix is None:
            places = self.places_within(root)
            return places[0] if len(places) == 1 else super().new_name(root)
        self.planned[prefix] = self.planned.pop(prefix)
        return prefix
