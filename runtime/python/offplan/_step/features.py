"""The one interface through which a feature takes part in a run."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from offplan._memory.buffers import Buffer

# offrt_tick_kind.
FORWARD, ENTER, EXIT, SAVE, UNPACK, ACCUMULATE, GRADIENT_READY, UPDATE, STEP, OPERATION = KINDS = range(10)

Report = Callable[[int, str, Sequence[Buffer], int], None]
Member = tuple[dict[str, Any], Tensor]  # A parameter, after its group.
P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Call:
    """An outermost module call. Until its tick, a feature may change what that will say."""

    module: nn.Module
    name: str
    inputs: Any  # The positional arguments, and those with keywords.
    with_gradients: bool
    kind: int
    input_bytes: int


class Update(NamedTuple):
    """A call of an optimizer. `own_step` is its class's step, without the hooks."""

    own_step: Callable[..., Any]
    optimizer: Optimizer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.own_step(self.optimizer, *self.args, **self.kwargs)


class Result(NamedTuple):
    """Of work that a feature has taken over."""

    value: Any


class Feature:
    """Overrides the events that it needs, and costs nothing at the others. It owns its state, and acts through the
    methods of the ticker. Where an event returns something, the first feature that does not answer None decides."""

    # ---- Passes ----

    def gives_turn(self, module: nn.Module) -> bool | None:
        """Whether this thread, which is about to make an outermost call, is the one that ticks."""

    def serves(self, module: nn.Module) -> bool | None:
        """While the ticker is paused: whether the feature has seen to this call, which then does not tick."""

    def on_root(self, module: nn.Module, name: str) -> None:
        """A model is called for the first time."""

    def ahead_of_call(self, call: Call) -> None:
        """The plan in force may still change, and with it the features that hear of the call."""

    def before_call(self, call: Call) -> None: ...

    def on_call(self, call: Call) -> None:
        """It has ticked."""

    def on_entry(self, module: nn.Module) -> None:
        """A call within another, or within backward, has ticked."""

    def ticks_within(self, module: nn.Module) -> bool | None:
        """Whether a compiled module's code will report what it uses."""

    def on_compiled_call(self) -> None:
        """Compiled code is about to run, and no mode will see what it does."""

    def on_return(self) -> None:
        """A call that is within no other is about to tick for its end."""

    def after_call(self, name: str) -> None: ...

    def on_save(self, tensor: Tensor, fresh: Buffer | None) -> None:
        """Comes before the tick, like the next. `fresh` is the tensor's buffer, if that is new."""

    def before_backward(self) -> None:
        """The script calls it, outside any other."""

    def on_unpack(self, buffer: Buffer) -> None: ...

    def on_handover(self, saved: Sequence[Any]) -> None:
        """Compiled code has been given all that it saved, with no tick."""

    def on_gradient(self, parameter: Tensor, buffer: Buffer) -> None:
        """A parameter's gradient is ready, and has ticked."""

    def after_accumulation(self, parameter: Tensor) -> None:
        """Follows that, also if a hook of the script's has taken the gradient."""

    # ---- Updates ----

    def performs(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
        """An operation outside modules, before it ticks."""

    def runs(self, update: Update) -> Result | None:
        """An update of the training."""

    def has_updated(self, update: Update) -> Container[int] | None:
        """An update in slices is about to begin. Gives the ids of the parameters that it is to leave out."""

    def on_slice(self, optimizer: Optimizer, label: str, members: Sequence[Member], sliced: bool) -> None:
        """These are about to be updated under one tick."""

    def on_foreign_update(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step without ticks: within another's step, say, or on another thread."""

    def on_step_end(self) -> None: ...

    # ---- The engine ----

    def around_tick(self, report: Report, kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
        """Must call `report`. While any feature listens to this, no tick is left out."""

    def before_moves(self) -> None:
        """Buffers may be about to move other than at a tick."""

    def on_resume(self) -> None:
        """The ticker is paused, and is needed."""

    def on_capture(self, begins: bool) -> None:
        """Of a CUDA graph, while the ticker is paused."""

    def on_restore(self) -> None:
        """The plan is about to lose its force."""

    def close(self) -> None: ...


EVENTS = [name for name in vars(Feature) if not name.startswith("_")]


class Features:
    """Has, under each event's name, the methods that listen to it. The extension reads those."""

    around_tick: tuple[Callable[..., None], ...]

    def __init__(self) -> None:
        self.keep([])

    def keep(self, features: list[Feature]) -> None:
        self.all = features
        for event in EVENTS:
            listeners = (one for one in features if getattr(type(one), event) is not getattr(Feature, event))
            setattr(self, event, tuple(getattr(listener, event) for listener in listeners))

    def add(self, *features: Feature) -> None:
        self.keep([*self.all, *features])

    def remove(self, *features: Feature) -> None:
        self.keep([feature for feature in self.all if feature not in features])
        for feature in features:
            feature.close()

    def tell(self, event: Callable[Concatenate[Feature, P], T | None], *args: P.args, **kwargs: P.kwargs) -> T | None:
        for listener in getattr(self, event.__name__):
            answer: T | None = listener(*args, **kwargs)
            if answer is not None:
                return answer
        return None
