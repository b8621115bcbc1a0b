"""Tries, on the GPU that is being opened, each mechanism whose failure would give wrong results in silence."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._torch import operators

COUNT = 4096
SIZE = 4 * COUNT

Write = Callable[[Tensor], object]


def fused_update(tensor: Tensor) -> None:
    rule = {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
    operators.fused_sgd([tensor], [torch.ones_like(tensor)], [], lr=0.5, is_first_step=False, **rule)


WRITES: dict[str, Write] = {
    "a pointwise kernel": lambda tensor: tensor.add_(1),
    "a fill": lambda tensor: tensor.fill_(3),
    "a clearing": Tensor.zero_,
    "a copy": lambda tensor: tensor.copy_(tensor * 2),
    "a copy from the host": lambda tensor: tensor.copy_(torch.ones(COUNT, dtype=tensor.dtype, device="cpu")),
    "a list kernel": lambda tensor: operators.multiply_list([tensor], 2.0),
    "a fused optimizer": fused_update,
}


class SelfTest:
    """Each result is compared, on the device, with that of the same work on an ordinary block."""

    def __init__(self, where: torch.device, mapped_address: int) -> None:
        self.where, self.mapped_address = where, mapped_address

    def ordinary(self) -> Tensor:
        return torch.arange(COUNT, dtype=torch.float32, device=self.where)

    def repointed(self) -> Tensor:
        tensor, block = torch.zeros_like(self.ordinary()), self.ordinary()
        _native.transplant(_torch.storage_key(tensor), _torch.storage_key(block))
        return tensor

    def mapped(self) -> Tensor:
        tensor = self.ordinary()
        _native.repoint(_torch.storage_key(tensor), self.mapped_address, SIZE)
        return tensor.copy_(self.ordinary())

    def fault_of(self, make: Callable[[], Tensor], write: Write) -> str | None:
        tensor, expected = make(), self.ordinary()
        key = _torch.storage_key(tensor)
        address = _native.peek(key)[0]
        _torch.watch(tensor.untyped_storage())
        if not torch.equal(tensor, expected) or not torch.equal(tensor.cpu().to(self.where), expected):
            return "reads wrong values before"
        if not _torch.is_watched(key):
            return "counts as written before"
        write(tensor), write(expected)
        if _torch.is_watched(key):
            return "does not count as written after"
        if _native.peek(key)[0] != address:
            return "changes its address at"
        return None if torch.equal(tensor, expected) else "holds wrong values after"

    def fault(self) -> str | None:
        places = {"a repointed tensor": self.repointed}
        if self.mapped_address:  # Where nothing can be pinned, no tensor points at the host.
            places["a tensor in mapped host memory"] = self.mapped
        for name, write in WRITES.items():
            for place, make in places.items():
                if (fault := self.fault_of(make, write)) is not None:
                    return f"{place} {fault} {name}"
            tensor = self.ordinary()
            twin = _torch.twin(tensor.untyped_storage())
            write(tensor)
            parted = _native.peek(_torch.key_of(twin))[0] != _native.peek(_torch.storage_key(tensor))[0]
            if not parted or not torch.equal(_torch.view(twin, like=tensor), self.ordinary()):
                return f"a copy-on-write copy does not keep its values through {name}"
        return None


def run(where: torch.device, engine: _native.Engine) -> None:
    """Raises unless the GPU works the way that the runtime assumes."""
    try:
        with _torch.out_of_modes(), torch.no_grad():
            fault = SelfTest(where, _native.mapped_page(engine, SIZE)).fault()
    except (torch.OutOfMemoryError, _native.Error):
        raise
    except RuntimeError as error:
        fault = str(error).partition("\n")[0]
    if fault is not None:
        raise _native.Error(
            f"offloading would give wrong results on {torch.cuda.get_device_name(where)} with PyTorch "
            f"{torch.__version__}: {fault}. Nothing has been moved; run the script without offplan, or try another "
            "version of PyTorch, of the driver or of offplan"
        )
