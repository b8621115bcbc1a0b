"""Autocast keeps its cast of a weight until its block ends, and that cast does not follow a later write. A replay casts
anew, so a call is repeatable only if each of its weights is what it was when the block first used it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from offplan import _torch


class Casts:
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.forget()
        self.blind = _torch.may_cache_casts(device_type)

    def forget(self) -> None:
        """The cache is empty."""
        self.first_seen: dict[int, tuple[Tensor, object]] = {}
        self.blind = False  # It may hold casts that were made unseen.
        self.node = _torch.forward_node()  # Any cast that is made between passes advances this.

    def entering_block(self) -> None:
        if not _torch.may_cache_casts(self.device_type):
            self.forget()

    def begin_pass(self, model: nn.Module, taped: bool) -> None:
        if _torch.may_cache_casts(self.device_type):
            self.blind |= _torch.forward_node() != self.node
            self.blind |= not taped and any(parameter.requires_grad for parameter in model.parameters())

    def end_pass(self) -> None:
        self.node = _torch.forward_node()

    def are_cached(self) -> bool:
        is_on = _torch.is_any_autocast_on() and torch.is_autocast_enabled(self.device_type)
        return is_on and torch.is_autocast_cache_enabled()

    def are_fresh(self, arguments: Iterable[object], value_of: Callable[[Tensor], object]) -> bool:
        """`value_of` gives the same object for as long as a tensor is not written to, or None."""
        fresh = True
        for tensor in arguments:
            if isinstance(tensor, Tensor) and _torch.is_trainable_leaf(tensor) and tensor.dtype == torch.float32:
                value = None if self.blind else value_of(tensor)
                fresh &= value is self.first_seen.setdefault(id(tensor), (tensor, value))[1] and value is not None
        return fresh
