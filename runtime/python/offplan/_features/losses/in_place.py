"""The backward pass of `log_softmax` holds three tensors of the logits' size, and is the peak of many a step. One of
them is the incoming gradient, which is dead afterwards. So the same kernel writes its result over that."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._memory import exports
from offplan._step.features import Feature
from offplan._step.ticks import Ticker
from offplan._torch import operators

NODE = "LogSoftmaxBackward0"
TRIED_ROWS = 4


class InPlace(Feature):
    current: ClassVar[InPlace | None] = None
    # The references to a gradient that only its node has, or the thread that is finding those out.
    unshared: ClassVar[object] = None
    agrees: ClassVar[dict[object, bool]] = {}  # For each form of the rows: whether the kernel may overwrite them.

    def __init__(self, ticker: Ticker) -> None:
        self.ticker = ticker
        InPlace.current = self
        for key in ("AutogradCPU", "AutogradCUDA"):  # A dispatch mode comes later, and would add references.
            operators.register_once("aten::_log_softmax_backward_data", key, overwriting)

    def before_backward(self) -> None:
        """Not sooner, since it would start autograd's threads."""
        if not isinstance(InPlace.unshared, tuple) and self.ticker.hooks_autograd:
            self.ticker.call(differentiate_sample)

    def may_overwrite(self, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> bool:
        if _torch.node_name() != NODE or _torch.is_transformed():
            return False
        if not self.ticker.attends() or torch.is_grad_enabled() or gradient.device != self.ticker.device.where:
            return False
        if not all(_torch.is_plain(tensor) and tensor.is_contiguous() for tensor in (gradient, output)):
            return False
        storage, control = gradient.untyped_storage(), (empty := gradient.new_empty(0)).untyped_storage()
        if sys.getrefcount(storage) != sys.getrefcount(control):
            return False
        del empty
        is_alone = _torch.tensor_count(_torch.key_of(storage)) == 1 and not exports.may_change_unseen(storage)
        fits = storage.nbytes() == gradient.nbytes >= _native.MIN_BYTES and gradient.dtype == output.dtype == dtype
        if not (is_alone and fits and storage.resizable() and dim in (-1, gradient.dim() - 1)):
            return False
        form = gradient.device, dtype, gradient.shape[-1]
        if form not in self.agrees:
            self.agrees[form] = tolerates_overwriting(*(t.view(-1, form[2])[:TRIED_ROWS] for t in (gradient, output)))
        return self.agrees[form]

    def close(self) -> None:
        InPlace.current = None if InPlace.current is self else InPlace.current


def tolerates_overwriting(rows: Tensor, output: Tensor) -> bool:
    """The values of the first rows could all be zero."""
    sample = rows + torch.linspace(-1, 2, rows.shape[1], dtype=rows.dtype, device=rows.device)
    apart = operators.log_softmax_backward(sample, output, torch.empty_like(sample))
    return torch.equal(
        apart.view(torch.uint8), operators.log_softmax_backward(sample, output, sample).view(torch.uint8)
    )


def differentiate_sample() -> None:
    node = _torch.forward_node()
    with _torch.out_of_all_modes(), torch.enable_grad(), _torch.saved_tensor_hook(Tensor.detach):
        sample = torch.zeros(1, 2, dtype=torch.float32, device="cpu", requires_grad=True)
        loss = torch.nn.functional.cross_entropy(sample, torch.zeros(1, dtype=torch.int64, device="cpu"))
        try:
            InPlace.unshared = threading.get_ident()
            torch.autograd.grad(loss, sample)
        finally:
            InPlace.unshared = InPlace.unshared if isinstance(InPlace.unshared, tuple) else None
    _torch.set_forward_node(node)


def overwriting(proceed: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: torch.DispatchKeySet, gradient: Tensor, /, *args: Any) -> Any:
        """A debugger adds as many references to one argument as to another."""
        feature = InPlace.current
        references = _torch.use_count(gradient), sys.getrefcount(gradient) - sys.getrefcount(keys)
        if InPlace.unshared == threading.get_ident():
            InPlace.unshared = references
        if feature is not None and references == InPlace.unshared and feature.may_overwrite(gradient, *args):
            return operators.log_softmax_backward(gradient, args[0], gradient)
        return proceed(keys, gradient, *args)

    return kernel
