"""Autograd's state, and its hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from offplan import _native

_C: Any = torch._C

# Changes with each operation that autograd records on this thread.
forward_node: Callable[[], int] = _C._autograd._get_sequence_nr
set_forward_node = _native.set_forward_node
backward_task: Callable[[], int] = _C._current_graph_task_id
# Much cheaper than asking about one device.
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled


def in_backward() -> bool:
    return backward_task() != -1


def node_name() -> str | None:
    """Of the one that backward is running on this thread."""
    node = _C._current_autograd_node()
    return None if node is None else str(node.name())


def receivers() -> list[Any]:
    """Where the results of the node that backward is running go: to a leaf, to another node, or None for nowhere."""
    node = _C._current_autograd_node()
    return [getattr(after, "variable", after) for after, _ in (() if node is None else node.next_functions)]


def queue_callback(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def refuse_modified(tensor: Tensor, saved_version: int) -> NoReturn:
    """In autograd's own words."""
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
        f"expected version {saved_version} instead."
    )


def has_gradient_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> bool:
    hooks = parameter._post_accumulate_grad_hooks
    return bool(hooks) and hook in hooks.values()  # type: ignore[union-attr]


def gradient_hook_count(parameter: Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())


def ensure_saved_tensor_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
    """Puts hooks at the bottom of this thread's stack of them, if it is empty. They stay, so that they also see what
    the script computes outside its modules, such as the loss."""
    autograd = _C._autograd
    if autograd._top_saved_tensors_default_hooks(True) is None and autograd._saved_tensors_hooks_is_enabled():
        autograd._push_saved_tensors_default_hooks(pack, unpack)


def is_saving_through(pack: Callable[[Tensor], Any]) -> bool:
    top = _C._autograd._top_saved_tensors_default_hooks(True)
    return top is not None and top[0] == pack


def withdraw_saved_tensor_hooks(pack: Callable[[Tensor], Any]) -> None:
    if is_saving_through(pack):
        _C._autograd._pop_saved_tensors_default_hooks()


@contextmanager
def saved_tensor_hook(pack: Callable[[Tensor], object]) -> Iterator[None]:
    """It unpacks too. Unlike the public context, it works where hooks are forbidden."""
    autograd = _C._autograd
    forbidden = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    try:
        autograd._push_saved_tensors_default_hooks(pack, pack)
        yield
    finally:
        withdraw_saved_tensor_hooks(pack)
        if forbidden is not None:
            autograd._saved_tensors_hooks_disable(forbidden, False)


def may_cache_casts(device_type: str) -> bool:
    _C.autocast_increment_nesting()
    return _C.autocast_decrement_nesting() > 0 or torch.is_autocast_enabled(device_type)
