"""What modules and optimizers keep to themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import nn

TRUSTED = frozenset({"torch", "typing_extensions", *sys.stdlib_module_names})


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    values = module._parameters.values()
    return [value for value in values if type(value) is nn.Parameter or isinstance(value, nn.Parameter)]


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of the module runs compiled code, in which its parts do not report."""
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    return (
        module._compiled_call_impl is not None
        or "_c" in vars(module)  # TorchScript
        or "_orig_mod" in module._modules
        or hasattr(forward, "_torchdynamo_orig_callable")
    )


def step_cell(optimizer: torch.optim.Optimizer) -> CellType | None:
    """The variable through which PyTorch's wrapper, between an optimizer's hooks, calls its class's own `step`.
    Replacing its value reaches every reference to the wrapper, such as the one that a scheduler has captured."""
    step: Any = type(optimizer).step
    while step is not None:
        code = getattr(step, "__code__", None)
        if code is not None and "func" in code.co_freevars and "_optimizer_step_pre_hooks" in code.co_names:
            cell: CellType = step.__closure__[code.co_freevars.index("func")]
            return cell
        step = getattr(step, "__wrapped__", None)
    return None


def is_pytorchs_own(step: Callable[..., Any], optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step, and every function and method that it reaches by name, is free of the script's patches."""
    pending, seen = [step], {id(step)}
    for value in pending:
        function = getattr(value, "__func__", getattr(value, "func", value))
        names = getattr(function, "__globals__", {"__name__": type(function).__module__})
        home = names.get("__name__", "")
        if home.partition(".")[0] not in TRUSTED:
            return False
        reached = [getattr(function, "__wrapped__", None)]
        for name in function.__code__.co_names if home.startswith("torch.optim") else ():
            reached += (names.get(name), getattr(optimizer, name, None))
        for other in reached:
            key = id(getattr(other, "__func__", other))
            if callable(other) and key not in seen:
                seen.add(key)
                pending.append(other)
    return True
