"""offplan.load, and closing what it returns."""

import itertools
import signal
import subprocess
import sys

import offplan
import pytest
import torch
from harness import Stages, execute
from models import Net, batch, train
from offplan._memory.buffers import Buffer
from offplan._step import ticks


@pytest.fixture(scope="module")
def stages(folder):
    return Stages(folder)


@pytest.fixture(scope="module")
def plan(stages):
    """With small slices, the smallest limit has too little room for all of the weights or all of the state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ticks, "CPU_SLICE_BYTES", 1 << 18)
        stages.record(lambda see: train(see, Net()))
        stages.generate()
        yield stages.plan


def twice(see, model, optimizer, between=lambda: None):
    train(see, model, optimizer)
    between()
    train(see, model, optimizer, steps=2)


def built():
    model = Net()
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("early", [True, False])
def test_load_runs_the_plan_and_close_gives_back_an_ordinary_model(plan, early):
    def script(see):
        call = torch.nn.Module.__call__
        runtime = offplan.load(plan) if early else None
        model, optimizer = built()
        runtime = runtime or offplan.load(plan, model, optimizer)

        def close():
            runtime.close()
            runtime.close()
            assert torch.nn.Module.__call__ is call
            assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
            with open("/proc/self/maps") as maps:
                assert not [line for line in maps if "rw-s" in line and "/var/tmp" in line and "(deleted)" in line]

        twice(see, model, optimizer, close)
        see.stats = runtime.stats()

    run = execute(script)
    assert run.seen == execute(lambda see: twice(see, *built())).seen
    assert (run.stats["steps"], run.stats["steps_off_plan"]) == (7, 0)
    assert run.stats["stored_bytes"]["state"] > 0


def test_plans_load_one_after_another_but_not_together(plan):
    def script(see):
        model, optimizer = built()
        for steps in (7, 2):
            with offplan.load(plan, model, optimizer) as runtime:
                with pytest.raises(offplan.Error, match="already in force"):
                    offplan.load(plan)
                train(see, model, optimizer, steps=steps)
            assert runtime.stats()["fetched_bytes"]["parameter"] > 0

    assert execute(script).seen == execute(lambda see: twice(see, *built())).seen


def test_closing_from_a_signal_handler_that_interrupts_a_move(plan):
    def script(see):
        runtime, moves, move = offplan.load(plan), itertools.count(), Buffer.move
        signal.signal(signal.SIGTERM, lambda *_: runtime.close())

        def interrupted(*arguments):
            if next(moves) == 50:
                signal.raise_signal(signal.SIGTERM)
            move(*arguments)

        Buffer.move = interrupted
        twice(see, *built())
        assert next(moves) > 50
        assert runtime.stats()["steps"] < 7

    assert execute(script).seen == execute(lambda see: twice(see, *built())).seen


def test_a_graph_outlives_the_runtime(plan):
    def script(see, load=offplan.load):
        runtime = load(plan)
        model, _ = built()
        loss = model(torch.arange(160))
        if runtime:
            runtime.close()
        loss.backward()
        see([p.grad for p in model.parameters()])

    assert execute(script).seen == execute(lambda see: script(see, lambda _: None)).seen


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"width": 192}, "embed.weight float32[256,128] where the script has embed.weight float32[256,192]"),
        ({"layers": 4}, "head.weight float32[256,128] where the script has blocks.3.norm.weight"),
    ],
)
def test_a_plan_for_another_model_is_refused_before_any_update(stages, plan, other, difference):
    def script(see):
        model = Net(**other)
        see(model)
        try:
            train(lambda *_: None, model)
        finally:
            see(model)

    run = stages.run(script, fails=True)
    assert f"{plan}: the plan is for another model" in run.error
    assert difference in run.error
    assert run.seen[0] == run.seen[1]


def test_a_plan_for_another_device_is_refused(stages, plan):
    run = stages.run(lambda see: train(see, Net().to("meta"), data=lambda step: batch(step).to("meta")), fails=True)
    assert f"{plan}: the plan is for the cpu device, and the model is on meta; record" in run.error


def test_wrong_arguments_are_named(plan):
    def script(see):
        with pytest.raises(offplan.Error, match=r"missing\.plan"):
            offplan.load("missing.plan")
        with pytest.raises(TypeError, match="in that order"):
            offplan.load(plan, *reversed(built()))
        offplan.load(plan).close()

    execute(script)


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import offplan, sys; assert 'torch' not in sys.modules"], check=True)
