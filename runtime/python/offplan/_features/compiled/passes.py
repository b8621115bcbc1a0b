"""One run of a wrapper. Each launch is a tick that uses what the kernel is given."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from offplan import _native, _torch
from offplan._memory import reads, writes
from offplan._memory.buffers import ACTIVATION, GRADIENT
from offplan._step.features import ENTER, EXIT, SAVE, UNPACK
from offplan._step.operations import Operations

# Ends the labels of these ticks.
SUFFIX = " compiled>"


class Pass:
    """It is all that a wrapper gets while nothing ticks."""

    def before(self, index: int, *values: Any) -> None: ...

    def arguments(self, are_read: tuple[bool, ...], *values: Any) -> Any:
        return values

    def after(self, index: int, finished: dict[int, Any]) -> None:
        """`finished` has the outputs that no later kernel touches, by their positions."""

    def end(self) -> None: ...


class Ticking(Pass):
    kind: int

    def __init__(self, operations: Operations, held: list[_native.Saved]) -> None:
        """`held` keeps activations alive as buffers while only the wrapper has them."""
        self.operations, self.ticker, self.held = operations, operations.ticker, held
        self.prefix = f"{self.ticker.stack[-1] if self.ticker.stack else ''}.<"
        self.uses: list[Any] = []

    def label(self, index: int) -> str:
        return f"{self.prefix}{index}{SUFFIX}"

    def before(self, index: int, *values: Any) -> None:
        self.uses = self.ticker.buffers.find_all(_torch.leaves(values))
        self.ticker.tick(self.kind, self.label(index), self.uses)

    def arguments(self, are_read: tuple[bool, ...], *values: Any) -> Any:
        """Kernels ask for writable pointers to everything, so what they only read is handed over without its mark."""
        if not any(map(reads.is_marked, values)):
            return values
        written = [value for value, is_read in zip(values, are_read, strict=False) if not is_read]
        writes.assume([*written, *values[len(are_read) :]])
        with _torch.unseen():
            return reads.unmarked(values)

    def hold(self, tensor: object, index: int) -> _native.Saved | None:
        """Makes an activation of it."""
        ticker = self.ticker
        if not _torch.storage_key(tensor) or not isinstance(tensor, Tensor) or _torch.is_small(tensor):
            return None
        buffer = None if ticker.buffers.find(tensor) else ticker.adopt(tensor, ACTIVATION)
        if buffer is None:
            return None
        buffer.idle_from, buffer.exposed = 0, True
        with _torch.unseen():
            self.held.append(saved := _native.Saved(tensor))
        saved.attach(buffer)
        ticker.tick(SAVE, self.label(index))
        return saved


class Forward(Ticking):
    """Most of what it returns is saved for backward, and can leave as soon as it is finished."""

    kind = SAVE

    def __init__(self, operations: Operations, held: list[_native.Saved]) -> None:
        super().__init__(operations, held)
        self.saves = _torch.is_saving_through(self.ticker.pack)

    def after(self, index: int, finished: dict[int, Any]) -> None:
        for tensor in finished.values() if self.saves else ():
            self.hold(tensor, index)

    def end(self) -> None:
        self.ticker.compiled_node = _torch.forward_node() if self.saves else -1


def match(are_given: list[bool], receivers: list[Any]) -> dict[int, Any]:
    """By the positions of a backward pass's outputs. Sizes are inputs too, but have no place among autograd's edges.
    A wrong guess costs only time."""
    given, taking = [at for at, is_given in enumerate(are_given) if is_given], [r for r in receivers if r is not None]
    if len(given) == len(taking):
        return dict(zip(given, taking, strict=True))
    return dict(enumerate(receivers, len(are_given) - len(receivers)))


class Backward(Ticking):
    """Autograd gets all gradients at the end, but each can leave as soon as it is finished."""

    kind = UNPACK

    def __init__(self, operations: Operations, held: list[_native.Saved], are_given: list[bool]) -> None:
        super().__init__(operations, held)
        self.saved = {saved.buffer: saved for saved in held}
        held.clear()
        for buffer in self.saved:
            buffer.idle_from = 0
        self.receivers = match(are_given, _torch.receivers())
        self.addends: dict[int, _native.Saved] = {}  # By the identity of their parameter.

    def after(self, index: int, finished: dict[int, Any]) -> None:
        """A saved tensor is over once the wrapper has freed it, or has made an output of its memory."""
        outputs = self.ticker.buffers.find_all(finished.values())
        for buffer in self.uses:
            if buffer in self.saved and (buffer in outputs or _torch.tensor_count(buffer.key) <= buffer.saver_count):
                del self.saved[buffer]
        self.ticker.call(self.ticker.buffers.bury)
        for position, tensor in finished.items():
            self.hand_over(tensor, self.receivers.get(position), index)

    def hand_over(self, tensor: object, parameter: object, index: int) -> None:
        weight = self.ticker.buffers.find(parameter)
        if weight is None or weight.name is None or not isinstance(parameter, Tensor) or not isinstance(tensor, Tensor):
            return
        with _torch.unseen():
            fits, is_first = _torch.is_plain(tensor) and tensor.numel() == parameter.numel(), parameter.grad is None
        if fits and is_first:
            self.ticker.adopt(tensor, GRADIENT, weight.name)
        elif fits and self.hold(tensor, index):
            self.addends[id(parameter)] = self.held.pop()

    def end(self) -> None:
        self.saved.clear()


class Inference(Ticking):
    """Each launch stands for a module's call."""

    kind = ENTER

    def after(self, index: int, finished: dict[int, Any]) -> None:
        self.ticker.tick(EXIT, self.label(index))


class Outside(Ticking):
    """An optimizer, a moving average or the like. Each launch is an operation."""

    def before(self, index: int, *values: Any) -> None:
        if self.operations.watching:
            self.operations.announce(values)

    def arguments(self, are_read: tuple[bool, ...], *values: Any) -> Any:
        if self.operations.watching:
            self.operations.keepsakes.adopt(v for v, is_read in zip(values, are_read, strict=False) if not is_read)
        return super().arguments(are_read, *values)
