"""Which parameters the host can update, and how."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _native, _torch
from offplan._features.host import kernels
from offplan._memory.buffers import GRADIENT
from offplan._memory.registry import Registry
from offplan._step.features import Feature, Member
from offplan._step.operations import is_scaling
from offplan._step.optimizers import is_trained
from offplan._torch import ranks

# off_host_way.
BY_KERNEL, BY_SLICE, BY_WHOLE = range(3)

# An optimizer without a kernel makes several passes over memory, and works on copies. bench/host_update.py measures
# this for PyTorch's unfused AdamW.
COPIES_SLOWDOWN = 10

DTYPES = (*kernels.DTYPES, torch.float64)


def way_for(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, sliced: bool) -> int | None:
    """How the host can update a parameter, if at all."""
    tensors = [parameter] if parameter.grad is None else [parameter, parameter.grad]
    if group.get("differentiable") or not all(_torch.is_regular(t) and t.dtype in DTYPES for t in tensors):
        return None
    if type(optimizer).__name__ == "Muon":  # It multiplies matrices, so the kernel's speed says nothing about it.
        return None
    if sliced and kernels.has_kernel(optimizer, group, parameter):
        return BY_KERNEL
    # Copies would meet tensors that stay on the device. And DistributedDataParallel would lose its hooks, which hang on
    # a node that PyTorch drops when a parameter changes its device.
    on_device = any(isinstance(value, Tensor) and not value.is_cpu for value in group.values())
    if on_device or ranks.has_process_group() or group.get("capturable") or hasattr(optimizer, "found_inf"):
        return None
    return BY_SLICE if sliced else BY_WHOLE


class Survey(Feature):
    """Notes, during a recording on a GPU, what the host could update. The latest step counts."""

    def __init__(self, buffers: Registry) -> None:
        self.buffers = buffers
        self.found: dict[str, tuple[str, int, int, bool]] = {}
        self.clipped: dict[str | None, bool] = {}  # Whether each gradient's latest operation was clipping's last.

    def performs(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for buffer in self.buffers.find_all(_torch.leaves((args, list(kwargs.values())))):
            if buffer.kind == GRADIENT:
                self.clipped[buffer.name] = is_scaling(function, args, kwargs)

    def fills_storage(self, tensor: Tensor | None) -> bool:
        buffer = self.buffers.find(tensor)
        return tensor is not None and buffer is not None and buffer.size == tensor.nbytes

    def on_slice(self, optimizer: Optimizer, label: str, members: Sequence[Member], sliced: bool) -> None:
        """One tick's parameters are offered together, or not at all. In a slice, the small ones stay on the device."""
        ways = {p: way_for(optimizer, group, p, sliced) for group, p in members if is_trained(p)}
        names = {
            p: buffer.name for p in ways if (buffer := self.buffers.find(p)) and buffer.name and p.grad is not None
        }
        possible = all(ways[p] is not None for p in (names if sliced else ways))
        possible = possible and all(self.fills_storage(p) and self.fills_storage(p.grad) for p in names)
        for parameter, name in names.items():
            way = ways[parameter]
            if possible and way is not None:
                self.found[name] = label, way, parameter.element_size(), self.clipped.pop(name, False)
            else:
                self.found.pop(name, None)

    def candidates(self) -> dict[str, tuple[object, ...]]:
        try:
            speed = _native.host_calibrate(torch.get_num_threads()) if self.found else 0
        except _native.Error:  # The recording is worth keeping without them.
            return {}
        return {
            name: (label, clipped, way, size, speed if way == BY_KERNEL else speed / COPIES_SLOWDOWN)
            for name, (label, way, size, clipped) in self.found.items()
        }
