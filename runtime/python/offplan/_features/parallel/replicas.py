"""DistributedDataParallel. Its reducer all-reduces buckets out of our sight, so those stay in place.

With `gradient_as_bucket_view` the buckets are the gradients. Without it, the reducer copies each gradient into its
bucket as it becomes ready, and copies them all back when backward ends. Each of those copies gets a tick, or they would
need all gradients on the device at once.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from offplan import _native, _torch
from offplan._memory import exports
from offplan._memory.buffers import GRADIENT
from offplan._step.features import ACCUMULATE
from offplan._step.run import Run
from offplan._step.ticks import Ticker
from offplan._torch import parallel, patches
from offplan._torch.patches import Function


class CopyingBack(_torch.Observer):
    def __init__(self, ticker: Ticker) -> None:
        super().__init__()
        self.ticker = ticker

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        buffer = self.ticker.buffers.find(args[0]) if func is torch.ops.aten.copy_.default else None
        if buffer is not None and buffer.kind == GRADIENT and buffer.name is not None:
            self.ticker.tick(ACCUMULATE, buffer.name, (buffer,))


class Replicas:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.known: weakref.WeakKeyDictionary[DistributedDataParallel, list[nn.Parameter]] = weakref.WeakKeyDictionary()
        self.bucket_bytes = 0
        self.task = -1  # The backward pass whose end is being awaited.

    def attach(self) -> None:
        own = self.run.patches
        own.apply(
            {patches.REPLICATE: self.wrapping, patches.AFTER_REPLICA_FORWARD: own.around(None, self.after_forward)}
        )

    def wrapping(self, original: Function) -> Function:
        def wrap(ddp: object, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            if self.run.patches.active() and isinstance(module, nn.Module):
                self.make_room(module)
            original(ddp, module, *args, **kwargs)

        return wrap

    def make_room(self, module: nn.Module) -> None:
        """The constructor broadcasts copies of the weights, and then allocates the buckets."""
        ticker = self.run.ticker
        if ticker is not None and ticker.attends():
            sizes = [buffer.size for buffer in ticker.buffers.find_all(module.parameters())]
            ticker.call(_native.bring_in, ticker.engine, (), sum(sizes) + 2 * max(sizes, default=0))

    def after_forward(self, ddp: DistributedDataParallel) -> None:
        if ddp not in self.known:
            self.known[ddp] = parallel.replicated_parameters(ddp)
            self.bucket_bytes = sum(parameter.nbytes for parameters in self.known.values() for parameter in parameters)
            for parameter in self.known[ddp]:
                self.run.patches.undo.callback(parameter.register_post_accumulate_grad_hook(self.gradient_ready).remove)
        self.keep_buckets()  # The second pass has rebuilt them.

    def keep_buckets(self) -> None:
        with _torch.unseen():
            for ddp, parameters in list(self.known.items()):
                for parameter in parameters if ddp.gradient_as_bucket_view else ():
                    if parameter.grad is not None and parallel.is_view(parameter.grad):
                        exports.leave_in_place(parameter.grad.untyped_storage(), "in DDP's buckets")

    def gradient_ready(self, _parameter: Tensor) -> None:
        """Comes before the reducer's hook, so the callback comes before the reducer's too."""
        if self.task != _torch.backward_task():
            self.task = _torch.backward_task()
            _torch.queue_callback(self.before_copying_back)

    def before_copying_back(self) -> None:
        _torch.queue_callback(self.keep_buckets)
        ticker = self.run.ticker
        if ticker is None or not ticker.attends():
            return
        names = (name for kind, name in ticker.buffers.by_name if kind == GRADIENT)
        copies = not all(ddp.gradient_as_bucket_view for ddp in self.known)
        if copies and not all(ticker.passes_over(ACCUMULATE, name) for name in names):
            parallel.push_for_callbacks(CopyingBack(ticker))


for _hook in (Replicas.gradient_ready, Replicas.before_copying_back, Replicas.keep_buckets):
    _torch.never_compile(_hook)
