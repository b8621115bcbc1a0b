"""Attaches a run to PyTorch. Closing the run's patches takes it off again.

Modules are reached by wrapping `Module.__call__`. Hooks on each module would be copied and pickled with it, and
PyTorch's global ones switch off its fast paths.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offplan import _torch
from offplan._memory import reads
from offplan._step import graphs
from offplan._step.features import Feature, Update
from offplan._step.run import Run
from offplan._torch import compiling, patches
from offplan._torch.patches import Function


class Hooks:
    def __init__(self, run: Run) -> None:
        self.run, self.patches = run, run.patches
        self.tamed = False
        self.steps: set[Function] = set()
        self.streams: set[int] = set()
        around = self.patches.around
        self.patches.apply(
            {
                patches.CALL_MODULE: self.calling,
                patches.CONVERT_MODULE: around(None, self.converted),
                patches.FORBID_SAVED_TENSOR_HOOKS: self.forbidding,
                patches.FIND_SCRIPTS_HOOKS: self.hiding_ours,
                patches.FILL_OPTIMIZER: around(None, run.take_in_optimizer),
                patches.BEGIN_CAPTURE: around(lambda _: graphs.before_capture(run.ticker), None),
                patches.END_CAPTURE: around(None, lambda _: graphs.after_capture(run.ticker)),
                patches.DIFFERENTIATE: self.differentiating,
                patches.SAVED_TENSORS: self.unpacking,
            }
        )
        undo = self.patches.undo
        undo.callback(nn.modules.module.register_module_parameter_registration_hook(self.registered).remove)
        undo.callback(nn.modules.module.register_module_buffer_registration_hook(self.buffer_registered).remove)
        reads.spare_quantised_weights()
        reads.listeners.append(self.launching)
        undo.callback(reads.listeners.remove, self.launching)
        compiling.watch()
        compiling.process.listener = self.compiled_call
        undo.callback(setattr, compiling.process, "listener", None)
        undo.callback(register_optimizer_step_pre_hook(self.before_step).remove)

    def watch_streams(self) -> None:
        """For a GPU."""
        self.patches.apply({patches.SET_STREAM: self.patches.around(None, self.stream_set)})

    def stream_set(self, *_: object) -> None:
        """Another thread never ticks, and its kernels may still be reading a buffer when that is released."""
        ticker = self.run.ticker
        if ticker is None or ticker.turn.is_mine() or _torch.in_backward():
            return
        if (stream := _torch.raw_stream(ticker.device.gpu)) not in self.streams:
            self.streams.add(stream)
            ticker.follow_stream()

    def calling(self, original: Function) -> Function:
        run, own, is_compiling = self.run, self.patches, torch.compiler.is_compiling

        # PyTorch's profiler takes a local named `self` out of this frame, and crashes without one.
        def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not own.attached:
                return original(self, *args, **kwargs)
            ticker = run.ticker or open_for(self)
            token = None if ticker is None else ticker.enter(self, args, kwargs)
            if ticker is None or token is None:
                return original(self, *args, **kwargs)
            try:
                return ticker.note_output(original(self, *args, **kwargs))
            finally:
                ticker.leave(token)

        open_for = run.ticker_for
        _torch.never_compile(open_for)
        return call

    def differentiating(self, original: Function) -> Function:
        def differentiate(*args: Any, **kwargs: Any) -> Any:
            if self.patches.active():
                self.run.before_backward(bool(kwargs.get("create_graph")) or any(arg is True for arg in args))
            result = original(*args, **kwargs)
            if self.patches.active():
                self.run.after_backward()
            return result

        _torch.never_compile(Run.before_backward)
        _torch.never_compile(Run.after_backward)
        return differentiate

    def converted(self, module: nn.Module) -> None:
        self.run.take_in(_torch.own_weights(module), ())

    def registered(self, module: nn.Module, _name: str, weight: Tensor | None) -> None:
        """A module initialises its weights after it has registered them all, so those stay."""
        if weight is not None and self.patches.active():
            self.tame_transformers()
            self.run.take_in([weight], [weight, *_torch.own_weights(module)])

    def buffer_registered(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        """One that a call replaces, as a cache is, is found at the next call."""
        ticker = self.run.ticker
        if self.patches.active() and (ticker is None or not ticker.stack) and _torch.is_weighty(buffer):
            self.registered(module, name, buffer)

    def launching(self, arguments: list[Any]) -> None:
        if self.run.ticker is not None and self.run.operations.watching and self.run.ticker.attends():
            self.run.operations.announce(arguments)

    def compiled_call(self) -> None:
        self.run.features.tell(Feature.on_compiled_call)

    def tame_transformers(self) -> None:
        """`from_pretrained` converts weights on threads that run ahead of us, and reserves GPU memory for the whole
        model before it loads any. Both only save time. It builds the model first, so this comes soon enough."""
        if not self.tamed and "transformers.modeling_utils" in sys.modules:
            self.tamed = True
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
            self.patches.apply({patches.RESERVE_FOR_MODEL: lambda _: lambda *_, **__: None})

    def forbidding(self, original: Function) -> Function:
        def forbid(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and self.run.ticker is not None:
                _torch.withdraw_saved_tensor_hooks(self.run.ticker.pack)  # The next module puts them back.
            return original(*args, **kwargs)

        return forbid

    def hiding_ours(self, original: Function) -> Function:
        """Selective checkpoints refuse to run under hooks that the script has not said how to treat."""

        def scripts_hooks() -> Any:
            hooks, ticker = original(), self.run.ticker
            return None if hooks is not None and ticker is not None and hooks[0] == ticker.pack else hooks

        return scripts_hooks

    def unpacking(self, original: Function) -> Function:
        def saved_tensors(context: object) -> Any:
            ticker = self.run.ticker if self.patches.active() else None
            return original(context) if ticker is None else ticker.unpack_all(lambda: original(context))

        return saved_tensors

    def before_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        cell = _torch.step_cell(optimizer) if self.patches.active() else None
        if cell is None or cell.cell_contents in self.steps:
            return
        own_step = cell.cell_contents

        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not self.patches.active():
                return own_step(optimizer, *args, **kwargs)
            return self.run.step(Update(own_step, optimizer, args, kwargs))

        self.steps.add(step)
        cell.cell_contents = step
        self.patches.undo.callback(setattr, cell, "cell_contents", own_step)
