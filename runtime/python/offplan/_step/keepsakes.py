"""Large tensors that the script keeps outside its models and optimizers: a moving average, a reference copy, the state
of an update that is written by hand. They move like frozen weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._step.features import Call, Feature
from offplan._step.ticks import Ticker
from offplan._torch import patches


class Keepsakes(Feature):
    """One is known by being made in the likeness of a weight before the training begins, or else by being worked on in
    place in two different steps."""

    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.step = ticker, 0
        self.first_steps: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        patches.intercept(patches.COPY, _native.intercept_copies)
        _torch.never_compile(Keepsakes.copied)
        _native.listen_to_copies(self.copied)

    def copied(self, source: Tensor, copy: Tensor) -> None:
        buffer = self.ticker.buffers.find(source) if self.ticker.attends() else None
        if buffer is not None and buffer.kind == PARAMETER and not self.ticker.stack:
            self.ticker.take_in([copy], PARAMETER, [source, copy])
            if self.ticker.buffers.find(copy) is not None:
                self.first_steps[_torch.storage_of(_torch.local(copy))] = -1

    def on_call(self, call: Call) -> None:
        if call.with_gradients:
            self.close()

    def before_backward(self) -> None:
        self.close()

    def on_step_end(self) -> None:
        self.step += 1

    def close(self) -> None:
        _native.listen_to_copies(None)

    def is_lasting(self, storage: UntypedStorage) -> bool:
        return self.first_steps.setdefault(storage, self.step) < self.step

    def adopt(self, written: Iterable[Any]) -> None:
        for tensor in written:
            if not _torch.storage_key(tensor) or _torch.is_small(tensor) or self.ticker.buffers.find(tensor):
                continue
            with _torch.unseen():
                if tensor.grad_fn is None and self.is_lasting(tensor.untyped_storage()):
                    self.ticker.adopt(tensor, PARAMETER)

    def name(self, buffers: Iterable[Buffer], at_once: bool = False) -> None:
        """A new model has no names either, but is called before it has been there for long."""
        registry = self.ticker.buffers
        for buffer in buffers:
            storage = buffer.storage() if buffer.name is None and buffer.kind == PARAMETER else None
            if storage is not None and (at_once or self.is_lasting(storage)):
                self.ticker.call(registry.rename, buffer, next(registry.free_loose_names()))
