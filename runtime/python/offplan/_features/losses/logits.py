"""Narrow logits are widened for the loss, and then lie idle while `log_softmax` makes a second wide tensor. Nothing
saves them, so they become an activation here, with ticks at which a plan can send them away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._memory.buffers import ACTIVATION, Buffer
from offplan._step.features import SAVE, UNPACK, Call, Feature
from offplan._step.ticks import Ticker
from offplan._torch import operators

LABEL = "<logits>"


class IdleLogits(Feature):
    current: IdleLogits | None = None

    def __init__(self, ticker: Ticker) -> None:
        self.ticker = ticker
        self.held: list[tuple[_native.Saved, Buffer]] = []
        self.has_ticked = False
        operators.register_once("aten::_log_softmax", operators.BACKEND_SELECT, announcing)
        IdleLogits.current = self

    def before_softmax(self, wide: Tensor) -> None:
        ticker = self.ticker
        narrow = None if ticker.output is None else ticker.output()
        if narrow is None or _torch.storage_key(narrow) == _torch.storage_key(wide) or narrow.numel() != wide.numel():
            return
        ticker.output, self.has_ticked = None, True
        is_wanted = ticker.engine.is_recording() or ticker.engine.wants() & _native.WANTS_RESULT
        if is_wanted and ticker.buffers.find(narrow) is None and (buffer := ticker.adopt(narrow, ACTIVATION)):
            buffer.idle_from = 0
            self.held.append((_native.Saved(narrow), buffer))
            self.held[-1][0].attach(buffer)
        uses = [*ticker.owned, *ticker.buffers.find_all([wide])]
        ticker.tick(SAVE, LABEL, uses)
        ticker.tick(SAVE, LABEL, uses)  # It is in use in the interval of its birth.

    def before_backward(self) -> None:
        """Logits that the script keeps may outlive the next ones, which no plan can count. So they come back."""
        kept = [buffer for _, buffer in self.held if _torch.tensor_count(buffer.key) > buffer.saver_count]
        self.held = [(saved, buffer) for saved, buffer in self.held if buffer in kept]
        if self.has_ticked:
            self.ticker.tick(UNPACK, LABEL, kept)
        self.on_step_end()

    def before_call(self, call: Call) -> None:
        self.on_step_end()

    def on_step_end(self) -> None:
        self.held, self.has_ticked = [], False

    def close(self) -> None:
        self.on_step_end()
        IdleLogits.current = None if IdleLogits.current is self else IdleLogits.current


def announcing(proceed: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: torch.DispatchKeySet, wide: Tensor, /, *args: Any) -> Any:
        feature = IdleLogits.current
        if feature is not None and feature.ticker.attends() and torch.is_grad_enabled() and not _torch.in_backward():
            with _torch.unseen():
                feature.before_softmax(wide)
        return proceed(keys, wide, *args)

    return kernel
