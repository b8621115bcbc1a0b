"""What comes before any buffer moves."""

from __future__ import annotations

import functools

import torch

from offplan import _native, _torch
from offplan._memory import addresses, exports, forks, mapped, uploads
from offplan._memory.cpu import Cpu
from offplan._memory.devices import Budget, Device, kind_of
from offplan._memory.gpu import Gpu
from offplan._torch import patches


@functools.cache
def prepare() -> None:
    """Once for the process, and for good."""
    _torch.probe()
    patches.intercept(patches.RUN_BACKWARD, _native.intercept_backward)
    patches.intercept(patches.RANDOM_STATE, _native.intercept)
    patches.intercept(patches.ASSIGN_DATA, _native.intercept_new_data)
    exports.watch()
    addresses.watch()
    forks.watch()
    uploads.watch()
    mapped.watch_writers()


def device_at(where: torch.device, budget: Budget | None) -> Device:
    return Gpu(where, budget) if kind_of(where) == "cuda" else Cpu(budget)
