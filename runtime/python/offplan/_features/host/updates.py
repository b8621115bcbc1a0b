"""Updates on the host: which parameters can have them, and carrying them out under a plan.

Everything happens inside the optimizer's `step`, on the thread that called it. So nothing is ever pending, and the
script finds weights and state as it would without us, except that the state is on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _native
from offplan._features.host import kernels as _host_kernels
from offplan._features.host import memory as _host_memory
from offplan._features.host.clip import ClipFinder, Clipper
from offplan._features.host.copies import Loan
from offplan._features.host.memory import Fence
from offplan._features.host.state import Group, HostState, Member, disguise, members_of
from offplan._memory import devices as _devices
from offplan._step.ticks import Ticker

# off_host_way.
BY_KERNEL, BY_SLICE, BY_WHOLE = range(3)

# An optimizer without a kernel makes several passes over memory, and works on copies. bench/host_update.py measures
# this for PyTorch's unfused AdamW.
COPIES_SLOWDOWN = 10

MASTER_DTYPES = {"float32": torch.float32, "float64": torch.float64}
DTYPES = (*_host_kernels.DTYPES, torch.float64)


def way_for(optimizer: Optimizer, group: Group, parameter: Tensor, sliced: bool) -> int | None:
    """How the host can update a parameter, if at all."""
    tensors = [parameter] if parameter.grad is None else [parameter, parameter.grad]
    if group.get("differentiable") or not all(_host_memory.is_regular(t) and t.dtype in DTYPES for t in tensors):
        return None
    if type(optimizer).__name__ == "Muon":  # It multiplies matrices, so the kernel's speed says nothing about it.
        return None
    if sliced and _host_kernels.has_kernel(optimizer, group, parameter):
        return BY_KERNEL
    # Copies would meet tensors that stay on the device. And DistributedDataParallel would lose its hooks, which hang on
    # a node that PyTorch drops when a parameter changes its device.
    on_device = any(isinstance(value, Tensor) and not value.is_cpu for value in group.values())
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if on_device or distributed or group.get("capturable") or hasattr(optimizer, "found_inf"):
        return None
    return BY_SLICE if sliced else BY_WHOLE


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


class Survey:
    """Notes, during a recording on a GPU, what the host could update. The latest step counts."""

    def __init__(self, ticker: Ticker) -> None:
        self.buffers = ticker.buffers
        self.found: dict[str, tuple[str, int, int, bool]] = {}
        ticker.operations.perform = self.clips = ClipFinder(ticker)

    def fills_storage(self, tensor: Tensor | None) -> bool:
        buffer = self.buffers.find(tensor)
        return tensor is not None and buffer is not None and buffer.size == tensor.nbytes

    def note(self, optimizer: Optimizer, label: str, members: Sequence[Member], sliced: bool) -> None:
        """One tick's parameters are offered together, or not at all. In a slice, the small ones stay on the device."""
        ways = {p: way_for(optimizer, group, p, sliced) for group, p in members if is_trained(p)}
        names = {
            p: buffer.name for p in ways if (buffer := self.buffers.find(p)) and buffer.name and p.grad is not None
        }
        possible = all(ways[p] is not None for p in (names if sliced else ways))
        possible = possible and all(self.fills_storage(p) and self.fills_storage(p.grad) for p in names)
        for parameter, name in names.items():
            way = ways[parameter]
            if possible and way is not None:
                self.found[name] = label, way, parameter.element_size(), self.clips.clipped.pop(name, False)
            else:
                self.found.pop(name, None)

    def candidates(self) -> dict[str, tuple[object, ...]]:
        try:
            speed = _native.host_calibrate(torch.get_num_threads()) if self.found else 0
        except _native.Error:  # The recording is worth keeping without them.
            return {}
        return {
            name: (label, way, size, speed if way == BY_KERNEL else speed / COPIES_SLOWDOWN, clipped)
            for name, (label, way, size, clipped) in self.found.items()
        }


class HostUpdates:
    def __init__(self, ticker: Ticker, names: Sequence[str], master: str) -> None:
        self.ticker, self.names, self.master = ticker, frozenset(names), MASTER_DTYPES.get(master)
        self.state = HostState(ticker.buffers)
        self.loans: dict[Tensor, Loan] = {}
        self.borrowers: list[Optimizer] = []
        self.fence = Fence()  # For the slices of one step, between which only PyTorch's own optimizer runs.
        self.busy = self.complained = False
        ticker.operations.perform = Clipper(ticker, self.names)
        _devices.say(
            f"this plan updates {len(names)} of the parameters on the host, so results are close to those of a plain "
            "run, but not bit-identical"
        )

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
            _devices.say(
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

    def takes_whole(self, optimizer: Optimizer, members: Sequence[Member]) -> bool:
        if not any(self.is_planned(parameter) for _, parameter in members):
            return False
        return all(self.way(optimizer, member, False) is not None for member in members if is_trained(member[1]))

    def copies_dtype(self, parameter: Tensor) -> torch.dtype:
        widens = self.master is not None and self.master.itemsize > parameter.element_size()
        return self.master if widens and self.master is not None else parameter.dtype

    def update(
        self, optimizer: Optimizer, by_kernel: Sequence[Member], by_copies: Sequence[Member], step: Callable[[], None]
    ) -> None:
        """The host's part of a slice. `step` is the optimizer's own, on `by_copies`."""
        for group, parameter in by_kernel:
            with torch.no_grad():
                lodging = self.state.lodge(optimizer, parameter, parameter.dtype, torch.float32)
                _host_kernels.update(self.ticker, self.fence, optimizer, group, parameter, lodging)
            disguise(optimizer.state.get(parameter), True)
        if not by_copies:
            return
        try:
            self.borrow(optimizer, by_copies, self.fence)
            step()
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

    def end_whole(self) -> None:
        """The ticks that the optimizer's operations made when it ran on the device still carry the plan's actions."""
        borrowed = bool(self.loans)
        self.give_back()
        while borrowed and self.ticker.attends() and (label := _native.next_operation(self.ticker.engine)) is not None:
            self.ticker.operation(label, ())

    def run(self, step: Callable[[], Any]) -> Any:
        """Surrounds an optimizer's whole step."""
        try:
            self.busy, self.fence = True, Fence()
            return step()
        finally:
            self.busy = False
            self.loans.clear()  # Any that are left could not be written back, and must not be later.
            if not self.in_force():
                self.withdraw_everything()

    def stand_aside(self, optimizer: Optimizer) -> None:
        """Comes before a step that is not ours to run: one that another optimizer calls, or one on another thread."""
        if self.loans:
            self.admit(optimizer)
        else:
            self.state.withdraw(optimizer, members_of(optimizer))

    def withdraw_everything(self) -> None:
        """Within an update, that waits for its end."""
        for optimizer in () if self.busy else list(self.state.lodgings):
            self.state.withdraw(optimizer, members_of(optimizer))

    def loading_dtype(self, optimizer: Optimizer, parameter: Tensor) -> torch.dtype:
        by_kernel = type(optimizer) in _host_kernels.METHODS and parameter.dtype in _host_kernels.DTYPES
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
