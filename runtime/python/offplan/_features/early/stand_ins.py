"""The tensors that an early update works on, in place of the script's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offplan import _torch
from offplan._memory import reads
from offplan._memory.buffers import PINNED, Buffer
from offplan._memory.registry import Registry
from offplan._step.forecast import Job
from offplan._step.optimizers import state_of


class StandIn:
    """A large one takes over the memory of the original, which keeps its values at its home. A small one is a copy."""

    def __init__(self, original: Tensor, buffers: Registry) -> None:
        self.original, self.buffers = original, buffers
        self.old, self.new = buffers.find(original), None
        if self.old is None:
            self.tensor = original.detach().clone()
        else:
            self.tensor = _torch.view(_torch.twin(original.untyped_storage()), like=original)
            buffers.engine.step_aside(self.old.handle)
        if self.old is not None and self.old.away:
            self.new = Buffer(buffers, self.old.kind, self.tensor.untyped_storage())
            self.new.exposed = True  # So that the device can reach its home too.
            buffers.add(self.new)
            buffers.engine.pass_place(self.old, self.new)
        self.first_version = _torch.version_of(self.tensor)

    def is_apart(self) -> bool:
        return self.old is None or self.new is not None

    def discard(self) -> None:
        if self.new is not None and self.new.handle:
            if self.old is not None and self.old.handle:
                self.buffers.engine.pass_place(self.new, self.old)
            self.buffers.remove(self.new)
        self.new = None


class Draft:
    """One parameter's update. But for `is_whole`, its methods are for calls of the engine."""

    def __init__(self, job: Job, inputs: object) -> None:
        self.job, self.inputs = job, inputs
        self.stand_ins: list[StandIn] = []
        self.state: dict[Any, Any] = {}
        self.given: list[tuple[Any, int]] = []

    def begin(self, buffers: Registry) -> bool:
        parameter, state = self.job.parameter, state_of(self.job.update.optimizer, self.job.parameter)
        for tensor in (parameter, *state.values()):
            if isinstance(tensor, Tensor):
                if not can_stand_in(tensor, buffers):
                    return False
                self.stand_ins.append(StandIn(tensor, buffers))
                if not self.stand_ins[-1].is_apart():
                    return False
        tensors = (stand_in.tensor for stand_in in self.stand_ins[1:])
        self.state = {key: next(tensors) if isinstance(value, Tensor) else value for key, value in state.items()}
        self.given = [(key, id(value)) for key, value in self.state.items()]
        return True

    def lend_gradient(self) -> Tensor:
        """Gives the parameter's stand-in. A fused kernel claims to write to gradients, which it does only for a scaler.
        Any other gets a twin, which shows whether it does."""
        gradient, weights = self.job.parameter.grad, self.stand_ins[0].tensor
        assert gradient is not None
        if self.job.group.get("fused"):
            weights.grad = reads.unmarked([gradient])[0]
        else:
            weights.grad = _torch.view(_torch.twin(gradient.untyped_storage()), like=gradient)
        return weights

    def is_whole(self) -> bool:
        """After the update: whether it has changed nothing but the values of its stand-ins."""
        weights = self.stand_ins[0].tensor
        spared = self.job.group.get("fused") or _torch.is_watched(_torch.storage_key(weights.grad))
        weights.grad = None
        return spared and self.given == [(key, id(value)) for key, value in self.state.items()]

    def exchange(self, buffers: Registry) -> bool:
        """Commits all the large ones, or none. Inspecting them closes the gate."""
        large = [(one, one.old, one.new) for one in self.stand_ins if one.old is not None and one.new is not None]
        if any(old.snapshot() is not None or (old.inspect() | new.inspect()) & PINNED for _, old, new in large):
            return False
        if not buffers.engine.exchange([(old, new) for _, old, new in large]):
            return False
        for one, _, new in large:
            buffers.remove(new)
            one.new = None
            for _ in range(_torch.version_of(one.tensor) - one.first_version):
                torch.autograd.graph.increment_version(one.original)
        return True

    def discard(self) -> None:
        while self.stand_ins:
            self.stand_ins.pop().discard()


def can_stand_in(tensor: Tensor, buffers: Registry) -> bool:
    buffer = buffers.find(tensor)
    return _torch.is_small(tensor) if buffer is None else not buffer.away


def copy_small(drafts: Sequence[Draft]) -> None:
    small = [stand_in for draft in drafts for stand_in in draft.stand_ins if stand_in.old is None]
    if small:
        _torch.foreach_copy([one.original for one in small], [one.tensor for one in small])
