"""Finds a plan's models among the script's when they were first called in another order, or among other models, as
happens once a recording has filled a cache or left a checkpoint."""

from __future__ import annotations

from torch import nn

from offplan import _native
from offplan._memory.buffers import GRADIENT, PARAMETER
from offplan._step.models import lines_by_root, lines_of, outside, prefix_of


def has_gradients(root: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in root.parameters())


def parts_named_otherwise(found: dict[str, nn.Module], weights: set[str]) -> list[nn.Module]:
    """A part that the recording saw called before its model kept the names that its weights got then."""
    parts = (entry for prefix, root in found.items() for entry in root.named_modules(prefix=prefix))
    return [part for path, part in parts if weights.isdisjoint(name for name, _ in part.named_parameters(path))]


def match(roots: dict[str, nn.Module], engine: _native.Engine) -> dict[str, nn.Module]:
    """The script's modules by their names in the plan. Empty if it is a plan for something else: a model
    has changed, or a trained one is on one side only."""
    planned, trained = lines_by_root(engine.planned_model()), set(map(prefix_of, engine.planned_names(GRADIENT)))
    left = {name: root for name, root in roots.items() if any(p.requires_grad for p in root.parameters())}
    found: dict[str, nn.Module] = {}
    for name, root in list(left.items()):
        if lines_of(root, name) == planned.get(name) and has_gradients(root) == (name in trained):
            found[name] = left.pop(name)
    for prefix in sorted(planned.keys() - found.keys(), key=lambda prefix: (prefix not in trained, prefix)):
        fitting = [name for name, root in left.items() if lines_of(root, prefix) == planned[prefix]]
        if fitting:
            found[prefix] = left.pop(max(fitting, key=lambda name: (has_gradients(left[name]), name == prefix)))
    parts = parts_named_otherwise(found, set(engine.planned_names(PARAMETER)))
    for prefix in sorted(planned.keys() - found.keys()):
        alike = [part for part in parts if lines_of(part, prefix) == planned[prefix]]
        if len(alike) == 1 and all(alike[0] is not root for root in found.values()):
            found[prefix] = alike[0]
    missing = planned.keys() - found.keys()
    extra = outside(left.values(), found.values())
    extra_is_idle = any(map(has_gradients, found.values())) and not any(map(has_gradients, extra))
    return {} if missing & trained or (extra and (missing or not extra_is_idle)) else found
