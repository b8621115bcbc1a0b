"""Carries out a plan's updates on the host.

Whatever the script can see happens inside the optimizer's `step`, on the thread that called it. So nothing is pending,
and it finds weights and state as it would without us, except that the state is on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _native
from offplan._features.host import kernels
from offplan._features.host.clip import Clipper
from offplan._features.host.copies import Loan
from offplan._features.host.early import EarlyKernels
from offplan._features.host.memory import Fence
from offplan._features.host.state import HostState, disguise
from offplan._features.host.survey import BY_KERNEL, BY_SLICE, way_for
from offplan._memory.buffers import Buffer
from offplan._memory.devices import say
from offplan._step.features import OPERATION, UPDATE, Call, Feature, Member, Result, Update
from offplan._step.forecast import Job
from offplan._step.optimizers import is_trained, members_of, step_on
from offplan._step.updates import Updater
from offplan._torch import patches
from offplan._torch.patches import Patches

MASTER_DTYPES = {"float32": torch.float32, "float64": torch.float64}


class HostUpdates(Updater, Feature):
    def __init__(self, updater: Updater, names: Sequence[str], master: str) -> None:
        super().__init__(updater.operations, updater.check)
        self.names, self.master = frozenset(names), MASTER_DTYPES.get(master)
        self.state = HostState(self.ticker.buffers)
        self.early = EarlyKernels(self.ticker, self.state)
        self.clipper = Clipper(self.operations, self.names, self.early)
        self.loans: dict[Tensor, Loan] = {}
        self.borrowers: list[Optimizer] = []
        self.fence = Fence()  # For the slices of one step, between which only PyTorch's own optimizer runs.
        self.busy = self.complained = False
        self.patches = Patches()
        self.patches.apply({patches.LOAD_OPTIMIZER: self.load_state_dict})
        say(
            f"this plan updates {len(names)} of the parameters on the host, so results are close to those of a plain "
            "run, but not bit-identical"
        )

    def performs(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Result | None:
        return self.clipper.performs(function, args, kwargs)

    def on_gradient(self, parameter: Tensor, buffer: Buffer) -> None:
        self.early.on_gradient(parameter, buffer)

    def before_call(self, call: Call) -> None:
        self.early.discard()

    def on_step_end(self) -> None:
        self.early.discard()
        self.early.score.end_step(self.ticker)

    def runs(self, update: Update) -> Result:
        try:
            self.busy, self.fence = True, Fence()
            return Result(self.step(update))
        finally:
            self.busy = False
            self.loans.clear()  # Any that are left could not be written back, and must not be later.
            if not self.in_force():
                self.on_restore()

    def on_foreign_update(self, optimizer: Optimizer) -> None:
        if self.loans:
            self.admit(optimizer)
        else:
            self.state.withdraw(optimizer, members_of(optimizer))

    def on_restore(self) -> None:
        """Within an update, the state waits for its end."""
        self.early.discard()
        for optimizer in () if self.busy else list(self.state.lodgings):
            self.state.withdraw(optimizer, members_of(optimizer))

    def close(self) -> None:
        self.early.discard()
        self.early.worker.shutdown()
        self.patches.close()

    def step_in_slices(self, update: Update) -> None:
        optimizer, jobs = update.optimizer, self.early.jobs_at(update)
        for label, members in self.slices(optimizer):
            on_device, by_kernel, by_copies = self.divide(optimizer, members)
            parameters = [parameter for _, parameter in on_device]
            self.ticker.tick(UPDATE, label, self.buffers(optimizer, parameters))
            self.state.withdraw(optimizer, on_device)
            if on_device or not members:
                step_on(update, on_device)
            self.adopt_state(optimizer, parameters)
            self.update(update, by_kernel, by_copies, jobs)

    def step_whole(self, update: Update) -> Any:
        try:
            if not self.takes_whole(update.optimizer):  # It may use its state before it calls its closure.
                self.state.withdraw(update.optimizer, members_of(update.optimizer))
            return super().step_whole(update)
        finally:
            self.give_back()

    def begin_whole(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self.give_back()
        return super().begin_whole(optimizer, closure)

    def tick_whole(self, optimizer: Optimizer, label: str) -> None:
        if self.takes_whole(optimizer):
            self.ticker.tick(UPDATE, label)
            self.borrow(optimizer, members_of(optimizer))
        else:
            self.on_foreign_update(optimizer)
            super().tick_whole(optimizer, label)

    def end_whole(self, optimizer: Optimizer) -> None:
        """The ticks that the optimizer's operations made when it ran on the device still carry the plan's actions."""
        borrowed = bool(self.loans)
        self.give_back()
        while borrowed and self.ticker.attends() and (label := _native.next_operation(self.ticker.engine)) is not None:
            self.ticker.tick(OPERATION, label)
        super().end_whole(optimizer)

    def adopt_state(self, optimizer: Optimizer, parameters: list[Tensor], steps: bool = True) -> None:
        super().adopt_state(optimizer, [p for p in parameters if not self.state.holds(optimizer, p)], steps)

    def in_force(self) -> bool:
        """A CUDA graph would replay the update without us."""
        return self.ticker.attached and not self.ticker.buffers.addresses_fixed

    def is_planned(self, parameter: Tensor) -> bool:
        buffer = self.ticker.buffers.find(parameter)
        return buffer is not None and buffer.name in self.names and self.in_force()

    def way(self, optimizer: Optimizer, member: Member, sliced: bool) -> int | None:
        way = way_for(optimizer, *member, sliced)
        if way is None and not self.complained:
            self.complained = True
            say(
                f"the host cannot run this {type(optimizer).__name__} as it could when the script was recorded, so the "
                "device does, which is slower; record the script again"
            )
        return way

    def divide(self, optimizer: Optimizer, members: Sequence[Member]) -> tuple[list[Member], ...]:
        """The parts of a slice that are for the device, for a kernel, and for copies."""
        parts: dict[int | None, list[Member]] = {None: [], BY_KERNEL: [], BY_SLICE: []}
        for member in members:
            parts[self.way(optimizer, member, True) if self.is_planned(member[1]) else None].append(member)
        return tuple(parts.values())

    def takes_whole(self, optimizer: Optimizer) -> bool:
        members = members_of(optimizer)
        if not any(self.is_planned(parameter) for _, parameter in members):
            return False
        return all(self.way(optimizer, member, False) is not None for member in members if is_trained(member[1]))

    def copies_dtype(self, parameter: Tensor) -> torch.dtype:
        widens = self.master is not None and self.master.itemsize > parameter.element_size()
        return self.master if widens and self.master is not None else parameter.dtype

    def update(
        self, update: Update, by_kernel: Sequence[Member], by_copies: Sequence[Member], jobs: dict[Buffer, Job]
    ) -> None:
        """The host's part of a slice."""
        optimizer = update.optimizer
        for group, parameter in by_kernel:
            with torch.no_grad():
                lodging = self.state.lodge(optimizer, parameter, parameter.dtype, torch.float32)
                if not self.early.commits(parameter, jobs, lodging):
                    kernels.update(self.ticker, self.fence, optimizer, group, parameter, lodging)
            disguise(optimizer.state.get(parameter), True)
        if not by_copies:
            return
        try:
            self.borrow(optimizer, by_copies, self.fence)
            step_on(update, by_copies)
            self.give_back(self.fence)
        finally:
            self.give_back(self.fence)

    def borrow(self, optimizer: Optimizer, members: Sequence[Member], fence: Fence | None = None) -> None:
        """Until `give_back`, the parameters, their gradients and their state are CPU tensors."""
        fence = fence or Fence()
        with torch.no_grad():
            for _, parameter in members:
                if is_trained(parameter) and parameter not in self.loans:
                    lodging = self.state.lodge(optimizer, parameter, parameter.dtype, self.copies_dtype(parameter))
                    self.loans[parameter] = Loan(self.ticker, parameter, lodging)
                    self.loans[parameter].begin(fence)
        self.admit(optimizer)

    def admit(self, optimizer: Optimizer) -> None:
        """Readies an optimizer, perhaps one that another calls, for the parameters that are on loan."""
        self.borrowers.append(optimizer)
        for parameter, loan in self.loans.items():
            self.state.lodge(optimizer, parameter, loan.own_weights.dtype, loan.dtype)
            disguise(optimizer.state.get(parameter), False)

    def give_back(self, fence: Fence | None = None) -> None:
        """Callers call it twice, the second time in `finally`, so that Ctrl-C cannot leave it half done."""
        fence = fence or Fence()
        with torch.no_grad():
            for loan in self.loans.values():
                loan.end()
            for parameter, loan in list(self.loans.items()):
                loan.write_back(fence)
                for optimizer in self.borrowers:
                    disguise(optimizer.state.get(parameter), True)
                del self.loans[parameter]
        self.borrowers.clear()

    def loading_dtype(self, optimizer: Optimizer, parameter: Tensor) -> torch.dtype:
        by_kernel = type(optimizer) in kernels.METHODS and parameter.dtype in kernels.DTYPES
        return torch.float32 if by_kernel else self.copies_dtype(parameter)

    def load_state_dict(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapping. Our hooks come between the script's, which see only tensors."""

        def load(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as hooks:
                if self.in_force():
                    hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self.state.park))
                    hooks.enter_context(optimizer.register_load_state_dict_post_hook(unpark, prepend=True))
                return original(optimizer, *args, **kwargs)

        def unpark(optimizer: Optimizer) -> None:
            self.state.unpark(optimizer, self.loading_dtype)

        return load
