"""What the script's other threads may be doing."""

from __future__ import annotations

import sys
import threading

# A thread whose innermost frame is in one of these is waiting, or moving bytes that are not tensors.
WAITING_MODULES = frozenset(
    {
        "threading",
        "queue",
        "selectors",
        "socket",
        "subprocess",
        "multiprocessing.connection",
        "concurrent.futures.thread",
    }
)
# The thread that trains is blocked here while autograd's threads tick.
BACKWARD_MODULE = "torch.autograd.graph"
# The threads of these packages log, or pass batches on.
SERVICE_PACKAGES = frozenset({"logging", "mlflow", "multiprocessing", "tensorboard", "torch", "tqdm", "wandb"})


def _may_draw(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    package = (getattr(code, "__module__", None) or "").partition(".")[0]
    foreign = type(thread).__name__ == "_DummyThread"  # Such as autograd's.
    return not (foreign or package in SERVICE_PACKAGES)


def others_may_draw() -> bool:
    """Whether another thread could use the global random generator, in the middle of a call or of its replay."""
    return any(_may_draw(thread) for thread in threading.enumerate() if thread is not threading.current_thread())


def others_are_busy(in_backward_too: bool = False) -> bool:
    """Whether another thread may be inside a PyTorch operation, whose operands must then stay in place."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    modules = {frame.f_globals.get("__name__") for frame in frames.values()}
    return any(name not in WAITING_MODULES and (in_backward_too or name != BACKWARD_MODULE) for name in modules)
