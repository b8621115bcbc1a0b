"""Runs the script's own optimizer so that only a few parameters' state need be on the device at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _native
from offplan._features.host.state import Member, members_of
from offplan._features.host.updates import HostUpdates, Survey, is_trained
from offplan._memory import writes as _writes
from offplan._memory.buffers import GRADIENT, STATE, Buffer
from offplan._step.operations import is_dense, owner
from offplan._step.ticks import UPDATE, Ticker
from offplan._torch import parallel as _private_parallel
from offplan._torch import tensors as _private

# These treat each parameter on its own, and are called once for each slice of the parameters. Any other class, a
# subclass included, may compute a norm over all of them or count its calls, and is called once.
TORCH_NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
INDEPENDENT = {getattr(torch.optim, name, None) for name in TORCH_NAMES.split()}
# These reduce over a parameter's rows, which for a distributed one takes collectives.
REDUCING = {getattr(torch.optim, name, None) for name in ("Adafactor", "Muon")}

# Slices share a call where the plan has room. Each tick names the buffers of all that wait, so they are few.
MOST_JOINED = 16

Step = Callable[..., Any]


class Slice(NamedTuple):
    members: list[Member]
    tensors: list[Any]
    buffers: list[Buffer]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[Any, Any]:
    state = optimizer.state.get(parameter)
    return state if isinstance(state, dict) else {}


def tensors_of(optimizer: Optimizer, parameters: list[Tensor]) -> list[Any]:
    return [tensor for p in parameters for tensor in (p, p.grad, *state_of(optimizer, p).values())]


def changed_by(optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[Any]:
    """What a step is taken to write, whether or not a mark says so."""
    return [tensor for p in parameters if is_trained(p) for tensor in (p, *state_of(optimizer, p).values())]


def can_slice(optimizer: Optimizer) -> bool:
    """One irregular tensor on a GPU sends all the others through slower kernels, which round differently."""
    if type(optimizer) not in INDEPENDENT or optimizer.defaults.get("differentiable"):
        return False
    parameters = parameters_of(optimizer)
    if type(optimizer) in REDUCING and any(map(_private_parallel.is_distributed, parameters)):
        return False
    return all(not p.is_cuda or (p.layout == torch.strided and is_dense(p)) for p in map(_private.local, parameters))


@contextmanager
def keeping_groups(optimizer: Optimizer) -> Iterator[list[Member]]:
    """Gives the members, and in the end puts the groups' own lists back."""
    groups, members = optimizer.param_groups, members_of(optimizer)
    lists = [group["params"] for group in groups]
    try:
        yield members
    finally:
        for group, whole in zip(groups, lists, strict=True):
            group["params"] = whole


def step_on(own_step: Step, optimizer: Optimizer, members: Iterable[Member]) -> None:
    """Only while `keeping_groups`."""
    for group in optimizer.param_groups:
        group["params"] = []
    for group, parameter in members:
        group["params"].append(parameter)
    _writes.assume(map(_private.local, changed_by(optimizer, parameters_of(optimizer))))
    own_step(optimizer)


