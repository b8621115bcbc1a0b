"""PyTorch's Adam, AdamW and SGD, through the kernels of runtime/host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from offplan import _native, _torch
from offplan._features.host import memory
from offplan._features.host.memory import Fence
from offplan._features.host.state import Lodging
from offplan._step.ticks import Ticker

# off_method and off_dtype.
ADAM, MOMENTUM = range(2)
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

METHODS: dict[type, int] = {Adam: ADAM, AdamW: ADAM, SGD: MOMENTUM}
MOMENTS = {ADAM: ("exp_avg", "exp_avg_sq"), MOMENTUM: ("momentum_buffer",)}


def same_layout(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def has_kernel(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> bool:
    """For a regular parameter and gradient. State that is out of order is left for PyTorch to complain about."""
    method, gradient = METHODS.get(type(optimizer)), parameter.grad
    if method is None or group.get("amsgrad") or gradient is None or not same_layout(parameter, gradient):
        return False
    state = optimizer.state.get(parameter) or {}
    moments = [state.get(key) for key in MOMENTS[method]]
    complete = all(isinstance(moment, Tensor) and moment.shape == parameter.shape for moment in moments)
    usable = complete and isinstance(state.get("step"), Tensor) if method == ADAM else complete or moments[0] is None
    return parameter.dtype in DTYPES and gradient.dtype in DTYPES and (usable or not state)


def addresses_of(*arrays: Tensor | None) -> tuple[int, ...]:
    """Of weights, gradients, masters and any moments."""
    return tuple(0 if array is None else memory.address_of(array) for array in (*arrays, None, None)[:5])


def form_of(weights: Tensor, gradients: Tensor) -> tuple[int, int, int]:
    return weights.numel(), DTYPES[weights.dtype], DTYPES[gradients.dtype]


def run(
    method: int, weights: Tensor, gradients: Tensor, master: Tensor | None, moments: Sequence[Tensor], **rule: Any
) -> None:
    """On CPU tensors that are laid out alike."""
    for moment in moments:
        _torch.unwatch(moment.untyped_storage())
    addresses = addresses_of(weights, gradients, master, *moments)
    _native.host_update(method, form_of(weights, gradients), addresses, torch.get_num_threads(), **rule)


def is_fit(array: object, parameter: Tensor) -> bool:
    """Whether the kernel can take it as a moment or a master."""
    if not isinstance(array, Tensor) or not array.is_cpu:
        return False
    return array.dtype == torch.float32 and _torch.is_regular(array) and same_layout(array, parameter)


def _fitted(array: Tensor | None, parameter: Tensor) -> Tensor:
    """What the kernel can take, with the values of `array` if there is one."""
    if array is None:
        return memory.zeros(parameter, torch.float32)
    return array if is_fit(array, parameter) else memory.empty(parameter, torch.float32).copy_(array)


def _adam_rule(fence: Fence, group: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    return {
        "step": int(state["step"]) + 1 if state else 1,
        "betas": tuple(map(fence.number, group["betas"])),
        "eps": float(group["eps"]),
        "decoupled_weight_decay": group["decoupled_weight_decay"],
    }


def _sgd_rule(group: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    return {
        "step": 1 if state.get("momentum_buffer") is None else 2,
        "momentum": float(group["momentum"]),
        "dampening": float(group["dampening"]),
        "nesterov": group["nesterov"],
    }


def rule_for(fence: Fence, method: int, group: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    rule = _adam_rule(fence, group, state) if method == ADAM else _sgd_rule(group, state)
    lr, weight_decay = fence.number(group["lr"]), fence.number(group["weight_decay"])
    return {**rule, "lr": lr, "weight_decay": weight_decay, "maximize": group["maximize"]}


def moments_for(method: int, group: dict[str, Any]) -> tuple[str, ...]:
    return MOMENTS[method] if method == ADAM or group["momentum"] else ()


def update(
    ticker: Ticker, fence: Fence, optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, lodging: Lodging
) -> None:
    """`grad_scale` and `found_inf` are how a gradient scaler talks to a fused optimizer."""
    loss_scale, overflowed = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if overflowed is not None and fence.number(overflowed):
        return
    method, state = METHODS[type(optimizer)], optimizer.state.get(parameter) or {}
    rule = rule_for(fence, method, group, state)
    rule["scale"] = 1 if loss_scale is None else 1 / fence.number(loss_scale)
    moments = {key: _fitted(state.get(key), parameter) for key in moments_for(method, group)}
    if parameter.dtype != torch.float32:
        reusable = lodging.master is not None and lodging.master.shape == parameter.shape
        lodging.master = _fitted(lodging.master if reusable else None, parameter)

    def work(weights: Tensor, gradients: Tensor) -> None:
        run(method, weights, gradients, lodging.master, list(moments.values()), **rule)

    assert parameter.grad is not None
    memory.work_on(ticker, fence, (parameter, parameter.grad), 1 if rule["scale"] == 1 else 2, work)
    torch.autograd.graph.increment_version(parameter)
    if method == ADAM:
        count = state["step"] if state else torch.zeros((), dtype=torch.float32, device="cpu")
        moments = {"step": count.add_(1), **moments}
    if moments:
        optimizer.state[parameter].update(moments)
