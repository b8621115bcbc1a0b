"""What recording and running have in common: choosing the device, opening the engine, and ending steps."""

from __future__ import annotations

import atexit
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offplan import _native
from offplan._features.inference.calls import CallRecorder, new_ticker
from offplan._features.parallel import company as _ranks
from offplan._features.parallel.checkpoints import Parallel
from offplan._features.parallel.company import Rank
from offplan._features.recompute.tape import Tape
from offplan._memory import devices as _devices
from offplan._memory import reserve as _reserve
from offplan._memory import writes as _writes
from offplan._memory.buffers import PARAMETER, STATE
from offplan._memory.cpu import Cpu
from offplan._memory.devices import Budget, Device
from offplan._memory.gpu import Gpu, copy_to_host
from offplan._step.boundaries import Boundaries
from offplan._step.hooks import Hooks
from offplan._step.ticks import STEP, Ticker
from offplan._step.updates import Updater, parameters_of, state_of
from offplan._torch import allocator as _private_allocator
from offplan._torch import tensors as _private

# Extensions are loaded on first use, so within this many steps.
STEPS_TO_LOAD = 3


class Session(ABC):
    """Waits until the process turns out to train: a launcher's Python may import PyTorch too."""

    current: ClassVar[Session | None] = None
    tape: ClassVar[type[Tape]] = Tape

    def __init__(self, device_type: str | None, budget: Budget | None, claim: Callable[[bool], None]) -> None:
        if Session.current is not None:
            raise _native.Error("a plan is already in force in this process; close it before loading another")
        _private.probe()
        self.device_type, self.budget, self.claim = device_type, budget, claim
        # The heap must count the script's tensors from the start.
        self.device: Device | None = Cpu(budget) if device_type == "cpu" else None
        self.ticker: Ticker | None = None
        self.updater: Updater | None = None
        self.steps = 0
        self.updating = self.identified = self.about_to_train = False
        self.boundaries = Boundaries()
        self.left_in_place: Counter[str] = Counter()  # Bytes of parameters that cannot move, by the reason.
        self.rank: Rank | None = None
        self.hooks = Hooks(self)
        self.parallel = Parallel(self.hooks) if torch.distributed.is_available() else None
        Session.current = self
        atexit.register(self.at_exit)

    @abstractmethod
    def open_engine(self, device: Device) -> _native.Engine: ...

    @abstractmethod
    def identify(self, signature: list[str]) -> None:
        """Gets the description of the model, before its first update."""

    @abstractmethod
    def wrong_device(self, found: str) -> str:
        """The error for a model that trains on that device instead of `device_type`."""

    @abstractmethod
    def after_step(self) -> None: ...

    @abstractmethod
    def finish(self, ticker: Ticker) -> None:
        """The process is ending."""

    @abstractmethod
    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        """The process has turned out to be one of several."""

    def after_call(self, ticker: CallRecorder, calls: int) -> None:  # noqa: B027
        """In a recording, an outermost call has ended, and nothing has been trained yet."""

    def called_elsewhere(self, module: nn.Module) -> None:  # noqa: B027
        """A module is called, and no model is on the device yet."""

    def open_for(self, tensors: Iterable[Tensor], training: bool) -> Ticker | None:
        """A model is built on the CPU before it moves to a GPU, so where there may be one, CPU tensors decide only by
        being trained."""
        for tensor in tensors if self.ticker is None else ():
            kind = _devices.kind_of(tensor.device)
            decides = kind == "cuda" or (kind == "cpu" and training and tensor.requires_grad)
            if kind == self.device_type or (self.device_type is None and decides):
                self.open(self.device or (Gpu(tensor.device, self.budget) if kind == "cuda" else Cpu(self.budget)))
                self.device_type = kind
                break
        return self.ticker

    def open(self, device: Device) -> None:
        self.device = device
        self.ticker = ticker = new_ticker(self.open_engine(device), device, self)
        self.updater = Updater(ticker, lambda optimizer: self.introduce(ticker, parameters_of(optimizer)))
        if isinstance(device, Gpu):
            self.attach_gpu(device, ticker)
        if self.updater.host is not None:
            self.hooks.wrap(Optimizer, "load_state_dict", self.updater.host.load_state_dict)
        self.find_rank(ticker)
        self.claim(True)

    def attach_gpu(self, gpu: Gpu, ticker: Ticker) -> None:
        hooks = self.hooks
        for name in ("cpu", "to"):
            hooks.wrap(Tensor, name, hooks.through(partial(copy_to_host, ticker.buffers)))
        gpu.collect_less()
        gpu.keep_reserve(ticker.make_room_in_operation)
        if (reserve := gpu.reserve) is not None:
            hooks.wrap(*_private_allocator.SET_SETTINGS, hooks.instead(reserve.set_settings))
            hooks.wrap(*_private_allocator.SHARE_WITH_PROCESS, hooks.instead(reserve.share_with_process))
            hooks.wrap(*_private_allocator.ALLOCATE_RAW, hooks.instead(_reserve.allocate_raw))
            for place in _private_allocator.EMPTY_CACHE:
                hooks.wrap(*place, hooks.around(None, gpu.release_cache))

    def find_rank(self, ticker: Ticker) -> None:
        """A process that no launcher has numbered may build its model before it joins a process group."""
        if self.rank is None and (rank := _ranks.current()) is not None:
            self.rank = rank
            self.join_job(ticker, rank)

    def ticker_for(self, module: nn.Module) -> Ticker | None:
        if self.ticker is None:
            # Until then, a pass on the CPU may be one that a constructor makes to find a layer's size.
            trains = self.about_to_train and torch.is_grad_enabled()
            if self.open_for(module.parameters(), trains) is None:
                self.called_elsewhere(module)
        return self.ticker

    def take_in(self, parameters: Sequence[Tensor], keep: Sequence[Tensor]) -> None:
        ticker = self.open_for(parameters, training=False)
        if ticker is not None and ticker.attends():
            ticker.take_in(parameters, PARAMETER, keep)

    def take_in_optimizer(self, optimizer: Optimizer) -> None:
        self.about_to_train = True
        parameters = parameters_of(optimizer)
        self.take_in(parameters, ())
        if self.ticker is not None and self.ticker.attends():
            self.ticker.take_in([value for p in parameters for value in state_of(optimizer, p).values()], STATE)
            self.ticker.watch_saved_tensors()  # The model may be a function that calls no module.

    def before_pass(self) -> None:
        if self.ticker is not None and self.boundaries.before_pass(self.ticker.models):
            self.ticker.operations.close()
            self.end_step(self.ticker)

    def before_backward(self, *_: object) -> None:
        if self.ticker is None or _private.in_backward():
            return
        self.about_to_train = True
        self.ticker.claim_for_backward()
        if self.ticker.attends():
            self.ticker.operations.close()

    def after_backward(self, *_: object) -> None:
        ticker, self.about_to_train = self.ticker, True
        if ticker is not None and ticker.attends() and not ticker.stack and not _private.in_backward():
            self.boundaries.had_backward = True
            self.introduce(ticker, ())
            ticker.operations.open()

    def step(self, own_step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.updating:  # One optimizer's step calls another's.
            return self.step_aside(own_step, optimizer, args, kwargs)
        ticker = self.open_for(parameters_of(optimizer), training=True)
        if self.parallel is not None and self.parallel.creating_state:
            return self.parallel.create_state(own_step, optimizer, *args, **kwargs)
        if not self.steps and (ticker is None or not ticker.buffers.by_name):
            self.check_device(optimizer)
        if ticker is None or self.updater is None or not ticker.attends():
            return self.step_aside(own_step, optimizer, args, kwargs)
        try:
            self.updating = True
            result = self.updater.step(own_step, optimizer, args, kwargs)
        finally:
            self.updating = False
        if ticker.attached and not _private.in_backward():
            if self.boundaries.after_update(optimizer):
                self.end_step(ticker)
            ticker.operations.open()
        return result

    def step_aside(self, own_step: Callable[..., Any], optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.updater is not None:
            self.updater.stand_aside(optimizer)
        return own_step(optimizer, *args, **kwargs)

    def restore(self, ticker: Ticker) -> None:
        """Brings every tensor back to the device."""
        if ticker.pause is not None:
            ticker.pause.end()
        ticker.restored = True
        ticker.call(ticker.engine.restore)
        if self.updater is not None:
            self.updater.restore()

    def check_device(self, optimizer: Optimizer) -> None:
        found = {_devices.kind_of(parameter.device) for parameter in parameters_of(optimizer)}
        if self.device_type not in (None, *found):
            raise _native.Error(self.wrong_device(" and ".join(sorted(found))))

    def introduce(self, ticker: Ticker, trained: Sequence[Tensor]) -> None:
        """Identifies the model after the first backward pass or, if that called no module, before the first update."""
        if self.identified:
            return
        self.find_rank(ticker)
        parameters = [parameter for _, parameter in ticker.models.parameters()] or trained
        signature = ticker.models.signature(parameter for parameter in parameters if parameter.requires_grad)
        if not signature:
            return
        self.identify(signature)
        self.identified = True
        self.claim(False)
        self.note_left_in_place(ticker, parameters)

    def note_left_in_place(self, ticker: Ticker, parameters: Sequence[Tensor]) -> None:
        left: Counter[str] = Counter()
        for parameter in parameters:
            size = (
                0 if nn.parameter.is_lazy(parameter) else _private.local(parameter).numel() * parameter.element_size()
            )
            if size >= _native.MIN_BYTES and not ticker.adopt_parameter(parameter):
                left[ticker.buffers.obstacle(parameter) or "views of a small storage"] += size
        for reason, size in left.items():
            _devices.say(f"{_native.format_size(size)} of parameters stay in place: they are {reason}")
        self.left_in_place += left

    def end_step(self, ticker: Ticker) -> None:
        ticker.stack.clear()  # Ctrl-C can keep a module call from reporting its end.
        ticker.tape.close()
        ticker.kept.forget_dead()
        ticker.operations.norms.passes.clear()
        if self.parallel is not None:
            self.parallel.collectives.after_step()
        if self.steps < STEPS_TO_LOAD:
            _writes.watcher.catch_up()
        ticker.device.after_step(ticker.engine)
        ticker.tick(STEP, "")
        self.steps += 1
        self.after_step()

    def casts_cleared(self, *_: object) -> None:
        if self.ticker is not None:
            self.ticker.tape.casts.forget()

    def entering_autocast(self) -> None:
        if self.ticker is not None:
            self.ticker.tape.casts.entering_block()

    def detach(self) -> None:
        atexit.unregister(self.at_exit)
        self.hooks.detach()
        if self.ticker is not None:
            self.ticker.detach()
        Session.current = None

    def at_exit(self) -> None:
        """Tensors stay where they are, and their homes stay mapped, for whatever runs after this."""
        if self.ticker is None:
            return
        try:
            with self.ticker.lock:
                self.ticker.engine.drain()
                self.finish(self.ticker)
        except _native.Error as error:
            _devices.say(str(error))


def _leave_child_alone() -> None:
    """A forked child has the tensors but none of the engine's threads."""
    session = Session.current
    if session is not None:
        session.detach()


os.register_at_fork(after_in_child=_leave_child_alone)
