"""Attaches a session to torch.distributed. A script that does not use it pays for none of this."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from offplan._features.parallel.collectives import Collectives
from offplan._features.parallel.replicas import Replicas
from offplan._features.parallel.shards import Shards
from offplan._memory.buffers import GRADIENT
from offplan._step.ticks import Ticker
from offplan._torch import parallel as _private_parallel
from offplan._torch import tensors as _private
from offplan._torch.imports import Imports

if TYPE_CHECKING:
    from offplan._step.hooks import Function, Hooks


class ZeroGradients(_private.FunctionMode):
    """Takes in the gradients that are made for a step that only creates state, one by one."""

    def __init__(self, ticker: Ticker) -> None:
        self.ticker, self.watching = ticker, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.zeros_like and self.watching:
            self.ticker.take_in([result], GRADIENT)
        return result


class Parallel:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.collectives, self.replicas, self.shards = Collectives(hooks), Replicas(hooks), Shards(hooks)
        self.creating_state = False
        self.zeros: ZeroGradients | None = None
        imports = {
            _private_parallel.FUNCTIONAL_MODULE: self.collectives.attach_functional,
            _private_parallel.FSDP_MODULE: self.shards.attach,
            _private_parallel.CHECKPOINT_MODULE: self.attach_checkpoints,
        }
        hooks.undo.callback(Imports(imports).close)

    def attach_checkpoints(self, module: object) -> None:
        self.hooks.wrap(module, _private_parallel.CREATE_STATE, self.creating)

    def creating(self, original: Function) -> Function:
        """To have state to load into, a distributed checkpoint steps the optimizer on zero gradients. That comes before
        the model has been seen, and is no step of the training."""

        def create(optimizer: Optimizer) -> Any:
            ticker = self.hooks.session.ticker
            try:
                self.creating_state = True
                if ticker is None or not ticker.attends():
                    return original(optimizer)
                with ZeroGradients(ticker) as self.zeros:
                    return original(optimizer)
            finally:
                self.creating_state, self.zeros = False, None

        return create

    def create_state(self, own_step: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        updater, zeros, self.zeros = self.hooks.session.updater, self.zeros, None
        if updater is None or zeros is None:
            return own_step(optimizer, *args, **kwargs)
        zeros.watching = False
        return updater.create_state(own_step, optimizer, args, kwargs)
