"""Where one training step ends and the next begins."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from offplan import _torch
from offplan._step.models import Models

# How many repeated updates by other optimizers show that the one which used to end steps has fallen silent.
PATIENCE = 16
SAMPLE_VALUES = 256
# A script that has no optimizer and changes no weight in so many passes only wants gradients, and each pass is a step.
MOST_IDLE_PASSES = 64
MOST_TICKS = 2_000_000  # A step ends after so many in any case, since a recording holds them all.


class Boundaries:
    def __init__(self) -> None:
        self.anchor: weakref.ref[Optimizer] | None = None
        self.others: set[int] = set()
        self.repeats = 0
        self.had_backward = self.has_optimizer = False
        self.idle_passes = 0
        self.began = 0  # The tick of the latest step's end.
        self.sample: list[Tensor] = []

    def after_update(self, optimizer: Optimizer) -> bool:
        """With several optimizers, a step ends each time that the first of them has stepped."""
        anchor = None if self.anchor is None else self.anchor()
        self.repeats += id(optimizer) in self.others
        self.others.add(id(optimizer))
        if anchor is not None and anchor is not optimizer and self.repeats < PATIENCE:
            return False
        self.anchor, self.repeats = weakref.ref(optimizer), 0
        self.others.clear()
        return True

    def before_pass(self, models: Models, clock: int) -> bool:
        """Without an optimizer, a step has ended if the last layer's weights have changed since the pass before. Their
        values are compared, because an update through `.data` leaves no other trace."""
        if self.had_backward and clock - self.began > MOST_TICKS:
            return True
        if self.anchor is not None or (self.sample and not self.had_backward):
            return False
        with _torch.unseen():
            trained = [p for _, p in models.parameters() if p.requires_grad and type(p) in _torch.PLAIN_TYPES]
            values = [p.detach().flatten() for p in trained[-2:] if p.layout == torch.strided and not p.is_meta]
            sample = [v[:: len(v) // SAMPLE_VALUES + 1].clone().view(torch.uint8) for v in values]
            changed = any(a.device == b.device and not a.equal(b) for a, b in zip(sample, self.sample, strict=False))
        self.idle_passes = 0 if changed or self.has_optimizer else self.idle_passes + self.had_backward
        ends = changed or (self.had_backward and self.idle_passes >= MOST_IDLE_PASSES)
        self.sample, self.had_backward = sample, False
        return ends
