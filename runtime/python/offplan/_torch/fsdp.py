"""What FSDP keeps out of sight of `parameters()`, for sleep.

Nothing here changes FSDP's state, so a rank can sleep and wake without the others, and its collectives stay the same.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

# The attributes of FSDP1's flat parameter and of FSDP2's FSDPParam. Gathered weights are empty unless a forward pass
# has left them gathered, as it does the root's.
WEIGHTS = (
    *("_local_shard", "_mp_shard", "_full_param_padded", "_full_prec_full_param_padded"),
    *("sharded_param", "_unsharded_param", "_sharded_post_forward_param"),
)
GRADIENTS = ("_saved_grad_shard", "unsharded_accumulated_grad")


def _holders(module: Any) -> Iterator[object]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel) and module._handle is not None:
        yield module._handle.flat_param
    elif fsdp is not None and isinstance(module, fsdp.FSDPModule):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            yield from group.fsdp_params


def fsdp_tensors(model: nn.Module, names: tuple[str, ...]) -> list[Tensor]:
    holders = [holder for module in model.modules() for holder in _holders(module)]
    found = [getattr(holder, name, None) for holder in holders for name in names]
    return [tensor for tensor in (*(holders if names is WEIGHTS else ()), *found) if isinstance(tensor, Tensor)]
