"""For the tests of sleep and wake: where tensors are, by the process's own list of mappings or by the driver."""

import ctypes
import mmap

import mock_gpu
import torch
from models import Net, batch
from offplan import _native, _torch
from offplan._memory import mapped


def built(tied=False, **shape):
    model = Net(**shape)
    if tied:
        model.head.weight = model.embed.weight
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer):
    optimizer.zero_grad()
    model(batch(0, 16)).backward()
    optimizer.step()


def groups(model, optimizer):
    weights = list(model.parameters())
    state = [value for each in optimizer.state.values() for value in each.values() if value.dim()]
    return weights, [weight.grad for weight in weights if weight.grad is not None], state


def spill_mappings():
    with open("/proc/self/maps") as maps:
        lines = [line for line in maps if " rw-s " in line and "(deleted)" in line and "/dev/" not in line]
    return [range(*(int(bound, 16) for bound in line.split()[0].split("-"))) for line in lines]


def spill_bytes():
    return sum(map(len, spill_mappings()))


def cached_spill_bytes():
    total = 0
    for mapping in spill_mappings():
        pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), pages) == 0
        total += (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE
    return total


def places(tensors):
    """Whether each tensor that can move is at its home. `data_ptr` would count as a write."""
    mappings, tensors = spill_mappings(), (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    storages = [_native.peek(_torch.storage_key(tensor)) for tensor in tensors]
    addresses = [address for address, _, size in storages if size >= 4096]
    if mock_gpu.PRESENT:
        return [not mock_gpu.is_device_memory(address) for address in addresses]
    mappings = [*mappings, *(mapping for mapping, _ in mapped._file_mappings())]  # A weight's own file can be its home.
    return [any(address in mapping for mapping in mappings) for address in addresses]


def asleep(tensors):
    """The tensors must be all asleep or all awake."""
    (answer,) = set(places(tensors))
    return answer
