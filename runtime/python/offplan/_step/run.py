"""One process's training, from the hooks to the ticks: when the device opens, and where updates and steps end."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offplan import _native, _torch
from offplan._memory import opening, writes
from offplan._memory.buffers import PARAMETER, STATE
from offplan._memory.devices import Budget, Device, kind_of, say
from offplan._memory.registry import Registry
from offplan._step.boundaries import Boundaries
from offplan._step.features import STEP, Feature, Features, Update
from offplan._step.operations import Operations
from offplan._step.optimizers import parameters_of, state_of
from offplan._step.ticks import Ticker
from offplan._step.updates import HiddenUpdates, Updater
from offplan._torch.patches import Patches

# Extensions are loaded on first use, so within this many steps.
STEPS_TO_LOAD = 3


class Run(ABC):
    """Waits until the process turns out to train: a launcher's Python may import PyTorch too."""

    operations: Operations  # Like the updater, it comes with the ticker.
    updater: Updater

    def __init__(self, device_type: str | None, budget: Budget | None) -> None:
        opening.prepare()
        self.device_type, self.budget = device_type, budget
        # The heap must count the script's tensors from the start.
        self.device = opening.device_at(torch.device("cpu"), budget) if device_type == "cpu" else None
        self.ticker: Ticker | None = None
        self.features, self.patches, self.boundaries = Features(), Patches(), Boundaries()
        self.steps = 0
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Those whose `step` has yet to be called.
        self.updating = self.identified = self.about_to_train = False
        self.diversion: Callable[[Update], Any] | None = None
        self.left_in_place: Counter[str] = Counter()  # Bytes of parameters that cannot move, by the reason.

    @abstractmethod
    def open_engine(self, device: Device) -> _native.Engine: ...

    @abstractmethod
    def opened(self, ticker: Ticker) -> None: ...

    @abstractmethod
    def identify(self, ticker: Ticker, describe: Callable[[], list[str]]) -> None:
        """Comes before the model's first update. `describe` gives its lines."""

    @abstractmethod
    def wrong_device(self, found: str) -> str:
        """The error for a model that trains on that device instead of `device_type`."""

    def after_step(self, ticker: Ticker) -> None:  # noqa: B027
        pass

    def called_elsewhere(self, module: nn.Module) -> None:  # noqa: B027
        """A module is called, and no model is on the device yet."""

    def open_for(self, tensors: Iterable[Tensor], training: bool) -> Ticker | None:
        """A model is built on the CPU before it moves to a GPU, so where there may be one, CPU tensors decide only by
        being trained."""
        for tensor in tensors if self.ticker is None else ():
            kind = kind_of(tensor.device)
            decides = kind == "cuda" or (kind == "cpu" and training and tensor.requires_grad)
            if kind == self.device_type or (self.device_type is None and decides):
                self.open(self.device or opening.device_at(tensor.device, self.budget))
                self.device_type = kind
                break
        return self.ticker

    def open(self, device: Device) -> None:
        self.device = device
        ticker = Ticker(Registry(self.open_engine(device), device), self.features, self.before_pass)
        self.operations = Operations(ticker)
        self.updater = Updater(self.operations, lambda optimizer: self.introduce(ticker, parameters_of(optimizer)))
        self.features.add(self.operations, self.operations.keepsakes, HiddenUpdates(self.updater, self.optimizers))
        self.ticker = ticker
        device.attach(self.patches, ticker.make_room_in_operation)
        self.opened(ticker)

    def ticker_for(self, module: nn.Module) -> Ticker | None:
        """Until the script is about to train, a pass on the CPU may be one that a constructor makes to find a size."""
        if self.open_for(_torch.weights(module), self.about_to_train and torch.is_grad_enabled()) is None:
            self.called_elsewhere(module)
        return self.ticker

    def take_in(self, parameters: Sequence[Tensor], keep: Sequence[Tensor]) -> None:
        ticker = self.open_for(parameters, training=False)
        if ticker is not None and ticker.attends():
            ticker.take_in(parameters, PARAMETER, keep)

    def take_in_optimizer(self, optimizer: Optimizer) -> None:
        self.about_to_train = self.boundaries.has_optimizer = True
        self.optimizers.add(optimizer)
        parameters = parameters_of(optimizer)
        self.take_in(parameters, ())
        if self.ticker is not None and self.ticker.attends():
            self.ticker.take_in([value for p in parameters for value in state_of(optimizer, p).values()], STATE)
            self.ticker.watch_saved_tensors()  # The model may be a function that calls no module.

    def before_pass(self) -> None:
        if self.ticker is not None and self.boundaries.before_pass(self.ticker.models, self.ticker.buffers.clock):
            self.operations.close()
            self.end_step(self.ticker)

    def before_backward(self, builds_graph: bool) -> None:
        if self.ticker is None or _torch.in_backward():
            return
        self.about_to_train = True
        self.ticker.claim_for_backward()
        if self.ticker.attends():
            self.operations.close()
            self.features.tell(Feature.before_backward)
            self.ticker.before_backward(builds_graph)

    def after_backward(self) -> None:
        ticker, self.about_to_train = self.ticker, True
        if ticker is not None and ticker.attends() and not ticker.stack and not _torch.in_backward():
            self.boundaries.had_backward = True
            ticker.watch_saved_tensors()
            self.introduce(ticker, ())
            self.operations.open()

    @contextmanager
    def diverting_updates(self, handler: Callable[[Update], Any]) -> Iterator[None]:
        """For steps of an optimizer that are none of the training's."""
        try:
            self.diversion = handler
            yield
        finally:
            self.diversion = None

    def step(self, update: Update) -> Any:
        optimizer = update.optimizer  # If another is at work, it has called this one.
        self.optimizers.discard(optimizer)
        ticker = None if self.updating else self.open_for(parameters_of(optimizer), training=True)
        trains = not self.updating and self.diversion is None
        if trains and not self.steps and (ticker is None or not ticker.buffers.by_name):
            self.check_device(optimizer)
        if ticker is not None:
            ticker.end_pause()
        if ticker is None or not trains or not ticker.attends():
            self.features.tell(Feature.on_foreign_update, optimizer)
            return (self.diversion or Update.run)(update)
        try:
            self.updating = True
            taken = self.features.tell(Feature.runs, update)
            result = self.updater.step(update) if taken is None else taken.value
        finally:
            self.updating = False
        if ticker.attached and not _torch.in_backward():
            if self.boundaries.after_update(optimizer):
                self.end_step(ticker)
            self.operations.open()
        return result

    def check_device(self, optimizer: Optimizer) -> None:
        found = {kind_of(parameter.device) for parameter in parameters_of(optimizer)}
        if self.device_type not in (None, *found):
            raise _native.Error(self.wrong_device(" and ".join(sorted(found))))

    def introduce(self, ticker: Ticker, trained: Sequence[Tensor]) -> None:
        """Identifies the model after the first backward pass or, if that called no module, before the first update."""
        parameters = [] if self.identified else [parameter for _, parameter in ticker.models.parameters()] or trained
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if trainable:
            self.identify(ticker, lambda: ticker.models.signature(trainable))
            self.vouch_for_model()
            self.note_left_in_place(ticker, parameters)

    def vouch_for_model(self) -> None:
        self.identified = True

    def note_left_in_place(self, ticker: Ticker, parameters: Sequence[Tensor]) -> None:
        left: Counter[str] = Counter()
        for parameter in parameters:
            size = 0 if nn.parameter.is_lazy(parameter) else _torch.local(parameter).numel() * parameter.element_size()
            if size >= _native.MIN_BYTES and not ticker.adopt_parameter(parameter):
                left[ticker.buffers.obstacle(parameter) or "views of a small storage"] += size
        for reason, size in left.items():
            say(f"{_native.format_size(size)} of parameters stay in place: they are {reason}")
        self.left_in_place += left

    def end_step(self, ticker: Ticker) -> None:
        ticker.stack.clear()  # Ctrl-C can keep a module call from reporting its end.
        self.features.tell(Feature.on_step_end)
        _native.forget_numbers()
        if ticker.roster is not None:
            ticker.roster.after_step()
        if self.steps < STEPS_TO_LOAD:
            writes.watcher.catch_up()
        ticker.device.after_step(ticker.engine)
        ticker.tick(STEP, "")
        self.steps, self.boundaries.began = self.steps + 1, ticker.buffers.clock
        self.after_step(ticker)

    def detach(self) -> None:
        self.patches.close()
        if self.ticker is not None:
            self.ticker.detach()
        self.features.remove(*self.features.all)
