"""Ticks for a script with no backward pass, whose unit is not the step but the outermost module call.

Until it ends, such a script cannot be told from one that evaluates or generates before its first step. So a recording
notes the calls of every script, and forgets them at the first sign of training.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from offplan import _native
from offplan._features.inference.narrow import NarrowWeights
from offplan._memory import mapped as _mapped
from offplan._memory.buffers import PARAMETER, Buffer
from offplan._memory.devices import Device
from offplan._memory.gpu import Gpu
from offplan._step.models import PlannedModels, lines_of
from offplan._step.operations import leaves
from offplan._step.ticks import ENTER, EXIT, FORWARD, OPERATION, SAVE, Ticker, size_of
from offplan._step.turn import is_trained_by_call
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._step.run import Session

# A model's first call may take a prompt and its second a token, through different code.
EARLY_CALLS = 2


def new_input_size(inputs: Any) -> int:
    """The bytes that a call is given to work on. Masks and caches are left out: they grow with every token, and the
    call's temporaries do not."""
    args, kwargs = inputs
    values = (*args, *(value for key, value in kwargs.items() if "mask" not in key))
    return sum(size_of(value) for value in values if isinstance(value, Tensor)) or size_of(inputs)


class CallTicker(Ticker):
    def __init__(
        self, engine: _native.Engine, device: Device, before_pass: Callable[[], None], session: Session
    ) -> None:
        super().__init__(engine, device, before_pass, session.tape)
        self.session = session
        self.calls: Counter[str] = Counter()  # Those that have ended, by their module.

    def gets_turn(self, module: nn.Module) -> bool:
        """Streaming a text and serving requests both generate on a thread of their own."""
        if self.session.about_to_train:
            return super().gets_turn(module)
        if self.turn.is_free():
            self.turn.take()
        return self.turn.is_mine()

    def count_call(self, name: str) -> None:
        self.calls[name] += 1
        if isinstance(self.device, Gpu) and self.calls[name] <= EARLY_CALLS:  # Its kernels have been loaded.
            self.call(self.device.measure_context, self.engine)


class Search(_private.DispatchMode):
    """Finds the weights that a call uses outside their own modules' calls."""

    supports_higher_order_operators = only_observes = True

    def __init__(self, ticker: CallRecorder) -> None:
        super().__init__()
        self.ticker = ticker

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch._dynamo, whose 80 MiB would count as the script's."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a function that is first compiled in this call would stay eager for good."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.ticker.search is self and not getattr(func, "is_view", False) and self.ticker.attends():
            self.ticker.found(self.ticker.buffers.find_all(leaves((args, list(kwargs.values())))))
        return func(*args, **kwargs)


class CallRecorder(CallTicker):
    def __init__(self, engine: _native.Engine, device: Device, session: Session) -> None:
        super().__init__(engine, device, session.before_pass, session)
        self.infers = True  # As far as anyone can tell yet.
        self.lines: list[str] = []
        self.search: Search | None = None
        self.searches: Counter[str] = Counter()
        self.follows_call = False  # This one looks like inference.
        self.place: tuple[int, int, str] = (0, ENTER, "")  # The latest tick's number within its call, kind and label.
        self.hidden_uses: dict[tuple[int, int, str], list[Buffer]] = {}

    def add_root(self, module: nn.Module) -> str | None:
        name = super().add_root(module)
        if name is not None and self.infers:
            self.lines += lines_of(module, name)
        return name

    def gets_turn(self, module: nn.Module) -> bool:
        """A script that updates its weights by hand gives no earlier sign of training than its first pass."""
        if self.session.about_to_train:
            return super().gets_turn(module)
        trains = is_trained_by_call(module)
        if super().gets_turn(module):
            self.turn.earned = trains
            return True
        starts = trains and not self.turn.earned and not self.is_under_way(module)
        return starts and self.turn.claim(module.parameters(), may_wait=True)

    def begin_call(self, module: nn.Module, inputs: object) -> Callable[[], None] | None:
        outermost = self.infers and not self.stack
        leave = super().begin_call(module, inputs)
        if outermost and self.infers and self.stack and self.attends():
            self.call(_native.note_call, self.engine, new_input_size(inputs))
            self.begin_search(module, self.stack[0])
        return leave

    def begin_search(self, module: nn.Module, name: str) -> None:
        """The first forward pass of ordinary training is left alone."""
        self.follows_call = not is_trained_by_call(module) or self.calls[name] > 0
        possible = not _private.has_compiled() and _private.current_dispatch_mode() is None
        if self.follows_call and self.searches[name] < EARLY_CALLS and possible:
            self.searches[name] += 1
            self.search = Search(self).__enter__()

    def found(self, buffers: list[Buffer]) -> None:
        weights = [buffer for buffer in buffers if buffer.kind == PARAMETER]
        with self.lock:
            self.engine.touch(weights)
        for weight in weights:
            if weight not in self.owned and weight not in self.hidden_uses.setdefault(self.place, []):
                self.hidden_uses[self.place].append(weight)

    def tick(self, kind: int, label: str, uses: Sequence[Buffer] = (), input_bytes: int = 0) -> None:
        if self.infers and kind in (FORWARD, ENTER, EXIT):
            starts_call = kind != EXIT and not self.stack
            self.place = (0, ENTER, label) if starts_call else (self.place[0] + 1, kind, label)
            uses = [*uses, *self.hidden_uses.get(self.place, ())]
        elif kind not in (SAVE, OPERATION):
            self.infers = False
        super().tick(kind, label, uses, input_bytes)

    def leave(self, name: str, depth: int) -> None:
        if not depth and self.search is not None:
            search, self.search = self.search, None
            if _private.current_dispatch_mode() is search:  # Under a mode of the script's own it only falls silent.
                search.__exit__(None, None, None)
        super().leave(name, depth)
        if not depth and self.infers:
            self.count_call(name)
            self.session.after_call(self, self.calls.total())
            if self.follows_call:
                self.operations.open()


