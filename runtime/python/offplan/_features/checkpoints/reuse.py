"""Makes a region of each call of `torch.utils.checkpoint`, of either kind."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from offplan import _native, _torch
from offplan._features.checkpoints.regions import Region, costly_kernel
from offplan._step.features import Feature
from offplan._step.ticks import Ticker
from offplan._torch import compiling, lineage, patches
from offplan._torch.patches import Function, Patches


def around_first_pass(region: Region, steps: Generator[None, None, None]) -> Generator[None, None, None]:
    """PyTorch runs the function while its generator is at its one `yield`."""
    next(steps)
    try:
        with region.observed():
            yield
    except BaseException as error:
        steps.throw(error)
    yield from steps


class Reuse(Feature):
    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.patches = ticker, Patches()
        self.patches.apply({patches.CHECKPOINT: self.generating, patches.CHECKPOINT_REENTRANT: self.reentering})

    def new_region(self) -> Region | None:
        """Compiled code would be compiled again for our dispatch key, and a CUDA graph writes unseen."""
        if not self.patches.active() or not self.ticker.attends() or _native.current_lineage() is not None:
            return None
        if _torch.in_backward() or compiling.is_under_way() or self.ticker.buffers.addresses_fixed:
            return None
        lineage.install(costly_kernel)
        return Region(self.ticker)

    def generating(self, original: Function) -> Function:
        def generate(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            region = self.new_region() if torch.is_grad_enabled() else None
            if region is None:
                return original(function, *args, **kwargs)
            return around_first_pass(region, original(region.repeating(function), *args, **kwargs))

        return generate

    def reentering(self, original: Function) -> Function:
        def forward(context: Any, function: Function, /, *args: Any) -> Any:
            region = self.new_region() if context.next_functions else None
            if region is None:
                return original(context, function, *args)
            with region.observed():
                outputs = original(context, function, *args)
            context.run_function = region.repeating(context.run_function)
            return outputs

        return forward

    def on_step_end(self) -> None:
        """Some versions leave their generator unfinished if the function raises."""
        if isinstance(region := _native.current_lineage(), Region):
            region.stop()

    def close(self) -> None:
        self.on_step_end()
        self.patches.close()