class Updater:
    def __init__(self, ticker: Ticker, check: Callable[[Optimizer], None]) -> None:
        """`check` runs between any closure and the update."""
        self.ticker, self.check = ticker, check
        self.survey = Survey(ticker) if ticker.device.gpu >= 0 and ticker.device.budget is None else None
        names, master = _native.host_plan(ticker.engine)
        self.host = HostUpdates(ticker, names, master) if names else None

    def step(self, own_step: Step, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Calls `own_step`, the class's step without its hooks."""
        step = partial(self._step, own_step, optimizer, args, kwargs)
        return step() if self.host is None else self.host.run(step)

    def create_state(self, own_step: Step, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Takes a step that is none of the training's. It keeps the limit without ticks, so no plan knows it."""
        self.stand_aside(optimizer)
        if any((*args, *kwargs.values())) or not can_slice(optimizer):
            return own_step(optimizer, *args, **kwargs)
        ticker = self.ticker
        with keeping_groups(optimizer) as members:
            for part in ticker.slices([parameter for _, parameter in members]):
                parameters = [parameter for _, parameter in members[part]]
                buffers = self._buffers(optimizer, parameters)
                ticker.call(_native.bring_in, ticker.engine, buffers, 2 * sum(buffer.size for buffer in buffers))
                step_on(own_step, optimizer, members[part])
                ticker.take_in([value for p in parameters for value in state_of(optimizer, p).values()], STATE)
        return None

    def stand_aside(self, optimizer: Optimizer) -> None:
        """The optimizer is about to step without us."""
        if self.host is not None:
            self.host.stand_aside(optimizer)

    def restore(self) -> None:
        """Brings back the state that updates on the host keep there."""
        if self.host is not None:
            self.host.withdraw_everything()

    def host_candidates(self) -> dict[str, tuple[object, ...]]:
        return {} if self.survey is None else self.survey.candidates()

    def _step(self, own_step: Step, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self.ticker.operations.close()
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"closure"} or not can_slice(optimizer):
            return self._step_whole(own_step, optimizer, args, kwargs)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._prepare(optimizer)
        self._step_in_slices(own_step, optimizer)
        return loss

    def _step_in_slices(self, own_step: Step, optimizer: Optimizer) -> None:
        with keeping_groups(optimizer) as members:
            run: list[Slice] = []
            for part in self.ticker.slices([parameter for _, parameter in members]):
                label = self._label([parameter for _, parameter in members[part]])
                used = [member for member in members[part] if member[1].grad is not None]
                if self.survey is not None:
                    self.survey.note(optimizer, label, used, sliced=True)
                if self.host is not None:
                    self._step_with_host(self.host, own_step, optimizer, label, used)
                    continue
                if run and (len(run) == MOST_JOINED or not self.ticker.engine.may_overlap(UPDATE, label, len(run))):
                    self._step_run(own_step, optimizer, run)
                    run = []
                tensors = tensors_of(optimizer, [parameter for _, parameter in used])
                run.append(Slice(used, tensors, self.ticker.buffers.find_all(tensors)))
                self.ticker.tick(UPDATE, label, [buffer for joined in run for buffer in joined.buffers])
            if run:
                self._step_run(own_step, optimizer, run)

    def _step_run(self, own_step: Step, optimizer: Optimizer, run: list[Slice]) -> None:
        members = [member for joined in run for member in joined.members]
        parameters = [parameter for _, parameter in members]
        step_on(own_step, optimizer, members)
        before = [id(tensor) for joined in run for tensor in joined.tensors]
        if before != list(map(id, tensors_of(optimizer, parameters))):
            self._adopt_state(optimizer, parameters)

    def _step_with_host(
        self, host: HostUpdates, own_step: Step, optimizer: Optimizer, label: str, members: list[Member]
    ) -> None:
        on_device, by_kernel, by_copies = host.divide(optimizer, members)
        parameters = [parameter for _, parameter in on_device]
        self.ticker.tick(UPDATE, label, self._buffers(optimizer, parameters))
        host.state.withdraw(optimizer, on_device)
        if on_device or not members:
            step_on(own_step, optimizer, on_device)
        self._adopt_state(optimizer, parameters)
        host.update(optimizer, by_kernel, by_copies, partial(step_on, own_step, optimizer, by_copies))

    def _step_whole(self, own_step: Step, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Each operation of the optimizer ticks. Where that cannot be had, all its tensors are brought in."""
        ticker, host = self.ticker, self.host

        def begin(closure: Callable[[], Any] = lambda: None) -> Any:
            if host is not None:
                host.give_back()
            loss = closure()
            self._begin_whole(optimizer)
            return loss

        try:
            if host is not None and not host.takes_whole(optimizer, members_of(optimizer)):
                host.state.withdraw(
                    optimizer, members_of(optimizer)
                )  # It may use its state before it calls its closure.
            if args and callable(args[0]):
                args = (partial(begin, args[0]), *args[1:])
            elif callable(kwargs.get("closure")):
                kwargs = {**kwargs, "closure": partial(begin, kwargs["closure"])}
            else:
                begin()
            result = own_step(optimizer, *args, **kwargs)
            if host is not None:
                host.end_whole()
        finally:
            ticker.operations.on_leaving, ticker.operations.given = None, set()
            while ticker.operations.unchanged:  # No operation has shown when they were written.
                ticker.operations.unchanged.pop().will_write()
            ticker.operations.close()
            if host is not None:
                host.give_back()
        self._adopt_state(optimizer, parameters_of(optimizer))
        return result

    def _begin_whole(self, optimizer: Optimizer) -> None:
        ticker, host, members, parameters = self.ticker, self.host, members_of(optimizer), parameters_of(optimizer)

        def adopt_state(by_name: dict[str | None, Tensor], operands: list[Buffer]) -> None:
            self._adopt_state(optimizer, [by_name[name] for name in map(owner, operands) if name in by_name])

        self._prepare(optimizer)
        label = self._label(parameters)
        if self.survey is not None:
            self.survey.note(optimizer, label, members, sliced=False)
        if host is not None and host.takes_whole(optimizer, members):
            ticker.tick(UPDATE, label)
            host.borrow(optimizer, members)
            return
        self.stand_aside(optimizer)
        ticker.tick(UPDATE, label, [] if ticker.operations.possible() else self._buffers(optimizer, parameters))
        ticker.operations.given = set(ticker.buffers.find_all(changed_by(optimizer, parameters)))
        ticker.operations.unchanged = set(ticker.operations.given)
        ticker.operations.on_leaving = partial(adopt_state, {self._name(p): p for p in parameters})
        ticker.operations.open()

    def _name(self, parameter: Tensor) -> str | None:
        buffer = self.ticker.buffers.find(parameter)
        return None if buffer is None else buffer.name

    def _label(self, parameters: list[Tensor]) -> str:
        return next(filter(None, map(self._name, parameters)), "")

    def _buffers(self, optimizer: Optimizer, parameters: list[Tensor]) -> list[Buffer]:
        return self.ticker.buffers.find_all(tensors_of(optimizer, parameters))

    def _prepare(self, optimizer: Optimizer) -> None:
        ticker, parameters = self.ticker, parameters_of(optimizer)
        ticker.operations.close()
        self.check(optimizer)
        ticker.adopt_parameters(parameters)
        parameters = [parameter for parameter in parameters if ticker.buffers.find(parameter) is not None]
        loose_names = ticker.buffers.free_loose_names()
        for parameter in parameters:
            if self._name(parameter) is None:
                ticker.adopt_parameter(parameter, next(loose_names))
            gradient = ticker.buffers.find(parameter.grad)
            if gradient is None or gradient.name is None or ticker.buffers.deaths:
                ticker.adopt(parameter.grad, GRADIENT, self._name(parameter))
        self._adopt_state(optimizer, parameters)

    def _adopt_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            on_host = self.host is not None and self.host.state.holds(optimizer, parameter)
            name = None if on_host else self._name(parameter)
            for key, value in state_of(optimizer, parameter).items() if name is not None else ():
                buffer = self.ticker.buffers.find(value)
                if buffer is None and (not isinstance(value, Tensor) or _private.is_small(value)):
                    continue
                if buffer is None or buffer.name is None or self.ticker.buffers.deaths:
                    buffer = self.ticker.adopt(value, STATE, f"{name}:{key}")
                # An unknown optimizer may hand it to a kernel of its own, and a DTensor cannot hold a CPU tensor.
                if buffer is not None:
                    buffer.exposed = type(optimizer) not in INDEPENDENT or _private_parallel.is_distributed(value)
