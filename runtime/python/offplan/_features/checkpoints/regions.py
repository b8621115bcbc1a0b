"""One call of `torch.utils.checkpoint`: its first pass, and the script's repeat of that in backward.

All of the script's code runs both times. The extension numbers each operator call by its arguments, and each tensor by
the call that made it. So a call in the repeat has the number of one in the first pass only if it computes the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._features.checkpoints.results import Kept, checksum, has_checksum, parts_of
from offplan._memory import numbers
from offplan._step.features import SAVE, UNPACK
from offplan._step.ticks import Ticker
from offplan._torch import lineage, settings

# Ends the labels of the ticks around costly calls.
SUFFIX = ".<result>"
# A product of matrices this thin, as in LoRA, takes no longer than reading its result.
THIN = 32

Run = Callable[[], tuple[Any, ...]]


@dataclass
class FirstCall:
    conditions: list[Any]
    kept: Kept | None = None
    random_state: Tensor | None = None  # After it, if it draws.
    recorded: int = -1  # The recorder's number for it.
    checksum: Tensor | None = None


def is_thin(args: Sequence[Any]) -> bool:
    return isinstance(args[-1], Tensor) and args[-1].dim() == 2 and min(args[-1].shape) <= THIN


def costly_kernel(operator: Any, proceed: Callable[..., Any]) -> Callable[..., Any]:
    rule, is_product = lineage.rule_of(operator), operator.name().endswith("mm")

    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        region = _native.current_lineage()
        number = region.costly_call if isinstance(region, Region) else 0
        if not number or not isinstance(region, Region):
            return proceed(keys, *args, **kwargs)
        region.costly_call = 0
        with _torch.unseen():
            if not region.ticker.attends() or args[0].device != region.where or (is_product and is_thin(args)):
                return proceed(keys, *args, **kwargs)
            draws = rule.manner == lineage.RANDOM and 0 <= rule.flag < len(args) and bool(args[rule.flag])
            handle = region.repeat_call if region.is_repeating else region.first_call
            values = handle(number, args, draws, lambda: as_tuple(proceed(keys, *args, **kwargs)))
        return values if rule.result_count > 1 else values[0]

    return kernel


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class Region(_native.Lineage):
    """Lives as long as autograd may repeat it."""

    rule_for = staticmethod(lineage.rule_for)

    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.where = ticker, ticker.device.where
        self.calls: dict[int, list[FirstCall | None]] = {}
        self.is_repeating = False
        self.outer_conditions = self.conditions()

    # ---- What the extension asks ----

    def vouch_for(self, storage: UntypedStorage) -> bool:
        return numbers.mark(storage, self.ticker.buffers)

    def random_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in (torch.default_generator, *torch.cuda.default_generators)]

    # ---- The two passes ----

    @contextmanager
    def observed(self) -> Iterator[None]:
        """The script may start a repeat from within another region, which then goes on unnumbered."""
        if _native.current_lineage() is not None:
            yield
            return
        try:
            self.begin()
            lineage.observe(True)
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        if _native.current_lineage() is self:
            lineage.observe(False)
        self.end()

    def repeating(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def repeat(*args: Any, **kwargs: Any) -> Any:
            if not self.ticker.attends():
                return function(*args, **kwargs)
            try:
                self.is_repeating = True
                if self.conditions() != self.outer_conditions:
                    self.calls.clear()
                with self.observed():
                    return function(*args, **kwargs)
            finally:
                self.calls.clear()

        _torch.never_compile(repeat, callees_too=False)
        return repeat

    def conditions(self) -> list[Any]:
        gpu = self.ticker.device.gpu
        return [*settings.snapshot(), gpu >= 0 and _torch.raw_stream(gpu)]

    def tick(self, kind: int, operands: Sequence[Any], kept: Kept | None = None) -> None:
        ticker = self.ticker
        uses = [*ticker.owned, *ticker.buffers.find_all(operands), *([kept.buffer] if kept and kept.buffer else ())]
        ticker.tick(kind, (ticker.stack[-1] if ticker.stack else "") + SUFFIX, uses)

    def first_call(self, number: int, args: Sequence[Any], draws: bool, run: Run) -> tuple[Any, ...]:
        ticker, values = self.ticker, run()
        wants, is_recording = ticker.engine.wants(), ticker.engine.is_recording()
        call = FirstCall(self.conditions()) if is_recording or wants & _native.WANTS_RESULT else None
        self.calls.setdefault(number, []).append(call)
        if call is not None and is_recording:
            self.record(call, args, values, bool(wants & _native.WANTS_PROOF))
            return values
        if call is not None:
            call.random_state = _torch.generator(self.where).get_state() if draws else None
            with _torch.out_of_modes():
                call.kept = Kept(values, ticker)
        self.tick(SAVE, args)
        return values

    def record(self, call: FirstCall, args: Sequence[Any], values: tuple[Any, ...], proves: bool) -> None:
        """A recording keeps no result. It finds out whether the repeat gives the same bits."""
        parts, size = parts_of(values, self.where)
        if len(parts) > 1:  # The profile must have room for their copy.
            self.ticker.device.allocate(size)
        self.tick(SAVE, args)
        if size >= _native.MIN_BYTES:
            call.recorded = self.ticker.engine.note_result(size)
            call.checksum = checksum(values[0]) if proves else None

    def repeat_call(self, number: int, args: Sequence[Any], draws: bool, run: Run) -> tuple[Any, ...]:
        """The ticks on either side give the call an interval of its own."""
        alike = self.calls.get(number)
        call = alike.pop(0) if alike else None
        if call is None or call.conditions != self.conditions():
            call = FirstCall([])
        self.tick(UNPACK, args, call.kept)
        values = run() if call.kept is None else self.hand_back(call.kept, call.random_state)
        call.kept = None
        if call.recorded >= 0:
            is_same = call.checksum is None or has_checksum(values[0], call.checksum)
            self.ticker.engine.note_repeat(call.recorded, is_same)
        self.tick(UNPACK, args)
        return values

    def hand_back(self, kept: Kept, random_state: Tensor | None) -> tuple[Any, ...]:
        with _torch.out_of_modes():
            values = kept.values()
        if random_state is not None:
            _torch.generator(self.where).set_state(random_state)
        self.ticker.tally["reused_bytes"] += values[0].untyped_storage().nbytes()
        return values
