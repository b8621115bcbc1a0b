"""Keeps a run on its plan when the script replaces a model by another of the same form, as it does for each fold of a
cross-validation, or when it copies a target network anew. The newcomer takes over the name that the plan knows."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from offplan import _native
from offplan._memory.buffers import GRADIENT
from offplan._step.models import Models, join, lines_of, number_of, prefix_of
from offplan._step.ticks import ENTER, FORWARD
from offplan._step.turn import is_trained_by_call


def form_of(root: nn.Module) -> tuple[str, ...]:
    return type(root).__name__, *lines_of(root, "")


class Successors:
    def __init__(self, engine: _native.Engine, models: Models, renamed: Callable[[set[str]], None]) -> None:
        self.models, self.renamed = models, renamed
        self.with_gradients_on = set(map(prefix_of, engine.planned_labels(FORWARD)))
        self.called = self.with_gradients_on.union(map(prefix_of, engine.planned_labels(ENTER)))
        self.trained = self.called.intersection(map(prefix_of, engine.planned_names(GRADIENT)))
        self.forms = {prefix: form_of(root) for prefix, root in models.living_roots().items() if prefix in self.called}
        self.taken: set[str] = set()  # The names that have played their part in this step.

    def after_step(self) -> None:
        self.taken.clear()

    def place(self, module: nn.Module, name: str) -> str:
        """The name of a module whose outermost call begins."""
        former, trains = prefix_of(name), is_trained_by_call(module)
        prefix = self.settle(former, trains)
        if trains or prefix not in self.trained:
            self.taken.add(prefix)
        return name if prefix == former else join(prefix, name.removeprefix(former).removeprefix("."))

    def settle(self, prefix: str, trains: bool) -> str:
        """The name that the root has from now on: its own, unless the plan lacks this call and has a vacancy."""
        fits = prefix in (self.with_gradients_on if trains else self.called)
        if fits and prefix in self.forms:
            return prefix
        living = self.models.living_roots()
        if prefix not in living:
            return prefix
        if fits:
            self.forms[prefix] = form_of(living[prefix])
            return prefix
        vacancy = self.vacancy_for(living[prefix], trains, set(living))
        if vacancy is None:
            return prefix
        self.models.exchange(prefix, vacancy)
        self.renamed({prefix, vacancy})
        return vacancy

    def vacancy_for(self, root: nn.Module, trains: bool, living: set[str]) -> str | None:
        """A model that is being trained displaces a living one, which the script may only be keeping or may not have
        collected yet. Any other could be a copy made for one evaluation, and follows only a dead one."""
        names = self.trained - (self.taken & living) if trains else self.called - self.trained - living
        form = form_of(root) if names else None
        alike = (name for name in names if self.forms.get(name) == form)
        return min(alike, key=lambda name: (name in living, name in self.taken, number_of(name)), default=None)
