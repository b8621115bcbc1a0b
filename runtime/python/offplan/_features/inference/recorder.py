"""Until it ends, inference cannot be told from a script that evaluates or generates before its first step. So a
recording notes the calls of every script, and forgets them at the first sign of training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from torch import nn

from offplan import _native
from offplan._features.inference.calls import EARLY_CALLS, Calls, new_input_size
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._step.features import ENTER, EXIT, FORWARD, OPERATION, SAVE, Call, Report
from offplan._step.models import is_trained_by_call, lines_of
from offplan._step.run import Run
from offplan._step.uses import Uses


class CallRecorder(Calls):
    """`counted` hears how many calls have ended, after each one, while nothing has been trained."""

    def __init__(self, run: Run, counted: Callable[[int], None]) -> None:
        super().__init__(run)
        self.counted = counted
        self.infers = True  # As far as anyone can tell yet.
        self.lines: list[str] = []
        self.search: Uses | None = None  # For the weights that a call uses outside their own modules' calls.
        self.searches: Counter[str] = Counter()
        self.follows_call = False  # This one looks like inference.
        self.place: tuple[int, int, str] = (0, ENTER, "")  # The latest tick's number within its call, kind and label.
        self.hidden_uses: dict[tuple[int, int, str], list[Buffer]] = {}
        for name, root in self.ticker.models.living_roots().items():
            self.on_root(root, name)

    def on_root(self, module: nn.Module, name: str) -> None:
        if self.infers:
            self.lines += lines_of(module, name)

    def gives_turn(self, module: nn.Module) -> bool | None:
        """A script that updates its weights by hand gives no earlier sign of training than its first pass."""
        if self.run.about_to_train:
            return None
        turn, trains = self.ticker.turn, is_trained_by_call(module)
        if turn.take_if_free(earns=trains):
            return True
        return trains and not turn.earned and not self.ticker.is_under_way(module) and turn.claim(may_wait=True)

    def on_call(self, call: Call) -> None:
        """The first forward pass of ordinary training is left alone."""
        if not self.infers:
            return
        self.ticker.call(_native.note_call, self.ticker.engine, new_input_size(call.inputs))
        self.follows_call = not is_trained_by_call(call.module) or self.calls[call.name] > 0
        if self.follows_call and self.searches[call.name] < EARLY_CALLS and Uses.is_possible():
            self.searches[call.name] += 1
            self.search = Uses(self.ticker, self.found).__enter__()

    def found(self, buffers: list[Buffer]) -> None:
        weights = [buffer for buffer in buffers if buffer.kind == PARAMETER]
        self.ticker.engine.touch(weights)
        for weight in weights:
            if weight not in self.ticker.owned and weight not in self.hidden_uses.setdefault(self.place, []):
                self.hidden_uses[self.place].append(weight)

    def around_tick(self, report: Report, kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
        if self.infers and kind in (FORWARD, ENTER, EXIT):
            starts_call = kind != EXIT and not self.ticker.stack
            self.place = (0, ENTER, label) if starts_call else (self.place[0] + 1, kind, label)
            uses = [*uses, *self.hidden_uses.get(self.place, ())]
        elif kind not in (SAVE, OPERATION):
            self.infers = False
        report(kind, label, uses, input_bytes)

    def on_return(self) -> None:
        if self.search is not None:
            search, self.search = self.search, None
            search.leave()

    def after_call(self, name: str) -> None:
        if self.infers:
            super().after_call(name)
            self.counted(self.calls.total())
            if self.follows_call:
                self.run.operations.open()

    def on_step_end(self) -> None:
        self.infers = False
        if self.search is None:
            self.run.features.remove(self)
