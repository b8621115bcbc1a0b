"""Finds Inductor's wrappers as they are loaded, and gives each run of one its pass."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from torch import Tensor, nn

from offplan import _native, _torch
from offplan._features.compiled import passes, wrappers
from offplan._features.compiled.passes import Pass
from offplan._memory.buffers import ACTIVATION
from offplan._step.features import SAVE, Call, Feature
from offplan._step.operations import Operations
from offplan._torch import compiling, patches
from offplan._torch.imports import Imports

CACHE = "torch._inductor.codecache"
IDLE = Pass()


class Graphs(Feature):
    current: ClassVar[Graphs | None] = None

    def __init__(self, operations: Operations, in_models: bool = True) -> None:
        """Without `in_models` only code outside the models ticks."""
        self.operations, self.ticker, self.in_models = operations, operations.ticker, in_models
        self.held: list[_native.Saved] = []  # What the latest forward pass has returned.
        self.handed: list[_native.Saved] = []  # What the next backward pass has been given.
        self.gradients = passes.Gradients()
        Graphs.current = self
        watch()

    def may_tick(self) -> bool:
        """A CUDA graph's memory comes from a pool, whose blocks must stay what they are."""
        return not self.ticker.buffers.addresses_fixed and not (
            compiling.process.has_cuda_graphs and self.ticker.device.gpu >= 0
        )

    def ticks_within(self, module: nn.Module) -> bool:
        options = _torch.compiler_options(module)
        has_wrappers = bool(options) and not (options.get("cpp_wrapper") or options.get("fx_wrapper"))
        uses_graphs = bool(options.get("triton.cudagraphs")) and self.ticker.device.gpu >= 0
        return self.in_models and has_wrappers and self.may_tick() and not uses_graphs

    def begin(self, wrapper: wrappers.Wrapper) -> Pass:
        if not self.ticker.attends() or not self.may_tick():
            return IDLE
        if wrapper.kind == "inference" and not self.ticker.stack and not _torch.in_backward():
            return passes.Outside(self.operations, [])
        if not self.in_models:
            return IDLE
        self.settle()
        if wrapper.kind == "backward":
            return passes.Backward(self.operations, self.handed, wrapper.are_given, self.gradients)
        return (passes.Forward if wrapper.kind == "forward" else passes.Inference)(self.operations, self.held)

    def settle(self) -> None:
        """Autograd has saved what it wants of a forward pass's outputs. The others are the script's, and come back."""
        self.ticker.compiled_node = -1
        if self.held:
            buffers = [saved.buffer for saved in self.held]
            own = [buffer for buffer in buffers if buffer.saver_count == 1 and _torch.tensor_count(buffer.key) > 1]
            self.ticker.tick(SAVE, f".<end{passes.SUFFIX}", own)
            self.held.clear()

    def on_call(self, call: Call) -> None:
        self.on_entry(call.module)

    def on_entry(self, module: nn.Module) -> None:
        """A wrapper that is older than the run calls its module past our hook, so no such call ticks."""
        self.settle()
        if (inner := _torch.wrapped_by(module)) is not None and self.ticks_within(module):
            self.ticker.inlined = id(inner)

    def on_return(self) -> None:
        self.ticker.inlined = 0
        self.settle()

    def before_backward(self) -> None:
        self.settle()

    def on_handover(self, saved: Sequence[_native.Saved]) -> None:
        self.handed[:] = [one for one in saved if one.buffer is not None and one.buffer.kind == ACTIVATION]

    def after_accumulation(self, parameter: Tensor) -> None:
        self.gradients.pending.pop(id(parameter), None)

    def before_call(self, call: Call) -> None:
        self.on_step_end()

    def on_step_end(self) -> None:
        self.held.clear()
        self.handed.clear()
        self.gradients.pending.clear()
        self.ticker.inlined = 0

    def close(self) -> None:
        self.on_step_end()
        Graphs.current = None if Graphs.current is self else Graphs.current


def begin(wrapper: wrappers.Wrapper) -> Pass:
    return IDLE if Graphs.current is None else Graphs.current.begin(wrapper)


def instrument(module: ModuleType) -> None:
    """The function keeps its identity, so whoever holds it gets the new code."""
    names = vars(module)
    function = getattr(names.get("call"), "__func__", names.get("call"))
    if not hasattr(function, "__code__") or wrappers.GRAPH in names or not Path(names["__file__"]).is_file():
        return
    wrapper = wrappers.rewrite(names)
    if wrapper is not None and function is not None and not function.__closure__:
        names[wrappers.GRAPH] = functools.partial(begin, wrapper)
        function.__code__ = wrapper.code


def loading(load: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    def load_and_instrument(*args: Any, **kwargs: Any) -> ModuleType:
        module = load(*args, **kwargs)
        instrument(module)
        return module

    return load_and_instrument


def watch_loads() -> None:
    patches.for_good.apply({patches.LOAD_GENERATED: loading})
    for module in list(sys.modules[CACHE].PyCodeCache.modules):
        instrument(module)


@functools.cache
def watch() -> None:
    Imports({CACHE: watch_loads})
