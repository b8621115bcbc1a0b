"""Sleep and wake under a recording and under a plan."""

import contextlib
import copy
import functools

import offplan
import pytest
import torch
from harness import DEVICE, MIB, Stages, assert_on_plan, execute
from models import batch, train
from offplan._step import graphs
from sleeping import asleep, built, groups, places, step

pytestmark = pytest.mark.any_device


def ignore(*_, **__):
    pass


def rollouts(see, sleep=offplan.sleep, wake=offplan.wake):
    """Generates with a copy of the model, for longer in each step, in memory that training does not need."""
    model, optimizer = built()
    model.blocks[0].requires_grad_(False)
    model.register_buffer("table", torch.randn(1 << 15, device=DEVICE))
    engine, moves = copy.deepcopy(model), []

    def generate(number):
        moves.append(sleep(model, optimizer))
        assert sleep is ignore or asleep([*groups(model, optimizer)[0], *groups(model, optimizer)[2], model.table])
        engine.load_state_dict(model.state_dict())
        with torch.no_grad():
            see([engine(batch(token, 8)) for token in range(number + 2)], torch.ones(12 * MIB, device=DEVICE).sum())
        wake(model, optimizer, wait=number % 2 == 0)

    generate(0)
    train(see, model, optimizer, after=generate, steps=5)
    see.notes["copied"] = [move and move.copied_bytes for move in moves]
    see.notes["state"] = sum(value.nbytes for value in groups(model, optimizer)[2] if value.dim() > 1)


@pytest.fixture(scope="module")
def recorded(folder):
    stages = Stages(folder)
    stages.record(rollouts, steps=1)
    return stages


@pytest.fixture(scope="module")
def plain():
    return functools.cache(lambda script: execute(lambda see: script(see, ignore, ignore)).seen)


def test_a_recording_leaves_out_what_happens_during_a_sleep(recorded):
    assert recorded.query("SELECT count(*) FROM ticks WHERE label LIKE '%#2%' OR kind = 'operation'") == [(0,)]
    assert recorded.query("SELECT max(unmanaged_bytes) FROM ticks")[0][0] < 32 * MIB  # cuBLAS alone takes 17.


@pytest.mark.parametrize("limit", ["min", "10GiB"])
def test_a_planned_run_stays_exact_and_on_its_plan(recorded, plain, limit):
    recorded.generate(limit)
    run = recorded.run(rollouts)
    assert run.seen == plain(rollouts)
    assert run.stats["steps_off_plan"] == 0
    if limit != "min":
        assert_on_plan(run)
        state = run.notes["state"]
        assert run.notes["copied"][2:] == [state + state // 2] * 4, "frozen weights and buffers are copied only once"


def loaded(plan, given):
    model, optimizer = built()
    model.blocks[0].requires_grad_(False)
    return offplan.load(plan, *((model, optimizer) if given else ())), model, optimizer


@pytest.mark.parametrize("given", [True, False])
def test_a_runtime_sleeps_and_wakes_to_the_plans_placement(recorded, given):
    def script(_):
        runtime, model, optimizer = loaded(recorded.plan, given)

        def between(_):
            tensors = [tensor for group in groups(model, optimizer) for tensor in group]
            runtime.sleep(weights=False, gradients=False, wait=False).wait()
            assert all(places(groups(model, optimizer)[2])) and not asleep(model.parameters())
            runtime.sleep()
            assert asleep(tensors) and runtime.sleep().copied_bytes == 0
            runtime.wake()
            placement = places(tensors)
            assert runtime.wake().copied_bytes == 0
            runtime.sleep()
            runtime.wake()
            assert places(tensors) == placement and False in placement

        train(ignore, model, optimizer, before=between, after=between, steps=3)
        assert runtime.stats()["steps_off_plan"] == 0
        runtime.sleep()
        runtime.close()
        assert not asleep(model.parameters())
        with pytest.raises(offplan.Error, match="has been closed"):
            runtime.wake()

    recorded.generate("10GiB")
    execute(script)


def forgetful(see, sleep=offplan.sleep, wake=offplan.wake):
    """Never wakes, and generates with the model itself."""
    model, optimizer = built()
    model.blocks[0].requires_grad_(False)

    def generate(number):
        sleep(model, optimizer, weights=number % 2 == 0, wait=number < 3)
        with torch.no_grad():
            see(model(batch(number, 8)))
        model.head.weight.data.mul_(0.5)

    train(see, model, optimizer, before=lambda _: sleep(model, optimizer), after=generate, steps=5)


def test_training_wakes_a_planned_run_by_itself(recorded, plain):
    recorded.generate("min")
    run = recorded.run(forgetful, gpu={"overtaking": 1})
    assert run.seen == plain(forgetful)
    assert run.stats["steps_off_plan"] == 0


def test_a_plan_takes_over_a_model_that_has_slept(recorded):
    def script(see, sleep=offplan.sleep, wake=offplan.wake):
        model, optimizer = built()
        model.blocks[0].requires_grad_(False)
        for _ in range(2):
            sleep(model, optimizer)
            with contextlib.nullcontext() if sleep is ignore else offplan.load(recorded.plan, model, optimizer):
                train(see, model, optimizer, steps=2)

    recorded.generate("min")
    assert execute(script).seen == execute(lambda see: script(see, ignore, ignore)).seen


def test_a_graph_captured_during_a_sleep_holds_only_what_it_can_use(recorded):
    def script(_):
        runtime, model, optimizer = loaded(recorded.plan, True)
        engine = torch.nn.Linear(256, 256, device=DEVICE)
        step(model, optimizer)
        runtime.sleep()
        graphs.before_capture(runtime._session.ticker)
        with torch.no_grad():
            model.head(torch.ones(128, device=DEVICE))
        graphs.after_capture(runtime._session.ticker)
        assert asleep(model.parameters()) and not asleep([engine.weight])
        assert runtime.wake().left_bytes == model.head.weight.nbytes
        step(model, optimizer)
        assert offplan.sleep(engine).left_bytes >= engine.weight.nbytes

    recorded.generate("10GiB")
    execute(script)
