"""Attaches a session to PyTorch, and takes it off again.

Modules are reached by wrapping `Module.__call__`. Hooks on each module would be copied and pickled with it, and
PyTorch's global ones switch off its fast paths.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.dlpack
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offplan._memory import exports as _exports
from offplan._step import graphs as _graphs
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._step.run import Session

Function = Callable[..., Any]


class Hooks:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.attached = True  # Whoever has wrapped one of our wrappers in turn still calls it after `detach`.
        self.tamed = False
        self.undo = ExitStack()
        self.steps: set[Function] = set()
        self.wrap(nn.Module, "__call__", self.calling)
        self.wrap(*_private.CONVERT_MODULE, self.around(None, self.converted))
        self.wrap(*_private.FORBID_SAVED_TENSOR_HOOKS, self.forbidding)
        for name in ("add_param_group", "load_state_dict"):
            self.wrap(Optimizer, name, self.around(None, session.take_in_optimizer))
        self.wrap(torch.cuda.CUDAGraph, "capture_begin", self.around(lambda _: _graphs.before_capture(session), None))
        self.wrap(torch.cuda.CUDAGraph, "capture_end", self.around(None, lambda _: _graphs.after_capture(session)))
        self.wrap(torch, "clear_autocast_cache", self.around(None, session.casts_cleared))
        self.wrap(torch, "autocast_increment_nesting", self.around(session.entering_autocast, None))
        self.wrap(Tensor, "record_stream", self.through(_exports.to_stream))
        for name in ("backward", "grad"):
            self.wrap(torch.autograd, name, self.around(session.before_backward, session.after_backward))
        for owner, name in ((Tensor, "__dlpack__"), (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")):
            self.wrap(owner, name, self.through(_exports.as_capsule))
        self.wrap(Tensor, "numpy", self.through(_exports.as_array))
        self.wrap(Tensor, "__cuda_array_interface__", self.through(_exports.as_interface))
        self.wrap(torch.autograd.function.BackwardCFunction, "saved_tensors", self.unpacking)
        self.undo.callback(nn.modules.module.register_module_parameter_registration_hook(self.registered).remove)
        self.undo.callback(register_optimizer_step_pre_hook(self.before_step).remove)

    def detach(self) -> None:
        self.attached = False
        self.undo.close()

    def active(self) -> bool:
        return not torch.compiler.is_compiling() and self.attached

    def wrap(self, owner: object, name: str, wrapping: Callable[[Function], Function]) -> None:
        """Replaces a function, a method or a read-only property."""
        original, inherited = getattr(owner, name), name not in vars(owner)
        function = functools.wraps(original)(wrapping(original)) if callable(original) else wrapping(original.__get__)
        _private.never_compile(function, callees_too=False)
        wrapper = function if callable(original) else property(function)
        setattr(owner, name, wrapper)

        @self.undo.callback
        def unwrap() -> None:
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if inherited else setattr(owner, name, original)

    def calling(self, original: Function) -> Function:
        # PyTorch's profiler takes a local named `self` out of this frame, and crashes without one.
        def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(self, *args, **kwargs)
            leave = enter(self, (args, kwargs))
            if leave is None:
                return original(self, *args, **kwargs)
            try:
                return original(self, *args, **kwargs)
            finally:
                leave()

        def enter(module: nn.Module, inputs: object) -> Callable[[], None] | None:
            ticker = self.session.ticker_for(module) if self.attached else None
            return None if ticker is None else ticker.enter(module, inputs)

        _private.never_compile(enter)
        return call

    def around(self, before: Function | None, after: Function | None) -> Callable[[Function], Function]:
        """A wrapping that tells the session of a call, with its first argument, before it starts or once it is done."""

        def wrapping(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if before is not None and self.active():
                    before(*args[:1])
                result = original(*args, **kwargs)
                if after is not None and self.active():
                    after(*args[:1])
                return result

            return call

        for function in filter(None, (before, after)):
            _private.never_compile(function)
        return wrapping

    def converted(self, module: nn.Module) -> None:
        self.session.take_in(_private.own_parameters(module), ())

    def registered(self, module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        """A module initialises its parameters after it has registered them all, so those stay."""
        if parameter is not None and self.active():
            self.tame_transformers()
            self.session.take_in([parameter], [parameter, *_private.own_parameters(module)])

    def tame_transformers(self) -> None:
        """`from_pretrained` converts weights on threads that run ahead of us, and reserves GPU memory for the whole
        model before it loads any. Both only save time. It builds the model first, so this comes soon enough."""
        loader = None if self.tamed else sys.modules.get("transformers.modeling_utils")
        if loader is not None:
            self.tamed = True
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
            if hasattr(loader, "caching_allocator_warmup"):
                self.wrap(loader, "caching_allocator_warmup", lambda _: lambda *_, **__: None)

    def forbidding(self, original: Function) -> Function:
        def forbid(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and self.session.ticker is not None:
                _private.withdraw_saved_tensor_hooks(self.session.ticker.pack)  # The next module puts them back.
            return original(*args, **kwargs)

        return forbid

    def through(self, handler: Function) -> Callable[[Function], Function]:
        """A wrapping for a function of a tensor, which hands it and its arguments to `handler`."""

        def wrapping(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                plain = self.active() and args and isinstance(args[0], Tensor)
                return handler(original, *args, **kwargs) if plain else original(*args, **kwargs)

            return call

        return wrapping

    def instead(self, handler: Function) -> Callable[[Function], Function]:
        """The same for any function."""
        return lambda original: lambda *args: handler(original, *args) if self.active() else original(*args)

    def unpacking(self, original: Function) -> Function:
        def saved_tensors(context: object) -> Any:
            ticker = self.session.ticker if self.active() else None
            return original(context) if ticker is None else ticker.unpack_all(lambda: original(context))

        return saved_tensors

    def before_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        cell = _private.step_cell(optimizer) if self.active() else None
        if cell is None or cell.cell_contents in self.steps:
            return
        own_step = cell.cell_contents

        def step(*args: Any, **kwargs: Any) -> Any:
            return self.session.step(own_step, *args, **kwargs) if self.active() else own_step(*args, **kwargs)

        self.steps.add(step)
        cell.cell_contents = step
        self.undo.callback(setattr, cell, "cell_contents", own_step)