class Streamer(CallTicker):
    """Runs a plan for inference."""

    def __init__(
        self, engine: _native.Engine, device: Device, session: Session, casts: list[tuple[str, str, str]]
    ) -> None:
        super().__init__(engine, device, lambda: None, session)
        self.models = self.planned = PlannedModels(engine.planned_model())
        self.narrow = NarrowWeights(self.buffers, self.models, casts) if casts else None
        if self.narrow is not None:  # A widened weight lasts until the next tick.
            self.silent = {kind: set() for kind in self.silent}
        self.input_bytes = 0

    def add_root(self, module: nn.Module) -> str | None:
        """The first model must be, hold or be part of one of the plan's. Any other is served on demand."""
        if not self.session.identified and self.models.is_root(module):
            if not self.planned.knows(module):
                self.session.identify(lines_of(module, ""))
            self.session.identified = True
        name = super().add_root(module)
        if name is not None:
            self.session.note_left_in_place(self, list(module.parameters()))
            _mapped.drop_absorbed_files()
        return name

    def begin_call(self, module: nn.Module, inputs: object) -> Callable[[], None] | None:
        if not self.stack:
            self.input_bytes = new_input_size(inputs)
        return super().begin_call(module, inputs)

    def tick(self, kind: int, label: str, uses: Sequence[Buffer] = (), input_bytes: int = 0) -> None:
        if kind in (FORWARD, ENTER) and not self.stack:
            kind, input_bytes = FORWARD, self.input_bytes
        if self.narrow is None:
            return super().tick(kind, label, uses, input_bytes)
        if kind == SAVE:  # The operation that saves is still using them.
            return super().tick(kind, label, self.narrow.in_place_of(uses))
        super().call(self.narrow.put_back)
        super().tick(kind, label, self.narrow.in_place_of(uses), input_bytes)
        return None if kind == OPERATION else super().call(self.narrow.widen, uses)  # That is outside any call.

    def leave(self, name: str, depth: int) -> None:
        super().leave(name, depth)
        if not depth:
            self.count_call(name)
            self.operations.open()

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        """Whatever else moves buffers must find each where the engine has left it."""
        if self.narrow is not None and self.narrow.widened and function != self.report:
            super().call(self.narrow.put_back)
        super().call(function, *arguments)


def new_ticker(engine: _native.Engine, device: Device, session: Session) -> Ticker:
    if session.budget is None:
        return CallRecorder(engine, device, session)
    casts = _native.inference_casts(engine)
    if casts is None:
        return Ticker(engine, device, session.before_pass, session.tape)
    return Streamer(engine, device, session, casts)


for _hook in (CallRecorder.leave, Streamer.leave, Search.__torch_dispatch__):
    _private.never_compile(_hook)
