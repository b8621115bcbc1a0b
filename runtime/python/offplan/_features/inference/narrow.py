"""Weights that a policy has asked to travel in a smaller dtype.

The weight itself stays at its home, unchanged, so whatever reads it outside a call sees its own dtype and values. A
narrow copy is what the engine moves. From a tick that uses the weight to the next, its storage points at a block that
has been widened from that copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory.buffers import AT_HOME, ON_DEVICE, PARAMETER, PINNED, WRITTEN, Buffer
from offplan._step.features import OPERATION, SAVE, Feature, Report
from offplan._step.ticks import Ticker

# On the CPU, pages of a home count as resident until they are dropped, so they are read a few at a time.
CHUNK_VALUES = 1 << 18


@dataclass
class Copy:
    name: str
    dtype: torch.dtype
    wide_dtype: torch.dtype = torch.float32
    source: Buffer | None = None
    values: Tensor | None = None


def values_in(storage: UntypedStorage, dtype: torch.dtype, skew: int = 0) -> Tensor:
    return _torch.view(storage)[skew:].view(dtype)


class NarrowWeights(Feature):
    def __init__(self, ticker: Ticker, casts: Sequence[tuple[str, str, str]]) -> None:
        self.ticker, self.registry, self.models = ticker, ticker.buffers, ticker.models
        self.copies = {weight: Copy(name, getattr(torch, dtype)) for weight, name, dtype in casts}
        self.widened: dict[Buffer, int] = {}  # With the address of each one's home.

    def around_tick(self, report: Report, kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
        """An operation that saves is still using what has been widened, and an operation tick is outside any call."""
        if kind != SAVE:
            self.close()
        report(kind, label, self.in_place_of(uses), input_bytes)
        if kind not in (SAVE, OPERATION):
            self.ticker.call(self.widen, uses)

    def close(self) -> None:
        if self.widened:
            self.ticker.call(self.before_moves)

    def in_place_of(self, uses: Sequence[Buffer]) -> list[Buffer]:
        """What the engine is to bring in for these."""
        stand_ins = (
            self.registry.find(self.copies[use.name].values)
            if use.name in self.copies and use.kind == PARAMETER
            else use
            for use in uses
        )
        return [buffer for buffer in stand_ins if buffer is not None]

    def widen(self, uses: Sequence[Buffer]) -> None:
        for name in dict.fromkeys((*_native.casts_in_use(self.registry.engine), *(use.name for use in uses))):
            weight = self.registry.by_name.get((PARAMETER, name)) if name in self.copies else None
            if name is not None and weight is not None and weight not in self.widened:
                with _torch.out_of_modes():
                    self.widen_one(weight, self.copies[name])

    def widen_one(self, weight: Buffer, copy: Copy) -> None:
        storage, flags = weight.storage(), weight.inspect()
        if storage is None or flags & PINNED:
            return
        if flags & WRITTEN or copy.source is not weight or not weight.away:
            self.make_copy(weight, storage, copy)
        if copy.source is not weight or copy.values is None:
            return
        self.registry.device.share(storage)
        block = self.registry.device.allocate(weight.skew + weight.size)
        values_in(block, copy.wide_dtype, weight.skew).copy_(copy.values)
        self.widened[weight] = weight.address - weight.skew
        weight.block = block
        weight.move(_torch.address_of(block), ON_DEVICE)
        weight.drop()

    def make_copy(self, weight: Buffer, storage: UntypedStorage, copy: Copy) -> None:
        """At the weight's first use, and again after the script has changed it. Leaves the weight at its home."""
        copy.source = copy.values = None
        parameter = next((p for _, p in self.models.parameters() if self.registry.find(p) is weight), None)
        if parameter is None or not parameter.is_floating_point() or (weight.skew | weight.size) % parameter.itemsize:
            return
        wide, most = values_in(storage, parameter.dtype), torch.finfo(copy.dtype).max
        most = min(most, torch.finfo(parameter.dtype).max)
        wide = wide.clone() if _native.may_be_far(weight.key) else wide  # Or each chunk would borrow all of it.
        values = torch.empty_like(wide, dtype=copy.dtype)
        for start in range(0, len(wide), CHUNK_VALUES):
            values[start : start + CHUNK_VALUES] = wide[start : start + CHUNK_VALUES].clamp(-most, most)
        del wide  # An alias may keep the weight from moving.
        if _native.host_reach(self.registry.engine, weight.handle, -1)[0]:
            self.watch_at_home(weight, storage)
            self.registry.adopt(values, PARAMETER, copy.name)
            copy.wide_dtype, copy.values, copy.source = parameter.dtype, values, weight

    def watch_at_home(self, weight: Buffer, storage: UntypedStorage) -> None:
        _torch.watch(storage)
        weight.written = False

    def differs(self, storage: UntypedStorage, copy: Copy) -> bool:
        """A kernel that only asks for a writable pointer clears the mark too."""
        assert copy.values is not None
        with _torch.out_of_modes():
            wide = values_in(storage, copy.wide_dtype)
            parts = zip(wide.split(CHUNK_VALUES), copy.values.split(CHUNK_VALUES), strict=True)
            return any(not a.view(torch.uint8).equal(b.to(a.dtype).view(torch.uint8)) for a, b in parts)

    def before_moves(self) -> None:
        """Puts each back where the engine has left it, unless the script has exported it meanwhile."""
        for weight, home in list(self.widened.items()):
            storage, flags = weight.storage(), weight.inspect()
            if storage is not None and flags & PINNED:
                continue
            if storage is not None and flags & WRITTEN and self.differs(storage, self.copies[weight.name or ""]):
                with _torch.out_of_modes():
                    changed = _torch.view(storage).clone()
                    weight.move(home, AT_HOME)
                    _torch.view(storage).copy_(changed)
            elif storage is not None:
                weight.move(home, AT_HOME)
                self.watch_at_home(weight, storage)
            del self.widened[weight]
