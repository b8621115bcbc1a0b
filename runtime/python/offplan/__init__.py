"""Train within a memory limit, with the same results. Importing this package does not import PyTorch."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from offplan._move import Move
from offplan._native import VERSION, Error

if TYPE_CHECKING:
    import torch

    from offplan._features.sleep.requests import Request
    from offplan._session.limited import LimitedSession

__all__ = ["Error", "Move", "Runtime", "auto", "load", "sleep", "wake"]
__version__ = VERSION


class Runtime:
    """A plan in force, as `load` and `auto` return it. Leaving it as a context manager closes it."""

    def __init__(
        self, session: LimitedSession, model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self._session = session
        self._model = None if model is None else weakref.ref(model)
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)

    def sleep(self, *, weights: bool = True, gradients: bool = True, state: bool = True, wait: bool = True) -> Move:
        """As `offplan.sleep`, for the model that `load` was given, or else for every model that has been called."""
        from offplan._features.sleep import requests

        return requests.sleep(self._request(weights, gradients, state), wait)

    def wake(self, *, weights: bool = True, gradients: bool = True, state: bool = True, wait: bool = True) -> Move:
        """Puts these tensors back where the plan has them."""
        from offplan._features.sleep import requests

        return requests.wake(self._request(weights, gradients, state), wait)

    def _request(self, weights: bool, gradients: bool, state: bool) -> Request:
        from offplan._features.sleep import requests

        model = None if self._model is None else self._model()
        optimizer = None if self._optimizer is None else self._optimizer()
        return requests.request_of(self._session, model, optimizer, (weights, gradients, state))

    def switch(self, plan: str | os.PathLike[str]) -> None:
        """Puts another plan for the same model in force, between two steps. If that fails, the old one stays."""
        self._session.switch(os.path.abspath(plan))

    def stats(self) -> dict[str, Any]:
        """Measured against predicted peak and step time, bytes moved, stalls, and steps that left the plan."""
        return self._session.stats()

    def close(self) -> None:
        """Brings every tensor back to the device and detaches from PyTorch. Closing twice does nothing."""
        self._session.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    plan: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    spill_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
) -> Runtime:
    """Runs the training that follows under a plan, as `offplan run` does.

    Called before the model is built, it keeps the building within the limit too. A model and an optimizer that exist
    already are found when they are first used; passing them lets their tensors move out at once.
    """
    from offplan._session.launch import load_plan

    return Runtime(load_plan(plan, model, optimizer, spill_dir, strict), model, optimizer)


def auto(
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    limit: int | str | None = None,
    host_limit: int | str | None = None,
    policy: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    host_update: bool = False,
    master_dtype: str | None = None,
    calls: int | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    stats: str | os.PathLike[str] | None = None,
    strict: bool = False,
    plan: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
) -> Runtime:
    """Records the first steps of the training that follows, plans, and goes on under the plan, as `offplan auto` does.

    The options are the command's, with `settings` for `--set` and `plan` for `-o`. A second call, as when a notebook's
    cell is run again, changes the options and keeps what has been recorded.
    """
    from offplan._session.launch import start_auto

    values = {
        "--limit": limit,
        "--host-limit": host_limit,
        "--policy": policy,
        "--master-dtype": master_dtype,
        "--calls": calls,
        "--spill-dir": spill_dir,
        "--stats": stats,
        "-o": plan,
        "--profile": profile,
    }
    words = [flag for flag, given in (("--host-update", host_update), ("--strict", strict)) if given]
    for flag, value in values.items():
        words += [] if value is None else [flag, os.fspath(value) if isinstance(value, os.PathLike) else str(value)]
    for key, setting in (settings or {}).items():
        words += ["--set", f"{key}={str(setting).lower() if isinstance(setting, bool) else setting}"]
    return Runtime(start_auto(words, model, optimizer), model, optimizer)


def _request_for(
    model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None, parts: tuple[bool, bool, bool]
) -> Request:
    from offplan._features.sleep import requests
    from offplan._session.session import Session

    return requests.request_for(Session.current, model, optimizer, parts)


def sleep(
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    weights: bool = True,
    gradients: bool = True,
    state: bool = True,
    wait: bool = True,
    spill_dir: str | os.PathLike[str] | None = None,
) -> Move:
    """Moves a model's weights and gradients and an optimizer's state off the device, and returns their memory.

    The tensors can still be read and written, only more slowly. With `wait=False` the copies only start, and the
    memory is returned by the result's `wait`. It works with or without a plan in force.
    """
    from offplan._features.sleep import requests

    return requests.sleep(_request_for(model, optimizer, (weights, gradients, state)), wait, spill_dir)


def wake(
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    weights: bool = True,
    gradients: bool = True,
    state: bool = True,
    wait: bool = True,
) -> Move:
    """Brings back what `sleep` has moved or, under a plan, puts it back where the plan has it.

    With `wait=False` the copies only start. The model's next call and the next update wait for what they need.
    """
    from offplan._features.sleep import requests

    return requests.wake(_request_for(model, optimizer, (weights, gradients, state)), wait)
