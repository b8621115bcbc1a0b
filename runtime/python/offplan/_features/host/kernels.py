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


def run(
    method: int, weights: Tensor, gradients: Tensor, master: Tensor | None, moments: Sequence[Tensor], **rule: Any
) -> None:
    """On CPU tensors that are laid out alike."""
    arrays = (weights, gradients, master, *moments, None, None)[:5]
    addresses = tuple(0 if array is None else array.data_ptr() for array in arrays)
    form = weights.numel(), DTYPES[weights.dtype], DTYPES[gradients.dtype]
    _native.host_update(method, form, addresses, torch.get_num_threads(), **rule)


def _fitted(array: Tensor | None, parameter: Tensor) -> Tensor:
    """What the kernel can take, with the values of `array` if there is one."""
    if array is None:
        return memory.zeros(parameter, torch.float32)
    if array.dtype == torch.float32 and _torch.is_regular(array) and same_layout(array, parameter):
        return array
    return memory.zeros(parameter, torch.float32).copy_(array)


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


def update(
    ticker: Ticker, fence: Fence, optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, lodging: Lodging
) -> None:
    """`grad_scale` and `found_inf` are how a gradient scaler talks to a fused optimizer."""
    loss_scale, overflowed = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if overflowed is not None and fence.number(overflowed):
        return
    method, state = METHODS[type(optimizer)], optimizer.state.get(parameter) or {}
    rule = _adam_rule(fence, group, state) if method == ADAM else _sgd_rule(group, state)
    rule.update(
        lr=fence.number(group["lr"]), weight_decay=fence.number(group["weight_decay"]), maximize=group["maximize"]
    )
    rule["scale"] = 1 if loss_scale is None else 1 / fence.number(loss_scale)
    keys = MOMENTS[method] if method == ADAM or group["momentum"] else ()
    moments = {key: _fitted(state.get(key), parameter) for key in keys}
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
