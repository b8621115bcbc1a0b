"""The optimizer's state while the host updates its parameter.

It stays in `optimizer.state`, as CPU tensors, so `state_dict` needs no help. Master weights are kept apart.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _native, _torch
from offplan._features.host import memory
from offplan._memory import gpu_state
from offplan._memory.registry import Registry
from offplan._step.features import Member


def disguise(state: object, wanted: bool) -> None:
    def mark(tensor: Tensor, _key: object) -> Tensor:
        if _torch.storage_key(tensor):
            gpu_state.disguise(tensor.untyped_storage(), wanted)
        return tensor

    convert(state, mark)


def convert(value: Any, function: Callable[[Tensor, object], Tensor], key: object = None) -> Any:
    """Replaces each tensor, given with its key, within the same dicts and lists."""
    if isinstance(value, Tensor):
        return function(value, key)
    if isinstance(value, dict):
        value.update({name: convert(part, function, name) for name, part in value.items()})
    elif isinstance(value, list):
        value[:] = [convert(part, function, key) for part in value]
    elif type(value) is tuple:
        return tuple(convert(part, function, key) for part in value)
    return value


def follows_dtype(value: Tensor, key: object, parameter: Tensor) -> bool:
    """As opposed to counters and other scalars."""
    return key != "step" and (value.dim() > 0 or parameter.dim() == 0)


@dataclass
class Lodging:
    dtype: torch.dtype  # In which the host works. State of this dtype has the parameter's on the device.
    master: Tensor | None = None
    spares: dict[str, Tensor] = field(default_factory=dict)  # What an early update writes to.


@dataclass
class Parked:
    """Takes a tensor of a checkpoint past `load_state_dict`, which would put it on the device."""

    tensor: Tensor


class HostState:
    def __init__(self, buffers: Registry) -> None:
        self.buffers = buffers
        self.lodgings: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, Lodging]] = weakref.WeakKeyDictionary()

    def holds(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        return parameter in self.lodgings.get(optimizer, ())

    def is_own(self, tensor: Tensor) -> bool:
        """State that the engine has put on the disk is a CPU tensor too."""
        return memory.is_cpu(tensor) and self.buffers.find(tensor) is None

    def lodge(self, optimizer: Optimizer, parameter: Tensor, own_dtype: torch.dtype, dtype: torch.dtype) -> Lodging:
        """Brings a parameter's state to the host. This runs at every update, since the script may replace any of it."""
        lodgings = self.lodgings.setdefault(optimizer, {})
        lodging = lodgings.setdefault(parameter, Lodging(dtype))

        def settle(value: Tensor, key: object) -> Tensor:
            here = self.is_own(value)
            widens = follows_dtype(value, key, parameter) and value.dtype == (lodging.dtype if here else own_dtype)
            wanted = dtype if widens else value.dtype
            return value if here and value.dtype == wanted else memory.to_host(value, wanted)

        convert(optimizer.state.get(parameter), settle)
        if lodging.dtype != dtype:
            lodging = lodgings[parameter] = Lodging(dtype)
        return lodging

    def withdraw(self, optimizer: Optimizer, members: Iterable[Member]) -> None:
        """Returns these parameters' state to where `load_state_dict` would put it."""
        for group, parameter in members:
            if self.holds(optimizer, parameter):
                self._withdraw(optimizer, group, parameter)

    def _withdraw(self, optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
        lodgings, counts_on_device = self.lodgings[optimizer], group.get("fused") or group.get("capturable")

        def settle(value: Tensor, key: object) -> Tensor:
            if not self.is_own(value) or (key == "step" and not counts_on_device):
                return value
            narrows = follows_dtype(value, key, parameter) and value.dtype == lodgings[parameter].dtype
            return memory.to_device(value, parameter.device, parameter.dtype if narrows else value.dtype)

        convert(optimizer.state.get(parameter), settle)
        del lodgings[parameter]

    def park(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Before the first step nobody knows which parameters are the host's. So all large state waits on the host, and
        the next update takes the device's share from there."""
        groups = zip(checkpoint["param_groups"], optimizer.param_groups, strict=False)
        owners = {number: p for saved, own in groups for number, p in zip(saved["params"], own["params"], strict=False)}

        def hide(value: object) -> object:
            plain = isinstance(value, Tensor) and _torch.is_regular(value) and value.is_floating_point()
            return Parked(value) if isinstance(value, Tensor) and plain and value.nbytes >= _native.MIN_BYTES else value

        states = dict(checkpoint["state"])
        for number, state in states.items():
            parameter = owners.get(number)
            if isinstance(state, dict) and self.buffers.find(parameter) and owners[number].is_floating_point():
                states[number] = {key: hide(value) for key, value in state.items()}
        return {**checkpoint, "state": states}

    def unpark(self, optimizer: Optimizer, dtype_for: Callable[[Optimizer, Tensor], torch.dtype]) -> None:
        """The old masters go with the old state, so that a run resumes alike in any process."""
        lodgings = self.lodgings[optimizer] = {}
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Parked):
                    lodging = lodgings.setdefault(parameter, Lodging(dtype_for(optimizer, parameter)))
                    state[key] = memory.to_host(value.tensor, lodging.dtype)
                    disguise(state[key], True)
