"""Whoever calls `data_ptr` may keep the address for as long as the storage lives, and nothing shows whether it does.

On the CPU such a buffer goes on moving, under an address that never changes. On a GPU it stays where it is.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, UntypedStorage, nn

from offplan import _native, _torch
from offplan._memory import exports
from offplan._memory.devices import say
from offplan._memory.registry import Registry
from offplan._torch import patches

# These compare addresses, or hand them straight to a kernel or a file.
_PASSING = """
    accelerate bitsandbytes diffusers huggingface_hub lightning lightning_fabric offplan peft pytorch_lightning
    safetensors torch torchao transformers triton trl
"""
PASSING_USERS = frozenset(_PASSING.split())
REASON = "known to the script by their addresses (`data_ptr`)"


class _ThisCall(threading.local):
    """A parameter outlives any passing use, which on another thread is taken to end with its module call."""

    def __init__(self) -> None:
        self.holder = exports.Holder()


_this_call = _ThisCall()
# Each gets the tensors whose addresses are on their way to a kernel.
listeners: list[Callable[[list[Any]], None]] = []


def end_call() -> None:
    _this_call.holder = exports.Holder()


def _caller(listener: FrameType | None) -> str:
    """Its package. Typed storages and subclasses pass the call on under the same name."""
    frame = listener and listener.f_back
    while frame is not None and frame.f_code.co_name.endswith("data_ptr"):
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def _explain() -> None:
    say(f"some tensors stay where they are from now on, which saves less: they are {REASON}")


def _keep_valid(storage: UntypedStorage) -> None:
    key = _torch.key_of(storage)
    if storage.device.type == "cuda":
        exports.leave_in_place(storage, REASON)
        if any(registry.find_key(key) is not None for registry in Registry.living):
            _explain()
        return
    exports.note_address(storage)
    for registry in list(Registry.living):
        with registry.lock:
            if (buffer := registry.find_key(key)) is not None and not buffer.open_window():
                _explain()


def _is_beside_ticks() -> bool:
    others = (registry.thread not in (0, threading.get_ident()) for registry in Registry.living)
    return any(others) and not _torch.in_backward()


def _taken(owner: Tensor | UntypedStorage) -> None:
    """A passing use is over by the next tick, unless it is on another thread than the ticks."""
    key = _torch.storage_key(owner) if isinstance(owner, Tensor) else _torch.key_of(owner)
    if not key:
        return
    may_move = _native.peek(key)[2] >= exports.LEAST_BYTES
    if _caller(inspect.currentframe()) not in PASSING_USERS:
        storage = _torch.storage_of(owner) if isinstance(owner, Tensor) else owner
        (_keep_valid if may_move else exports.note_address)(storage)
    elif may_move and isinstance(owner, Tensor) and _is_beside_ticks():
        exports.pin(_torch.storage_of(owner), _this_call.holder if isinstance(owner, nn.Parameter) else owner)
    elif may_move:
        for listener in listeners:
            listener([owner])


def watch() -> None:
    _torch.never_compile(_taken)
    patches.intercept(patches.TAKE_ADDRESS, _native.intercept, _taken)
