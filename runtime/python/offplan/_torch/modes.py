"""Function modes, dispatch modes, transforms and torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

_C: Any = torch._C
_pyfunctorch: Any = pyfunctorch
_VMAP_MODE = _C._parse_dispatch_key("VmapMode")

current_dispatch_mode: Callable[[], object] = _get_current_dispatch_mode
# Hides our own calls from the script's and our function modes and subclasses.
unseen: Callable[[], AbstractContextManager[object]] = _C.DisableTorchFunction


class FunctionMode(torch.overrides.TorchFunctionMode):
    """One of ours. They are only ever at the bottom of the stack."""


class Observer(TorchDispatchMode):
    """A dispatch mode that changes no operation."""

    supports_higher_order_operators = True
    is_wanted = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch._dynamo, whose 80 MiB would count as the script's."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a function that is first compiled under it would stay eager for good."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(func, "is_view", False):
            self.observe(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """Under a mode of the script's own it cannot leave the stack."""
        self.is_wanted = False
        if current_dispatch_mode() is self:
            self.__exit__(None, None, None)


@contextmanager
def out_of_all_modes() -> Iterator[None]:
    with ExitStack() as guards:
        guards.enter_context(unseen())
        if current_dispatch_mode() is not None:
            guards.enter_context(_C._DisableTorchDispatch())
        if torch.is_inference_mode_enabled():
            guards.enter_context(torch.inference_mode(False))
        if _C._are_functorch_transforms_active():
            guards.enter_context(_pyfunctorch.temporarily_clear_interpreter_stack())
        guards.enter_context(_C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_VMAP_MODE)))
        yield


def _is_below_modes() -> bool:
    """Whether anything but function modes would take part in an operation."""
    return bool(
        _C._len_torch_dispatch_stack()
        or torch.is_inference_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_VMAP_MODE)
    )


def out_of_modes() -> AbstractContextManager[object]:
    """Takes our own computing out of the script's modes and transforms."""
    return out_of_all_modes() if _is_below_modes() else unseen()


def is_transformed() -> bool:
    """Whether a mode or a transform would take part in an operation, and might change or count it."""
    mode = current_dispatch_mode() if _C._len_torch_dispatch_stack() else None
    return bool(
        function_mode_count()
        or not (mode is None or isinstance(mode, Observer))
        or _C._are_functorch_transforms_active()
        or torch.is_inference_mode_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def function_mode_count() -> int:
    return int(_C._len_torch_function_stack())


def remove_function_mode(mode: FunctionMode) -> bool:
    """Takes a mode from wherever it is on this thread's stack. It is not there while it handles a call."""
    stack = take_function_modes()
    push_function_modes([other for other in stack if other is not mode])
    return mode in stack


def take_function_modes() -> list[Any]:
    """Empties the stack. The bottom comes first."""
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


def push_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def never_compile(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Keeps torch.compile from taking one of our hooks for a frame of the script."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def profiler_is_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


never_compile(Observer.__torch_dispatch__)
