"""Keeps offplan's modes out of the sight of torch.compile, which would compile again for them, or not at all."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

from offplan._torch import lineage, modes, patches
from offplan._torch.imports import Imports

FRAMES = "torch._dynamo.eval_frame"


class _Here(threading.local):
    depth = 0  # Of compiled calls.


class _Process:
    sees_calls = False
    has_cuda_graphs = False  # Some compiled code has asked for them. They bring an allocator of their own.
    listener: Callable[[], None] | None = None  # Hears of each compiled call.


_here, process = _Here(), _Process()


def is_under_way() -> bool:
    """Whether compiled code could meet a mode that this thread entered now."""
    if process.sees_calls:
        return _here.depth > 0
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def _enter(options: dict[str, Any]) -> Callable[[], None]:
    process.has_cuda_graphs |= bool(options.get("triton.cudagraphs"))
    if process.listener is not None:
        process.listener()
    stack, observer, was_numbered = modes.take_function_modes(), modes.current_dispatch_mode(), lineage.is_observing()
    modes.push_function_modes([mode for mode in stack if not isinstance(mode, modes.FunctionMode)])
    if isinstance(observer, modes.Observer):
        observer.__exit__(None, None, None)
    if was_numbered:
        lineage.observe(False)
    _here.depth += 1

    def leave() -> None:
        _here.depth -= 1
        if was_numbered:
            lineage.observe(True)
        if isinstance(observer, modes.Observer) and observer.is_wanted:
            observer.__enter__()
        if ours := [mode for mode in stack if isinstance(mode, modes.FunctionMode)]:
            modes.push_function_modes([*ours, *modes.take_function_modes()])

    return leave


def _attach(context: Any) -> None:
    """Dynamo calls these hooks around each call of what the context has compiled."""
    context.enter_exit_hooks.append(functools.partial(_enter, context.compiler_config or {}))


def _watch_contexts() -> None:
    frames: Any = sys.modules[FRAMES]
    kind = getattr(frames, "OptimizeContext", None)
    if kind is None or not {"enter_exit_hooks", "compiler_config"} <= {*kind.__base__.__init__.__code__.co_names}:
        return
    patches.for_good.apply({patches.MAKE_COMPILER: patches.for_good.around(None, _attach)})
    process.sees_calls = True


@functools.cache
def watch() -> None:
    """For good."""
    is_late = FRAMES in sys.modules
    modes.never_compile(_enter)
    Imports({FRAMES: _watch_contexts})
    for context in gc.get_objects() if is_late and process.sees_calls else ():
        if type(context) is sys.modules[FRAMES].OptimizeContext:
            _attach(context)
