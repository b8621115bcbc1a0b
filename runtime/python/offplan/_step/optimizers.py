"""An optimizer's tensors, and its step on only some of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _torch
from offplan._memory import writes
from offplan._step.features import Member, Update
from offplan._torch import is_dense, parallel

# These treat each parameter on its own, and are called once for each slice of the parameters. Any other class, a
# subclass or a patched one included, may compute a norm over all of them or count its calls, and is called once.
TORCH_NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
INDEPENDENT = {getattr(torch.optim, name, None) for name in TORCH_NAMES.split()}
# These reduce over a parameter's rows, which for a distributed one takes collectives.
REDUCING = {getattr(torch.optim, name, None) for name in ("Adafactor", "Muon")}


def members_of(optimizer: Optimizer) -> list[Member]:
    """The groups are copies, so they keep the settings of this moment."""
    return [(group, parameter) for group in map(dict, optimizer.param_groups) for parameter in group["params"]]


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[Any, Any]:
    state = optimizer.state.get(parameter)
    return state if isinstance(state, dict) else {}


def state_by_path(optimizer: Optimizer, parameter: Tensor) -> list[tuple[Any, Any]]:
    """With the tensors that a subclass wraps in its place, as 8-bit state does its codes."""
    found: list[tuple[Any, Any]] = []
    for key, value in state_of(optimizer, parameter).items():
        inner = _torch.inner_tensors(value) if isinstance(value, Tensor) else {}
        found += [(f"{key}{path}", part) for path, part in inner.items()] or [(key, value)]
    return found


def family_of(optimizer: Optimizer, parameter: Tensor) -> tuple[Any, ...]:
    return parameter, parameter.grad, *_torch.unwrapped(state_of(optimizer, parameter).values())


def tensors_of(optimizer: Optimizer, parameters: list[Tensor]) -> list[Any]:
    return [tensor for parameter in parameters for tensor in family_of(optimizer, parameter)]


def changed_by(optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[Any]:
    """What a step is taken to write, whether or not a mark says so."""
    return [
        tensor
        for p in parameters
        if is_trained(p)
        for tensor in (p, *_torch.unwrapped(state_of(optimizer, p).values()))
    ]


def can_slice(update: Update) -> bool:
    """One irregular tensor on a GPU sends all the others through slower kernels, which round differently."""
    optimizer = update.optimizer
    if type(optimizer) not in INDEPENDENT or optimizer.defaults.get("differentiable"):
        return False
    if not _torch.is_pytorchs_own(update.own_step, optimizer):
        return False
    parameters = parameters_of(optimizer)
    if len(set(map(id, parameters))) < len(parameters):  # Kernels for lists interleave the two updates of such a one.
        return False
    if type(optimizer) in REDUCING and any(map(parallel.is_distributed, parameters)):
        return False
    return all(not p.is_cuda or (p.layout == torch.strided and is_dense(p)) for p in map(_torch.local, parameters))


def step_on(update: Update, members: Iterable[Member], state: dict[Tensor, Any] | None = None) -> None:
    """A double with the same state takes the step, so a signal handler or a thread finds the optimizer as ever.
    With another `state`, the optimizer is left alone."""
    groups: dict[int, dict[str, Any]] = {}
    for group, parameter in members:
        if id(group) not in groups:
            groups[id(group)] = {**group, "params": []}
        groups[id(group)]["params"].append(parameter)
    double, own = object.__new__(type(update.optimizer)), vars(update.optimizer)
    before = {**own, "param_groups": list(groups.values())}
    vars(double).update(before if state is None else {**before, "state": state})
    writes.assume(map(_torch.local, changed_by(double, parameters_of(double))))
    update.own_step(double)
    if state is None:
        own.update({name: value for name, value in vars(double).items() if value is not before.get(name, double)})
