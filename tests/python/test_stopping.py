"""Where a recording stops its script. tests/cli/test_ending.py has what the launcher then does."""

import contextlib
import ctypes
import json
import os
import threading
import time
from pathlib import Path

import jobs
import pytest
import torch
import torch.distributed as dist
from harness import MIB
from models import Net, batch, train
from offplan._session.session import Session
from offplan._torch import ranks
from torch import nn

RECORDED = 3  # With one timed step.


def with_two_optimizers():
    model = Net(1)
    first, second = torch.optim.SGD(model.embed.parameters()), torch.optim.SGD(model.head.parameters())
    return lambda: model(batch(0)).backward(), lambda: (first.step(), second.step(), nn.ReLU()(torch.ones(1)))


def by_hand():
    model = Net(1)
    return lambda: model(batch(0)).backward(), lambda: model.head.weight.data.add_(1)


def without_modules():
    weight = torch.ones(256, 256, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    return lambda: (weight @ weight).sum().backward(), lambda: (optimizer.step(), weight.norm())


def without_backward():
    weight = torch.ones(256, 256, requires_grad=True)
    weight.grad = torch.ones(256, 256)
    return torch.optim.SGD([weight]).step, lambda: None


@pytest.mark.parametrize("habit", [with_two_optimizers, by_hand, without_modules, without_backward])
def test_the_last_step_is_whole_and_nothing_follows(stages, habit):
    def script(see):
        begin, end = habit()
        try:
            for step in range(10):
                begin()
                see.notes["begun"] = step + 1
                end()
                see.notes["ended"] = step + 1
        finally:
            see.notes["finally"] = True

    assert stages.record(script, steps=1).notes == {"begun": RECORDED, "ended": RECORDED}
    assert stages.profile.exists()


def test_ctrl_c_in_a_timed_step_writes_no_profile(stages):
    def script(see):
        train(see, Net(1), steps=RECORDED)
        raise KeyboardInterrupt

    stages.record(script, steps=3, fails=True)
    assert not stages.profile.exists()


@contextlib.contextmanager
def launched(stages, **more):
    """Gives a launcher's settings, and its trail."""
    with open(ctypes.CDLL(None).memfd_create(b"offprof", 0)) as trail:
        path = f"/proc/{os.getpid()}/fd/{trail.fileno()}"
        yield {"mode": "record", "output": str(stages.profile), "steps": 1, "command": "", "trail": path, **more}, trail


def test_a_server_that_makes_no_further_call_is_stopped_too(stages):
    def script(_see):
        model = nn.Linear(256, 256)
        thread = threading.Thread(target=lambda: [model(torch.ones(256)) for _ in range(3)])
        thread.start()
        thread.join()

    with launched(stages, calls=3) as (settings, trail):
        stages.execute(script, settings)
        assert trail.read().splitlines()[:2] == ["recorded", "stop 5"]
    assert stages.query("SELECT count(*) FROM calls") == [(3,)]


def test_a_script_that_ends_after_a_timed_step_ends_the_command(stages):
    with launched(stages) as (settings, trail):
        stages.execute(lambda see: train(see, Net(1), steps=RECORDED), {**settings, "steps": 3})
        assert trail.read().split()[:2] == ["recorded", "stop"]


@pytest.mark.any_device
@pytest.mark.parametrize("calls", [None, 3])
def test_a_script_runs_on_exactly_under_a_plan_in_the_memory_of_its_recording(stages, calls):
    def script(see):
        model = Net(2, 512)
        if calls:
            with torch.no_grad():
                see([model(batch(step)) for step in range(6)])
        else:
            train(lambda loss, *_: see(loss if torch.is_tensor(loss) else None), model, steps=5)
        if Session.current is not None:
            engine = Session.current.ticker.engine
            see.notes.update(json.loads(engine.stats()), is_recording=engine.is_recording())

    settings = {"mode": "record", "output": str(stages.profile), "steps": 1, "command": "", "calls": calls}
    stopped = stages.execute(script, settings)
    stages.profile.unlink()
    onward = stages.execute(script, {**settings, "run_on": True})
    assert onward.seen == stages.execute(script).seen
    assert onward.peak <= stopped.peak + 4 * MIB
    assert onward.notes["predicted_peak_bytes"] and not onward.notes["is_recording"], onward.messages
    assert onward.notes["steps_off_plan"] == 0, onward.messages


def test_a_later_script_of_the_command_is_left_alone(stages):
    with launched(stages, run_on=True) as (settings, _):
        Path(settings["trail"]).write_text("recorded\n")
        assert not stages.execute(lambda see: train(see, Net(1), steps=RECORDED), settings).messages
    assert not stages.profile.exists()


def test_a_node_waits_for_the_others_to_stop(stages):
    def script(see):
        def after(step):
            if step == RECORDED - 1 and dist.get_rank() == 1:
                while not ranks.add_to_job_counter("stopped", 0):
                    time.sleep(0.01)
                time.sleep(0.2)
                see.notes["other lives"] = os.path.exists(f"/proc/{int(jobs.store.get('pid'))}/exe")

        if dist.get_rank() == 0:
            jobs.store.set("pid", str(os.getpid()))
        train(see, Net(1), after=after)

    settings = {"mode": "record", "output": str(stages.profile), "steps": 1, "command": "", "spill_dir": None}
    assert jobs.execute(script, settings)[1].notes == {"other lives": True}
