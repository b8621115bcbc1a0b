"""What a recording needs, and what a plan. A tape is for each session to add."""

from __future__ import annotations

import timeit

import torch

from offplan import _native
from offplan._features.checkpoints import regions
from offplan._features.checkpoints.reuse import Reuse
from offplan._features.compiled import passes
from offplan._features.compiled.graphs import Graphs
from offplan._features.early.updates import EarlyUpdates
from offplan._features.host.updates import HostUpdates
from offplan._features.inference.calls import Streamer
from offplan._features.inference.narrow import NarrowWeights
from offplan._features.losses import logits
from offplan._features.losses.in_place import InPlace
from offplan._step.features import ENTER, SAVE, Feature
from offplan._step.run import Run
from offplan._step.ticks import Ticker


def for_recording(run: Run, ticker: Ticker) -> list[Feature]:
    return [Graphs(run.operations), Reuse(ticker), logits.IdleLogits(ticker), InPlace(ticker)]


def describe(
    ticker: Ticker, lines: list[str], command: str
) -> tuple[list[tuple[str, str, int]], list[str], str, str, float]:
    """For a profile. What a plan costs the host is mostly the interpreter's time, so that is sampled."""
    python_s = min(timeit.repeat(lambda: sorted(str(n) for n in range(2000)), number=1, repeat=50))
    return ticker.models.table, lines, command, f"PyTorch {torch.__version__}", python_s


def for_plan(run: Run, ticker: Ticker) -> list[Feature]:
    """A feature that ticks needs a plan that has its ticks."""
    engine = ticker.engine
    casts, (on_host, master) = _native.inference_casts(engine), _native.host_plan(engine)
    saves = engine.planned_labels(SAVE)
    return [
        Graphs(run.operations, any(label.endswith(passes.SUFFIX) for label in saves | engine.planned_labels(ENTER))),
        *([Reuse(ticker)] if any(label.endswith(regions.SUFFIX) for label in saves) else ()),
        *([logits.IdleLogits(ticker)] if logits.LABEL in saves else ()),
        *([EarlyUpdates(run.operations)] if engine.has_fallback() else ()),
        *([HostUpdates(run.updater, on_host, master)] if on_host else ()),
        InPlace(ticker) if casts is None else Streamer(run),
        *([NarrowWeights(ticker, casts)] if casts else ()),
    ]
