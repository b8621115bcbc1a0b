"""The tape of a run that records. Meanwhile it drops nothing: it tries each formula at once, and vouches for those that
prove exact."""

from __future__ import annotations

import weakref

import torch
from torch import UntypedStorage

from offplan import _torch
from offplan._features.recompute.calls import Formula
from offplan._features.recompute.tape import Tape
from offplan._memory.buffers import Buffer
from offplan._step.ticks import Ticker

COMPARED_WORDS = 1 << 23  # At a time, because a GPU compares into a temporary, with a byte for each.


def same_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    word = torch.int64 if first.nbytes() % 8 == 0 else torch.uint8
    with _torch.out_of_modes():
        parts = (_torch.view(storage).view(word).split(COMPARED_WORDS) for storage in (first, second))
        return all(a.equal(b) for a, b in zip(*parts, strict=True))


class TrialTape(Tape):
    def __init__(self, ticker: Ticker) -> None:
        super().__init__(ticker)
        self.exact: weakref.WeakKeyDictionary[Buffer, Formula] = weakref.WeakKeyDictionary()

    def offer(self, buffer: Buffer, formula: Formula, sources: list[Buffer]) -> None:
        ticker, original = self.ticker, buffer.storage()
        if not ticker.engine.is_recording():
            return super().offer(buffer, formula, sources)
        storages = [storage for source in sources if (storage := source.storage()) is not None]
        ticker.engine.begin_trial(sources, ticker.buffers.clock + 1 - min(call.tick for call in formula.calls))
        try:
            result = formula.evaluate(storages, buffer.size)
        except (RuntimeError, LookupError):  # Say it needs more memory than there is. It is then not offered.
            result = None
        ticker.engine.end_trial()
        if result is not None and original is not None and same_bytes(result, original):
            self.exact[buffer] = formula
        return None

    def on_unpack(self, buffer: Buffer) -> None:
        formula = self.exact.pop(buffer, None)
        if formula is None or buffer.left_exposed:
            return
        if all(value.holder() is not None for value in (formula.target, *formula.sources)):
            self.ticker.call(self.ticker.engine.confirm_trials, [buffer])
