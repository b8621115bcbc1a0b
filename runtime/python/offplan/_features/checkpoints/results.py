"""What a costly call has returned, kept until the script repeats the call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory.buffers import ACTIVATION, Buffer
from offplan._step.ticks import Ticker

ALIGNMENT = 64
TINY_BYTES = 512  # A vector this small, such as attention's seed, is not worth moving.


class Part(NamedTuple):
    """One of several tensors, within their common storage."""

    start: int
    size: int
    layout: tuple[Any, ...]


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def parts_of(values: tuple[Any, ...], where: torch.device) -> tuple[dict[int, Part], int]:
    """The first tensor and those that move with it, by their positions, and the size that they take together."""
    parts, end = {}, 0
    for position, value in enumerate(values):
        size = value.untyped_storage().nbytes() if isinstance(value, Tensor) and value.device == where else 0
        if not position or size > TINY_BYTES or (size and value.dim() > 1):
            parts[position] = Part(end + -end % ALIGNMENT, size, layout_of(value))
            end = parts[position].start + size
    return parts, end


def checksum(tensor: Tensor) -> Tensor:
    with _torch.out_of_modes():
        whole = _torch.view(tensor.untyped_storage())
        return whole[: len(whole) // 8 * 8].view(torch.int64).sum()


def has_checksum(tensor: Tensor, expected: Tensor) -> bool:
    with _torch.out_of_modes():
        return checksum(tensor).equal(expected)


class Kept:
    """One activation. A single tensor has a copy-on-write twin, so the script may change it. Several, as attention
    returns them, are copied into one storage, so that they move together."""

    def __init__(self, values: tuple[Any, ...], ticker: Ticker) -> None:
        self.parts, size = parts_of(values, ticker.device.where)
        self.others = {at: copy_of(value) for at, value in enumerate(values) if at not in self.parts}
        if len(self.parts) == 1:
            whole = _torch.view(_torch.twin(values[0].untyped_storage()))
        else:
            whole = _torch.view(ticker.device.allocate(size))
            for at, part in self.parts.items():
                whole[part.start : part.start + part.size] = _torch.view(values[at].untyped_storage())
        self.saved = _native.Saved(whole)
        self.buffer: Buffer | None = ticker.adopt(whole, ACTIVATION)
        if self.buffer is not None:
            self.saved.attach(self.buffer)

    def values(self) -> tuple[Any, ...]:
        """Only once: the first tensor takes over the storage."""
        whole, values = self.saved.tensor, dict(self.others)
        for at, part in self.parts.items():
            own: UntypedStorage = (
                whole[part.start : part.start + part.size].clone() if at else whole
            ).untyped_storage()
            values[at] = _torch.over(own, *part.layout)
        return tuple(values[at] for at in range(len(values)))


def copy_of(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value
