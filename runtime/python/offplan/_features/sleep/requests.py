"""`sleep` and `wake`, from the public call to the engine."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offplan import _native, _torch
from offplan._features.sleep.pause import Pause
from offplan._features.sleep.selection import Parts, Selection, select
from offplan._features.sleep.sleepers import EXPORTED, Sleeper, Unplanned
from offplan._memory import devices
from offplan._memory.buffers import GRADIENT, PARAMETER, STATE, Buffer
from offplan._move import Move
from offplan._step.run import Run

# A sleep that leaves more than this share of its bytes on the device says why.
NOTEWORTHY_SHARE = 0.02
_reasons_given: set[str] = set()


class Request(NamedTuple):
    models: list[nn.Module]
    selection: Selection
    run: Run | None  # The one in force.
    buffers: Sequence[Buffer] = ()  # Its own, besides those of the selection.


def request_for(run: Run | None, model: nn.Module | None, optimizer: Optimizer | None, parts: Parts) -> Request:
    if not isinstance(model, nn.Module | None) or not isinstance(optimizer, Optimizer | None):
        raise TypeError("sleep and wake take a torch.nn.Module and a torch.optim.Optimizer, in that order")
    if model is None and optimizer is None:
        raise TypeError("sleep and wake need a model, an optimizer or both")
    models = [] if model is None else [model]
    return Request(models, select(models, optimizer, parts), run)


def request_of(run: Run, model: nn.Module | None, optimizer: Optimizer | None, parts: Parts) -> Request:
    """For a runtime. Without a model it takes those that it has seen called, or before any, all weights."""
    if not run.patches.attached:
        raise _native.Error("the runtime has been closed; offplan.sleep and offplan.wake work without one")
    if optimizer is None and run.boundaries.anchor is not None:
        optimizer = run.boundaries.anchor()
    if run.ticker is None:
        return Request([], select([], None, parts), run)
    roots = list(run.ticker.models.living_roots().values())
    models = roots if model is None else [model]
    kinds = {kind for kind, wanted in zip((PARAMETER, GRADIENT, STATE), parts, strict=True) if wanted}
    known = [buffer for buffer in run.ticker.buffers.by_key.values() if buffer.kind in kinds]
    buffers = [b for b in known if b.kind == STATE or (model is None and (b.name is not None or not roots))]
    return Request(models, select(models, optimizer, parts), run, buffers)


def _run_sleepers(run: Run, selection: Selection) -> list[Sleeper]:
    ticker = run.open_for(selection.for_passes, run.about_to_train)
    if ticker is not None and (ticker.inside or ticker.capturing):
        raise _native.Error("sleep and wake cannot run while a CUDA graph is being captured, or in a signal handler")
    under_way: list[Sleeper] = [feature for feature in run.features.all if isinstance(feature, Pause)]
    return [] if ticker is None else under_way or [Pause(run.operations)]


def _own_sleepers(places: set[torch.device], opens: bool, spill_dir: str | None) -> list[Sleeper]:
    """What a model on a GPU keeps on the CPU is off its device already."""
    gpus = sorted((place for place in places if devices.kind_of(place) == "cuda"), key=str)
    if others := {place.type for place in places} - {"cuda", "cpu", "meta"}:
        raise _native.Error(f"the model is on {' and '.join(sorted(others))}; only the CPU and CUDA GPUs can sleep")
    sleepers: list[Sleeper] = []
    for place in gpus or [place for place in places if place.type == "cpu"]:
        sleeper = Unplanned.by_device.get(place) or (Unplanned(place, spill_dir) if opens else None)
        if sleeper is not None and spill_dir not in (None, sleeper.spill_dir):
            if any(buffer.away for buffer in sleeper.registry.by_key.values() if not buffer.is_over()):
                raise _native.Error("spill_dir cannot change while anything is asleep; wake it first")
            sleeper.close()
            sleeper = Unplanned(place, spill_dir)
        sleepers += [] if sleeper is None else [sleeper]
    return sleepers


def _sleepers(request: Request, opens: bool, spill_dir: str | None = None) -> list[Sleeper]:
    run, selection = request.run, request.selection
    return _own_sleepers(selection.places, opens, spill_dir) if run is None else _run_sleepers(run, selection)


def _before_step(*_: object) -> None:
    """An update ends a wake that nobody has waited for."""
    if torch.compiler.is_compiling():
        return
    for sleeper in list(Unplanned.by_device.values()):
        sleeper.before_update()


@functools.cache
def _watch_steps() -> None:
    """For good: PyTorch does not let such a hook remove itself."""
    _torch.never_compile(_before_step)
    register_optimizer_step_pre_hook(_before_step)


def _explain(left: Counter[str], total_bytes: int) -> None:
    if left.total() > NOTEWORTHY_SHARE * total_bytes:
        for reason in sorted(left.keys() - _reasons_given):
            _reasons_given.add(reason)
            devices.say(f"{_native.format_size(left[reason])} of tensors cannot sleep: they are {reason}")


def _finish_sleep(move: Move, sleeper: Sleeper, buffers: list[Buffer], unmovable: Counter[str]) -> None:
    move.copied_bytes += sleeper.call(_native.sleep_finish, buffers)
    sleeper.synchronize()
    sleeper.device.release_cache()
    stuck = sleeper.call(_native.asleep_bytes, [buffer for buffer in buffers if not buffer.away])
    move.left_bytes += unmovable.total() + stuck
    _explain(unmovable + Counter({EXPORTED: stuck}), unmovable.total() + sum(buffer.size for buffer in buffers))


def _finish_wake(move: Move, sleeper: Sleeper, buffers: list[Buffer]) -> None:
    move.copied_bytes += sleeper.call(_native.wake_finish, buffers)
    sleeper.synchronize()
    sleeper.awake()
    move.left_bytes += sleeper.call(_native.asleep_bytes, [buffer for buffer in buffers if buffer.away])


def sleep(request: Request, wait: bool, spill_dir: str | os.PathLike[str] | None = None) -> Move:
    move, selection = Move(), request.selection
    for sleeper in _sleepers(request, True, None if spill_dir is None else os.path.abspath(spill_dir)):
        _watch_steps()
        sleeper.before_sleep()
        buffers, unmovable = sleeper.gather(selection.for_passes + selection.for_updates)
        buffers = sorted(dict.fromkeys((*buffers, *request.buffers)), key=lambda buffer: buffer.kind == STATE)
        move.copied_bytes += sleeper.call(_native.sleep_start, buffers)
        move.then(functools.partial(_finish_sleep, move, sleeper, buffers, unmovable))
    if wait:
        move.wait()
    return move


def wake(request: Request, wait: bool) -> Move:
    move, selection = Move(), request.selection
    for sleeper in _sleepers(request, False):
        for_passes = sleeper.registry.find_all(selection.for_passes)
        for_updates = sleeper.registry.find_all(selection.for_updates)
        buffers = list(dict.fromkeys((*for_passes, *for_updates, *request.buffers)))
        move.copied_bytes += sleeper.call(_native.wake_start, buffers)
        move.copied_bytes += sleeper.waking(request.models, for_passes, wait)
        move.then(functools.partial(_finish_wake, move, sleeper, buffers))
    if wait:
        move.wait()
    return move


def make_way() -> None:
    """Comes before a plan is loaded, which takes the tensors over."""
    for sleeper in list(Unplanned.by_device.values()):
        sleeper.close()
