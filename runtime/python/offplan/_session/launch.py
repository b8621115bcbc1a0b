"""The two ways in: a command's launcher, and `offplan.load` or `offplan.auto`."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from offplan import _native, _torch
from offplan._session.auto import planner
from offplan._session.auto.planner import Options
from offplan._session.auto.session import AutoSession
from offplan._session.launcher import Launcher
from offplan._session.limited import LimitedSession
from offplan._session.planned import PlannedSession
from offplan._session.recording import RecordingSession


def options_in(settings: dict[str, Any]) -> Options:
    return Options(**{key: value for key, value in settings.items() if key != "mode"})


def start(settings: dict[str, Any], claim: Callable[[bool], None]) -> None:
    """Runs right after the script's `import torch`."""
    if settings["mode"] == "record":
        launcher = Launcher(settings.get("trail"))
        if launcher.has_recording():  # This is a later part of a command that runs on.
            return
        session = RecordingSession(
            settings["output"], settings["steps"], settings["spill_dir"], settings["command"], claim
        )
        session.most_calls, session.meeting = settings.get("calls"), settings.get("meeting")
        session.launcher, session.runs_on = launcher, settings.get("run_on", False)
    elif settings["mode"] == "auto":
        AutoSession(options_in(settings), claim).reports = True
    else:
        PlannedSession(settings["plan"], settings["spill_dir"], settings["strict"], claim, settings["stats"], True)


def make_way(name: str, model: nn.Module | None, optimizer: Optimizer | None) -> None:
    if not isinstance(model, nn.Module | None) or not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"offplan.{name} takes a torch.nn.Module and a torch.optim.Optimizer, in that order")
    if (slept := sys.modules.get("offplan._features.sleep.requests")) is not None:
        slept.make_way()
    if isinstance(PlannedSession.current, RecordingSession):
        raise _native.Error(f"a script cannot have a plan while it is being recorded; skip offplan.{name} for that run")


def take_in(session: LimitedSession, model: nn.Module | None, optimizer: Optimizer | None) -> LimitedSession:
    try:
        if model is not None:
            session.take_in(_torch.weights(model), ())
        if optimizer is not None:
            session.take_in_optimizer(optimizer)
    except BaseException:
        session.close()
        raise
    return session


def load_plan(
    plan: str | os.PathLike[str],
    model: nn.Module | None,
    optimizer: Optimizer | None,
    spill_dir: str | os.PathLike[str] | None,
    strict: bool,
) -> LimitedSession:
    make_way("load", model, optimizer)
    folder = None if spill_dir is None else os.path.abspath(spill_dir)
    return take_in(PlannedSession(os.path.abspath(plan), folder, strict, lambda _: None), model, optimizer)


def start_auto(words: list[str], model: nn.Module | None, optimizer: Optimizer | None) -> LimitedSession:
    """The command checks its options, and hands them to a stand-in for a script that only prints them."""
    make_way("auto", model, optimizer)
    settings = json.loads(planner.run(["auto", *words, "--", "printenv", "OFFPLAN_LAUNCH"]).stdout)
    options = options_in({**settings, "command": shlex.join([sys.executable, *sys.argv]), "meeting": None})
    if isinstance(session := AutoSession.current, AutoSession):
        session.configure(options)
    else:
        session = AutoSession(options, lambda _: None)
    return take_in(session, model, optimizer)
