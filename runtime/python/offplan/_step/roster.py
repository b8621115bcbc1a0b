"""Which of a plan's models a model of the script is.

A run may call its models in another order than the recording did, leave some out, call a part first, or replace one by
another of the same form, as for each fold of a cross-validation. So a model is known by its class and parameters, by
whether its call trains it, and only among equals by the order. A wrong answer costs time, never a result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from offplan import _native, _torch
from offplan._memory.buffers import GRADIENT, PARAMETER
from offplan._step.features import ENTER, FORWARD
from offplan._step.models import Models, is_trainable, join, lines_by_root, lines_of, number_of, prefix_of


@dataclass
class Role:
    """A root of the plan."""

    prefix: str
    is_described: (
        bool  # A plan for training has lines only for what was trainable, and called before the first backward.
    )
    lines: list[str] | None  # Without those, the first model to play it supplies them.
    weights: set[str]
    called: bool
    called_with_gradients: bool
    trained: bool
    cast_at: int = 0
    is_miscast: bool = False  # Its model does not fit it, or did not yet.

    def suits(self, trains: bool) -> bool:
        return self.called_with_gradients if trains else self.called

    def has_class_of(self, root: nn.Module) -> bool:
        return self.prefix.partition("#")[0] in ("", type(root).__name__)

    def fits(self, root: nn.Module) -> bool:
        if not self.has_class_of(root):
            return False
        if self.lines is None:
            return {name.partition("/")[0] for name in self.weights} <= {
                name for name, _ in _torch.named_weights(root, self.prefix, False)
            }
        return lines_of(root, self.prefix) == self.lines


def has_gradients(root: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in root.parameters())


def ids_within(roots: Iterable[nn.Module]) -> set[int]:
    return {id(part) for root in roots for part in root.modules()}


class Roster:
    """`renamed` hears which roots' names have passed to other modules."""

    def __init__(self, engine: _native.Engine, models: Models, renamed: Callable[[set[str]], None]) -> None:
        self.models, self.renamed = models, renamed
        described, self.weights = lines_by_root(engine.planned_model()), set(engine.planned_names(PARAMETER))
        with_gradients = set(map(prefix_of, engine.planned_labels(FORWARD)))
        called = with_gradients.union(map(prefix_of, engine.planned_labels(ENTER)))
        trained = set(map(prefix_of, engine.planned_names(GRADIENT)))
        self.roles = {
            prefix: Role(
                prefix,
                prefix in described,
                described.get(prefix),
                {name for name in self.weights if prefix_of(name) == prefix},
                prefix in called,
                prefix in with_gradients,
                prefix in trained,
            )
            for prefix in sorted(called.union(described), key=number_of)
        }
        self.trains, self.count = bool(trained), itertools.count(1)
        self.taken: set[str] = set()  # The roles that have been played in this step.

    def after_step(self) -> None:
        self.taken.clear()

    def best_role(self, root: nn.Module, trains: bool, living: dict[str, nn.Module]) -> Role | None:
        """A model that is being trained displaces a living one, which the script may only be keeping or may not have
        collected yet. Any other could be a copy made for one evaluation, and follows only a dead one."""

        def is_open(role: Role) -> bool:
            displaces = trains and role.trained and role.prefix not in self.taken
            return role.prefix not in living or role.is_miscast or displaces

        def rank(role: Role) -> tuple[object, ...]:
            unlike = is_trainable(root) != (role.is_described or role.trained)
            return unlike, not role.suits(trains), role.prefix in living, role.cast_at, -len(role.weights)

        return min((role for role in self.roles.values() if is_open(role) and role.fits(root)), key=rank, default=None)

    def cast(self, role: Role, root: nn.Module, living: dict[str, nn.Module], former: str | None) -> None:
        """The root's former name goes to the model that it displaces, and parts of it that had no role become its."""
        role.cast_at, role.is_miscast = next(self.count), not role.fits(root)
        if role.lines is None and not any(map(nn.parameter.is_lazy, root.parameters())):
            role.lines = lines_of(root, role.prefix)
        own = ids_within([root])
        gone = {prefix for prefix, other in living.items() if id(other) in own and prefix not in self.roles}
        displaced = living.get(role.prefix)
        if displaced is None and former is None and not gone:
            return self.models.add_root(root, role.prefix)
        roots = {prefix: other for prefix, other in living.items() if prefix not in gone and prefix != former}
        if displaced is not None and displaced is not root:
            heir = self.roles.get(former) if former is not None else None
            inherits = heir is not None and heir.fits(displaced)
            roots[former if inherits and former is not None else self.spare_name(displaced)] = displaced
        self.models.name_anew({**roots, role.prefix: root})
        return self.renamed({prefix_of(prefix) for prefix in (*gone, role.prefix, former) if prefix is not None})

    def spare_name(self, root: nn.Module) -> str:
        return self.models.new_name(root, after=max(map(number_of, self.roles), default=0))

    def places_within(self, part: nn.Module, living: dict[str, nn.Module]) -> list[str]:
        """The names that it could have inside a planned root, as when a script first calls only a model's body."""
        own, places = lines_of(part, ""), []
        for lines in [role.lines for role in self.roles.values() if own and role.lines and role.prefix not in living]:
            for start, line in enumerate(lines):
                path = line.removesuffix(f".{own[0]}")
                if path != line and lines[start : start + len(own)] == [join(path, each) for each in own]:
                    places.append(path)
        return places

    def admit_parts(self, root: nn.Module, role: Role | None) -> None:
        """The recording may have seen a part called first, as `generate` does an encoder. That kept its own names."""
        living, limit = self.models.living_roots(), None if role is None else number_of(role.prefix)
        for other in self.roles.values():
            if other.prefix in living or not other.is_described or (limit and number_of(other.prefix) >= limit):
                continue
            parts = [
                part
                for path, part in root.named_modules(prefix=role.prefix if role else "?")
                if part is not root
                and self.models.name_of(part) is None
                and self.weights.isdisjoint(name for name, _ in part.named_parameters(path))
                and other.fits(part)
            ]
            if len(parts) == 1:
                self.cast(other, parts[0], living, None)

    def admit(self, root: nn.Module, trains: bool) -> None:
        """Names a new root. Its first call may yet change it, as it does a lazy module, so one that fits nothing
        holds a described role for the time being."""
        role = self.best_role(root, trains, self.models.living_roots())
        self.admit_parts(root, role)
        living = self.models.living_roots()
        places = [] if role is not None else self.places_within(root, living)
        if role is None and not places and self.trains and is_trainable(root):
            unplayed = (r for r in self.roles.values() if r.is_described and not r.cast_at and r.has_class_of(root))
            role = next(unplayed, None)
        if role is not None:
            self.cast(role, root, living, None)
        else:
            self.models.add_root(root, places[0] if len(places) == 1 else self.spare_name(root))

    def place(self, prefix: str, trains: bool) -> None:
        """A root is about to be called. It keeps its role, unless the plan lacks this call and has a better one."""
        role = self.roles.get(prefix)
        if role is None or role.is_miscast or not role.suits(trains):
            living = self.models.living_roots()
            better = self.best_role(living[prefix], trains, living) if prefix in living else None
            if better is not None and better is role:
                better.is_miscast = False
            elif better is not None and (role is None or role.is_miscast or better.suits(trains)):
                self.cast(role := better, living[prefix], living, prefix)
        if role is not None and (trains or not role.trained):
            self.taken.add(role.prefix)

    def knows_any(self) -> bool:
        """Whether some root is one of the plan's, or a part of one."""
        return any(prefix_of(prefix) in self.roles for prefix in self.models.living_roots())

    def is_complete(self) -> bool:
        """After the first backward pass, which shows what is trained. False if the plan is for something else: a model
        has changed, or a trained one is on one side only."""
        living = self.models.living_roots()
        self.taken = {
            p for p, root in living.items() if has_gradients(root) and p in self.roles and self.roles[p].trained
        }
        for root in living.values():
            prefix = next((p for p, other in self.models.living_roots().items() if other is root), None)
            if prefix is not None:
                self.place(prefix, has_gradients(root))
        living = self.models.living_roots()
        cast = {p: root for p, root in living.items() if p in self.roles and not self.roles[p].is_miscast}
        placed = ids_within(cast.values())
        extra = [root for root in living.values() if id(root) not in placed and is_trainable(root)]
        missing = [role for role in self.roles.values() if role.is_described and role.prefix not in cast]
        described = any(role.is_described and role.fits(root) for role in self.roles.values() for root in cast.values())
        extra_is_idle = any(map(has_gradients, cast.values())) and not any(map(has_gradients, extra))
        lacks_trained = any(role.trained for role in missing)
        return described and not lacks_trained and (not extra or (extra_is_idle and not missing))
