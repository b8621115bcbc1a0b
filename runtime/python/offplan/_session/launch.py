"""The two ways in: a command's launcher, and `offplan.load`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from offplan import _native
from offplan._session.planned import PlannedSession
from offplan._session.recording import RecordingSession


def start(settings: dict[str, Any], claim: Callable[[bool], None]) -> None:
    """Runs right after the script's `import torch`."""
    if settings["mode"] == "record":
        session = RecordingSession(
            settings["output"], settings["steps"], settings["spill_dir"], settings["command"], claim
        )
        session.most_calls, session.meeting = settings.get("calls"), settings.get("meeting")
    else:
        PlannedSession(settings["plan"], settings["spill_dir"], settings["strict"], claim, settings["stats"], True)


def load_plan(
    plan: str | os.PathLike[str],
    model: nn.Module | None,
    optimizer: Optimizer | None,
    spill_dir: str | os.PathLike[str] | None,
    strict: bool,
) -> PlannedSession:
    if not isinstance(model, nn.Module | None) or not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "offplan.load takes a plan's path, a torch.nn.Module and a torch.optim.Optimizer, in that order"
        )
    if (slept := sys.modules.get("offplan._features.sleep.requests")) is not None:
        slept.make_way()
    if isinstance(PlannedSession.current, RecordingSession):
        raise _native.Error("a script cannot load a plan while it is being recorded; skip offplan.load for that run")
    folder = None if spill_dir is None else os.path.abspath(spill_dir)
    session = PlannedSession(os.path.abspath(plan), folder, strict, lambda _: None)
    try:
        if model is not None:
            session.take_in(list(model.parameters()), ())
        if optimizer is not None:
            session.take_in_optimizer(optimizer)
    except BaseException:
        session.close()
        raise
    return session
