"""Tensors in the host's memory, and the host's way to those that belong to the device."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._step.ticks import Ticker
from offplan._torch import is_regular

_libc = ctypes.CDLL(None)


def is_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out as `like` is, and in huge pages, which are much cheaper to touch for the first time."""
    tensor = torch.empty_like(like, dtype=dtype, device="cpu")
    if is_regular(tensor) and tensor.nbytes >= _native.MIN_BYTES:
        start = address_of(tensor) + -address_of(tensor) % mmap.PAGESIZE
        length = address_of(tensor) + tensor.nbytes - start
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return empty(like, dtype).zero_()


def offset_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def address_of(tensor: Tensor) -> int:
    """It leaves a mark as it is."""
    return _native.peek(_torch.storage_key(tensor))[0] + offset_of(tensor)


def to_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.detach()
    return empty(tensor, dtype).copy_(tensor) if is_regular(tensor) else tensor.to("cpu", dtype, copy=True)


def to_device(tensor: Tensor, where: torch.device, dtype: torch.dtype) -> Tensor:
    if not is_regular(tensor):
        return tensor.to(where, dtype)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=where).copy_(tensor)


class Fence:
    """Lasts while no code of the script's runs. The host then waits for the device once, and again only for a tensor
    that has gone home since."""

    def __init__(self) -> None:
        self.copies = -1  # How many had been finished at the last wait.
        self.numbers: dict[Tensor, float] = {}

    def number(self, value: Tensor | float) -> float:
        """Reading one from the device is a wait too."""
        if not isinstance(value, Tensor):
            return float(value)
        if value not in self.numbers:
            self.numbers[value] = float(value)
        return self.numbers[value]


def home_of(ticker: Ticker, fence: Fence, tensor: Tensor) -> Tensor | None:
    """Sends the tensor home if need be, and waits until the device has done with it."""
    buffer = ticker.buffers.find(tensor)
    if buffer is None or not is_regular(tensor) or not buffer.note_writes():  # The storage may have left its home.
        return None
    address, fence.copies = _native.host_reach(ticker.engine, buffer.handle, fence.copies)
    if not address:
        return None
    values = torch.frombuffer((ctypes.c_char * buffer.size).from_address(address + buffer.skew), dtype=torch.uint8)
    start = offset_of(tensor)
    return values[start : start + tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def work_on(ticker: Ticker, fence: Fence, tensors: Sequence[Tensor], written: int, work: Callable[..., object]) -> None:
    """Calls `work` with a CPU tensor for each of `tensors`. It may change the first `written`, and must keep none.

    They are the homes themselves, which stay mapped because a runtime cannot be closed from inside a call. A tensor
    that cannot go home, say because the script has exported its address, is copied there and back instead.
    """
    started = False

    def run(find_home: Callable[[Tensor], Tensor | None]) -> None:
        nonlocal started
        started = True
        for tensor in tensors[:written]:
            if (buffer := ticker.buffers.find(tensor)) is not None and buffer.snapshot() is not None:
                _torch.unwatch(tensor.untyped_storage())  # Parts it from its twin, which keeps the old values.
                fence.copies = -1  # That is a copy on the device.
        homes = [find_home(tensor) for tensor in tensors]
        views = [to_host(t, t.dtype) if home is None else home for t, home in zip(tensors, homes, strict=True)]
        work(*views)
        for tensor, home, view in zip(tensors[:written], homes, views, strict=False):
            if home is None:
                tensor.data.copy_(view)
            else:  # Whoever watches the storage must see this as a write too.
                _torch.unwatch(tensor.untyped_storage())

    ticker.call(run, lambda tensor: home_of(ticker, fence, tensor))
    if not started:  # The runtime has been closed.
        run(lambda _: None)
