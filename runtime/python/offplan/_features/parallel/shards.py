"""FSDP2. Shards, their gradients and their optimizer state are buffers like any other. So are whole gradients until
they are reduced. Gathered weights are FSDP's to fill and free, and count as temporaries.

Collectives work on copies. But FSDP reads the shards and writes their gradients on streams of its own, which are
ordered against the script's here, since those are what our copies follow. On the CPU, streams and events do nothing.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from offplan import _native, _torch
from offplan._features.parallel.collectives import Claim, large_tensors
from offplan._memory import exports
from offplan._memory.buffers import GRADIENT, Buffer
from offplan._step.features import ACCUMULATE, ENTER, GRADIENT_READY
from offplan._step.models import join
from offplan._step.run import Run
from offplan._step.ticks import Ticker
from offplan._torch import parallel, patches
from offplan._torch.parallel import Group, Shard

GATHERED = "gathered by FSDP"


class Reduction(NamedTuple):
    """One that the script's stream has not yet waited for."""

    group: Group
    event: Any
    claim: Claim


def name_of(ticker: Ticker, shard: Shard) -> str | None:
    module, name = shard.place()
    prefix = ticker.models.name_of(module)
    return None if prefix is None else join(prefix, name)


def label_of(ticker: Ticker, group: Group, action: str) -> str:
    return join(ticker.models.name_of(group.module) or "", f"({action})")


def sharded_gradients(group: Group) -> list[Tensor]:
    return large_tensors([shard.parameter().grad for shard in group.shards])


class Shards:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.moves: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # Of each group's shards so far.
        self.reduction: Reduction | None = None
        self.gathered_bytes = 0  # The most at once, in a recording.

    def attach(self) -> None:
        around = self.run.patches.around
        self.run.patches.apply(
            {
                patches.SHARD: around(None, self.sharded),
                patches.SWITCH_TO_GATHERED: around(self.gathered, None),
                patches.GATHER: around(self.before_gathering, self.after_gathering),
                patches.AWAIT_GATHERING: around(self.before_waiting, self.count_gathered),
                patches.REDUCE: around(self.before_reducing, self.after_reducing),
                patches.END_BACKWARD: around(None, self.finish_reduction),
            }
        )

    def ticker(self) -> Ticker | None:
        ticker = self.run.ticker
        return ticker if ticker is not None and ticker.attends() else None

    def sharded(self, state: Any) -> None:
        self.run.take_in([Shard(state).parameter()], ())

    # ---- Gathering ----

    def bring_shards(self, ticker: Ticker, group: Group) -> None:
        ticker.tick(
            ENTER, label_of(ticker, group, "gather"), ticker.adopt_parameters(s.parameter() for s in group.shards)
        )
        ticker.owned.clear()  # The module computes on the gathered weights.
        with _torch.unseen():
            for shard in group.shards:
                if (buffer := ticker.buffers.find(shard.parameter())) is not None:
                    buffer.own_aliases = parallel.aliases(shard.views())

    def buffers_of(self, group: Group) -> list[Buffer]:
        ticker = self.run.ticker
        return [] if ticker is None else ticker.buffers.find_all(shard.parameter() for shard in group.shards)

    def before_gathering(self, state: Any) -> None:
        ticker, group = self.ticker(), Group(state)
        if not group.will_gather():
            return
        if ticker is not None:
            self.bring_shards(ticker, group)
        # FSDP lets this stream run ahead of the script's, which is what a fetch is ordered before.
        moves = sum(buffer.moves for buffer in self.buffers_of(group))
        if moves != self.moves.get(state, 0) and group.reading_stream() is not None:
            group.reading_stream().wait_stream(group.stream())
        self.moves[state] = moves

    def after_gathering(self, state: Any) -> None:
        group = Group(state)
        if group.reading_stream() is not None and self.buffers_of(group):
            group.stream().wait_stream(group.reading_stream())  # For the copy of the shards, not for the collective.

    def before_waiting(self, state: Any) -> None:
        ticker, group = self.ticker(), Group(state)
        self.moves.setdefault(state, 0)
        if ticker is not None and group.will_copy():
            self.bring_shards(ticker, group)

    def gathered(self, state: Any) -> None:
        shard, ticker = Shard(state), self.run.ticker
        for tensor in large_tensors(shard.gathered()):
            exports.leave_in_place(_torch.storage_of(tensor), GATHERED)
        whole = shard.whole()
        if (
            ticker is None
            or whole is None
            or not whole.requires_grad
            or _torch.has_gradient_hook(whole, WholeGradient(ticker, ""))
        ):
            return
        if large_tensors(whole) and (name := name_of(ticker, shard)) is not None:
            ticker.hook_gradient(whole, f"{name}:unsharded", WholeGradient(ticker, f"{name}:unsharded"))

    def count_gathered(self, _state: object) -> None:
        if self.run.ticker is not None and self.run.ticker.engine.is_recording():
            tensors = [tensor for state in self.moves for shard in Group(state).shards for tensor in shard.gathered()]
            sizes = [_native.peek(key)[2] for key in map(_torch.storage_key, tensors) if key]
            self.gathered_bytes = max(self.gathered_bytes, sum(sizes))

    # ---- Reducing ----

    def before_reducing(self, state: Any) -> None:
        self.finish_reduction()
        ticker, group = self.ticker(), Group(state)
        if ticker is not None:
            used = [gradient for shard in group.shards for gradient in shard.whole_gradients().values()]
            used += sharded_gradients(group) if group.reduces() else ()
            ticker.tick(
                ACCUMULATE, label_of(ticker, group, "reduce"), list(dict.fromkeys(ticker.buffers.find_all(used)))
            )

    def after_reducing(self, state: Any) -> None:
        ticker, group = self.ticker(), Group(state)
        if group.reduces():
            self.reduction = Reduction(group, group.reduced_event(), Claim(sharded_gradients(group)))
        for shard in group.shards if ticker is not None else ():
            for role, gradient in shard.whole_gradients().items():
                if ticker is not None and gradient is not None and (name := name_of(ticker, shard)) is not None:
                    ticker.adopt(gradient, GRADIENT, f"{name}:{role}")

    def finish_reduction(self, _state: object = None) -> None:
        """Comes one group late, so that the reduction still overlaps that group's backward."""
        if self.reduction is None:
            return
        group, event = self.reduction.group, self.reduction.event
        if event is not None:
            group.stream().wait_event(event)
        self.reduction = None
        if (ticker := self.ticker()) is not None:
            adopt_gradients(ticker, group)


def adopt_gradients(ticker: Ticker, group: Group) -> None:
    """A group's gradients share a storage, which is named after the first of them."""
    views: dict[Buffer, list[Tensor]] = {}
    for shard in group.shards:
        gradient = shard.parameter().grad
        if gradient is not None and (buffer := ticker.adopt(gradient, GRADIENT, name_of(ticker, shard))) is not None:
            views.setdefault(buffer, []).append(_torch.local(gradient))
    for buffer, tensors in views.items():
        buffer.own_aliases = parallel.aliases(tensors)
    if views:
        ticker.tick(GRADIENT_READY, label_of(ticker, group, "reduce"), list(views))


@dataclass
class WholeGradient:
    """The hook of a gathered weight. All of one ticker's are equal."""

    ticker: Ticker
    name: str = field(compare=False)

    def __call__(self, parameter: Tensor) -> None:
        gradient = self.ticker.adopt(parameter.grad, GRADIENT, self.name)
        self.ticker.tick(GRADIENT_READY, self.name, () if gradient is None else (gradient,))


_torch.never_compile(WholeGradient.__call__)
