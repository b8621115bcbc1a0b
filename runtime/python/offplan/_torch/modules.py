"""What modules and optimizers keep to themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from offplan._torch.modes import unseen
from offplan._torch.tensors import is_small

TRUSTED = frozenset({"torch", "typing_extensions", *sys.stdlib_module_names})


def own_weights(module: nn.Module) -> list[Tensor]:
    """Its parameters, and those of its buffers that are large and no part of a graph."""
    values = module._parameters.values()
    parameters: list[Tensor] = [v for v in values if type(v) is nn.Parameter or isinstance(v, nn.Parameter)]
    return parameters + [value for value in module._buffers.values() if value is not None and is_weighty(value)]


def is_weighty(buffer: object) -> bool:
    if not isinstance(buffer, Tensor) or nn.parameter.is_lazy(buffer):
        return False
    with unseen():
        return not is_small(buffer) and not buffer.requires_grad


def named_weights(root: nn.Module, prefix: str = "", remove_duplicate: bool = True) -> list[tuple[str, Tensor]]:
    buffers = [pair for pair in root.named_buffers(prefix, True, remove_duplicate) if is_weighty(pair[1])]
    return [*root.named_parameters(prefix, True, remove_duplicate), *buffers]


def weights(root: nn.Module) -> list[Tensor]:
    return [weight for _, weight in named_weights(root)]


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` was given."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else None


def compiler_options(module: nn.Module) -> dict[str, Any]:
    """Inductor's, for a compiled module. Empty under another compiler."""
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    getter = getattr(module._compiled_call_impl or forward, "get_compiler_config", None)
    return (getter and getter()) or {}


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
