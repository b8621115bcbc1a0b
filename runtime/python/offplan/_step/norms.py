"""Takes a gradient's norm while backward still has it on the device, so that clipping need not fetch it for that.

The call that the script made for it in the step before is made early. Its result is handed over only if the script
makes the very same call again, on a gradient that nothing has written to since.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offplan import _torch
from offplan._memory import exports
from offplan._memory.buffers import Buffer
from offplan._torch import ranks

OF_LISTS = _torch.foreach_norm
FUNCTIONS = frozenset({OF_LISTS, torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm})
SIMPLE = (bool, int, float, str, type(None), torch.dtype)


class Request(NamedTuple):
    """A call, without its tensor."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def is_simple(self) -> bool:
        """With `dim`, the result could be large."""
        values = (*self.args, *self.kwargs.values())
        return len(self.args) < 2 and self.kwargs.get("dim") is None and all(type(value) in SIMPLE for value in values)

    def of(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.function is OF_LISTS:
            return list(self.function(tensors, *self.args, **self.kwargs))
        return [self.function(tensor, *self.args, **self.kwargs) for tensor in tensors]


@dataclass
class Habit:
    request: Request
    backward_pass: int  # Of the step, after which the script asked.
    tried: bool = False
    paid_off: bool = False
    futile: bool = False  # Something writes to the gradient first, as loss scaling does, or a plan never moves it.


@dataclass
class Taken:
    """The note on a gradient's mark."""

    circumstances: tuple[object, ...]
    norm: Tensor | None


def circumstances(tensor: Tensor, buffer: Buffer, request: Request) -> tuple[object, ...] | None:
    """All that the result depends on besides the values, or None where it is not known."""
    device = buffer.registry.device
    if not _torch.is_plain(tensor) or tensor.requires_grad or _torch.is_any_autocast_on():
        return None
    stream = _torch.raw_stream(device.gpu) if device.gpu >= 0 else torch.get_num_threads()
    return request, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), stream


class Norms:
    def __init__(self) -> None:
        self.habits: dict[str | None, Habit] = {}
        self.passes: Counter[str | None] = Counter()  # How often each gradient has been ready in this step.

    def gradient_ready(self, parameter: Tensor, buffer: Buffer) -> None:
        self.passes[buffer.name] += 1
        habit, storage = self.habits.get(buffer.name), buffer.storage()
        if habit is None or habit.futile or habit.backward_pass != self.passes[buffer.name] or storage is None:
            return
        # Another hook or a collective may have started a write that is still under way.
        gradient = parameter.grad
        if gradient is None or ranks.has_process_group() or _torch.gradient_hook_count(parameter) > 1:
            return
        present = circumstances(gradient, buffer, habit.request)
        unseen = buffer.registry.addresses_fixed or exports.may_change_unseen(storage)
        if present is not None and not unseen and exports.are_all_known(storage) and not _torch.is_transformed():
            (norm,), habit.tried = habit.request.of([gradient]), True
            if buffer.note_writes():
                _torch.watch(storage, Taken(present, norm))

    def claim(self, tensor: Tensor, buffer: Buffer, request: Request) -> Tensor | None:
        """The norm, if it has been taken. Otherwise it will be in the next step."""
        habit, backward_pass = self.habits.get(buffer.name), self.passes[buffer.name]
        if habit is not None and habit.futile and (habit.request, habit.backward_pass) == (request, backward_pass):
            habit.futile = not (habit.paid_off and buffer.moves)
            return None
        taken = _torch.note_of(tensor.untyped_storage())
        if not isinstance(taken, Taken):
            if habit is not None and (habit.request, habit.backward_pass) == (request, backward_pass):
                habit.futile = habit.tried and not habit.paid_off
            else:
                self.habits[buffer.name] = Habit(request, backward_pass)
            return None
        if habit is None or _torch.is_transformed() or taken.circumstances != circumstances(tensor, buffer, request):
            return None
        norm, taken.norm, habit.paid_off = taken.norm, None, True
        habit.futile = not buffer.registry.engine.is_recording() and not buffer.moves and buffer.held is None
        return norm
