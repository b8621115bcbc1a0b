"""The private interfaces of torch.distributed, DDP and FSDP2."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offplan._torch.modes import Observer
from offplan._torch.tensors import local

_C: Any = torch._C

# Each is imported by the scripts that use its part.
FUNCTIONAL_MODULE = "torch.distributed._functional_collectives"
FSDP_MODULE = "torch.distributed.fsdp"
CHECKPOINT_MODULE = "torch.distributed.checkpoint.state_dict"

GROUP_CLASSES = ("torch._C:_distributed_c10d.ProcessGroup", "torch._C:_distributed_c10d.Backend")
START_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
# Methods that take no tensors, and that are too frequent to wrap or that torch.compile knows.
QUERIES = frozenset(
    {"rank", "size", "name", "boxed", "_id", "_get_backend", "_get_backend_name", "_pybind11_conduit_v1_"}
)


def collectives() -> Iterator[tuple[type, str]]:
    """Their names change from version to version, so every other method is taken for one."""
    for group in (_C._distributed_c10d.ProcessGroup, _C._distributed_c10d.Backend):
        method = type(vars(group)["rank"])
        for name, value in list(vars(group).items()):
            is_method = isinstance(value, method) and not name.startswith("__")
            if is_method and name not in (*QUERIES, START_BATCH, END_BATCH):
                yield group, name


def functional_operators(waits: bool) -> list[tuple[object, str]]:
    """Those that wait for a functional collective, or those that launch one, by both ways to call them."""
    found: list[tuple[object, str]] = []
    for full_name in _C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        is_one = namespace in ("_c10d_functional", "_c10d_functional_autograd") and "." not in name and name[0] != "_"
        if is_one and name.startswith("wait_tensor") == waits:
            packet = getattr(getattr(torch.ops, namespace), name)
            found += [(way, "_op") for way in (packet, packet.default) if way._op]
    if not found:
        raise LookupError("their operators are not where they were")
    return found


def push_for_callbacks(mode: Observer) -> None:
    """From one of backward's final callbacks. Autograd takes the mode off when the last of them has run."""
    _C._push_on_torch_dispatch_stack(mode)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def replicated_parameters(ddp: Any) -> list[nn.Parameter]:
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def aliases(tensors: list[Tensor]) -> int:
    """How many tensors these and their bases are, besides one."""
    return len({t._cdata for tensor in tensors for t in (tensor, tensor._base) if t is not None}) - 1


def is_distributed(value: object) -> bool:
    return isinstance(value, Tensor) and local(value) is not value


def are_aligned(tensors: Sequence[Any]) -> bool:
    """Whether work on these, value by value, needs no collective: all are local, or all are distributed alike and await
    no reduction."""
    layouts = [(t.device_mesh, t.placements) if is_distributed(t) else (None, ()) for t in tensors]
    return all(layout == layouts[0] and not any(p.is_partial() for p in layout[1]) for layout in layouts)


def is_replicated(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def is_sharded(module: nn.Module) -> bool:
    """By FSDP2."""
    return isinstance(module, getattr(sys.modules.get(FSDP_MODULE), "FSDPModule", ()))


class Shard:
    """A parameter of an FSDP2 group."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def place(self) -> tuple[nn.Module, str]:
        return self.state._module_info.module, self.state._module_info.param_name

    def parameter(self) -> Tensor:
        parameter: Tensor = self.state.sharded_param
        return parameter

    def views(self) -> list[Tensor]:
        """FSDP's own tensors on the shard's storage."""
        return [local(self.parameter()), self.state._sharded_param_data]

    def gathered(self) -> list[Tensor]:
        """The tensors whose storages FSDP fills and frees."""
        return [*self.state.all_gather_outputs, *self.state._unsharded_inner_tensors]

    def whole(self) -> Tensor | None:
        """The parameter that modules compute with, from the first gathering on."""
        return getattr(self.state, "_unsharded_param", None)

    def whole_gradients(self) -> dict[str, Tensor | None]:
        whole = self.whole()
        accumulated = getattr(self.state, "unsharded_accumulated_grad", None)
        return {"unsharded": None if whole is None else whole.grad, "accumulated": accumulated}


class Group:
    """The parameters that FSDP2 gathers together."""

    def __init__(self, state: Any) -> None:
        self.state, self.shards = state, list(map(Shard, state.fsdp_params))
        self.module: nn.Module = state.modules[0]

    def will_gather(self) -> bool:
        return self.state._all_gather_result is None and not self.state.is_unsharded and not self.is_alone()

    def will_copy(self) -> bool:
        """With no other rank, the shards are read when the gathering is awaited."""
        return self.state._all_gather_result is not None and self.is_alone()

    def is_alone(self) -> bool:
        return bool(getattr(self.state.mesh_info, "shard_mesh_size", 1) == 1)

    def reduces(self) -> bool:
        return bool(self.state.reduce_grads)

    def stream(self) -> Any:
        return self.state.device_handle.current_stream()

    def reading_stream(self) -> Any:
        """The stream on which a gathering may read the shards. None before the first pass."""
        return getattr(self.state.comm_ctx, "all_gather_copy_in_stream", None)

    def reduced_event(self) -> Any:
        return self.state._post_reduce_event
