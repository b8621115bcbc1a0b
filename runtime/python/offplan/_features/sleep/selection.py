"""The tensors that a model and an optimizer hold, for sleep and wake."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offplan import _torch
from offplan._torch import fsdp

# Where Accelerate's wrapper and ZeroRedundancyOptimizer keep the optimizer that has the state.
WRAPPED_OPTIMIZERS = ("optimizer", "optim")

Parts = tuple[bool, bool, bool]  # Whether weights, gradients and state are selected.


class Selection(NamedTuple):
    """Tensors with storages of their own, which may repeat."""

    for_passes: list[Tensor]  # Weights, then gradients.
    for_updates: list[Tensor]
    places: set[torch.device]  # Of the model and its state, selected or not.


def tensors_in(value: object) -> Iterator[Tensor]:
    """Looks into containers, and into tensors that wrap others, as distributed and quantised ones do."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return
    elif hasattr(value, "__tensor_flatten__"):
        yield from tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif value.layout in _torch.SPARSE_PARTS:
        yield from (getattr(value.detach(), name)() for name in _torch.SPARSE_PARTS[value.layout])
    else:
        yield value


def states_of(optimizer: Optimizer) -> Iterator[object]:
    yield optimizer.state
    for name in WRAPPED_OPTIMIZERS:
        if isinstance(inner := vars(optimizer).get(name), Optimizer):
            yield from states_of(inner)


def select(models: Iterable[nn.Module], optimizer: Optimizer | None, parts: Parts) -> Selection:
    weights: list[Tensor] = []
    gradients: list[Tensor | None] = []
    with _torch.unseen():
        for model in models:
            weights += (*model.parameters(), *model.buffers())
            weights += fsdp.fsdp_tensors(model, fsdp.WEIGHTS)
            gradients += fsdp.fsdp_tensors(model, fsdp.GRADIENTS)
        gradients += (weight.grad for weight in weights if weight.is_leaf)
        states = [] if optimizer is None else list(states_of(optimizer))
        found = [list(tensors_in(group)) for group in (weights, gradients, states)]
        trained = tensors_in([] if optimizer is None else [group["params"] for group in optimizer.param_groups])
        places = {tensor.device for group in (*found, trained) for tensor in group}
    chosen = [group if wanted else [] for group, wanted in zip(found, parts, strict=True)]
    return Selection(chosen[0] + chosen[1], chosen[2], places)
