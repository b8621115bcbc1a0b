"""Lets a recorded script run on, in the memory that its recording took. A recorder's log would grow with every step."""

from __future__ import annotations

import os
import tempfile

from offplan import _native
from offplan._features.inference.calls import Streamer
from offplan._memory.devices import Budget
from offplan._session.auto import planner
from offplan._step.features import STEP
from offplan._step.run import Run
from offplan._step.ticks import Ticker

FIRST_RECORDER = 0


def generate(profile: str, plan: str, reached: int) -> Budget:
    """The smallest plan serves too if only its slack is above `reached`. The device then has to do without that."""
    words = ["generate", profile, "--json", "--set=early=false", "-o", plan]
    try:
        planner.run([*words, f"--limit={reached}"])
    except planner.RefusedError:
        planner.run([*words, "--limit=min"])
    budget = Budget(*_native.read_plan(os.fsencode(plan))[1:])
    if budget.peak - budget.slack > reached:
        raise _native.Error("the smallest plan needs more memory than the recording did")
    return budget._replace(limit=min(budget.limit, reached), peak=min(budget.peak, reached))


def run_on(run: Run, ticker: Ticker, profile: str) -> None:
    """Between two steps or calls. If it raises, there is no plan, and tensors go on moving as they are needed."""
    engine = ticker.engine
    ticker.call(engine.suspend_recorder)
    ticker.call(engine.close_recorder, FIRST_RECORDER)
    with tempfile.TemporaryDirectory(prefix="offplan-") as folder:
        path = os.path.join(folder, "plan")
        budget = generate(profile, path, ticker.device.memory()[1])
        ticker.call(lambda: engine.use_plan(engine.add_plan(os.fsencode(path))[0], False))
    ticker.device.set_budget(budget)
    if not run.steps:
        run.features.add(Streamer(run))
    ticker.follow_engine()
    if run.steps:
        engine.repeat_step()
        ticker.tick(STEP, "")
