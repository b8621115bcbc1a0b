"""A script with no backward pass has for its unit not the step but the outermost module call."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, nn

from offplan._memory import mapped
from offplan._step.features import FORWARD, Call, Feature
from offplan._step.models import lines_of
from offplan._step.run import Run
from offplan._step.ticks import size_of

# A model's first call may take a prompt and its second a token, through different code.
EARLY_CALLS = 2


def new_input_size(inputs: Any) -> int:
    """The bytes that a call is given to work on. Masks and caches are left out: they grow with every token, and the
    call's temporaries do not."""
    args, kwargs = inputs
    values = (*args, *(value for key, value in kwargs.items() if "mask" not in key))
    return sum(size_of(value) for value in values if isinstance(value, Tensor)) or size_of(inputs)


class Calls(Feature):
    def __init__(self, run: Run) -> None:
        self.run, self.ticker = run, run.operations.ticker
        self.calls: Counter[str] = Counter()  # Those that have ended, by their module.

    def gives_turn(self, module: nn.Module) -> bool | None:
        """Streaming a text and serving requests both generate on a thread of their own."""
        return None if self.run.about_to_train else self.ticker.turn.take_if_free()

    def after_call(self, name: str) -> None:
        self.calls[name] += 1
        if self.calls[name] <= EARLY_CALLS and self.ticker.device.gpu >= 0:
            self.ticker.call(self.ticker.device.measure_context, self.ticker.engine)


class Streamer(Calls):
    """Runs a plan for inference."""

    def on_root(self, module: nn.Module, name: str) -> None:
        self.run.note_left_in_place(self.ticker, list(module.parameters()))
        mapped.drop_absorbed_files()

    def before_call(self, call: Call) -> None:
        """The first model must be, hold or be part of one of the plan's. Any other is served on demand."""
        roster = self.ticker.roster
        if not self.run.identified and roster is not None:
            if not roster.knows_any():
                self.run.identify(self.ticker, lambda: lines_of(call.module, ""))
            self.run.vouch_for_model()
        call.kind, call.input_bytes = FORWARD, new_input_size(call.inputs)

    def after_call(self, name: str) -> None:
        super().after_call(name)
        self.run.operations.open()
