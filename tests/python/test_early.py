"""Updates that run during backward, and that `step` commits only if nothing has changed since."""

import functools
import json
import sys

import pytest
import torch
from harness import DEVICE, FORCED, MIB, Stages, assert_on_plan, execute
from models import STEPS, Net, batch, train
from torch import nn, optim

pytestmark = pytest.mark.any_device

LATE = 4  # The first step that the recording does not see.
LARGE = 8  # Of a Net's parameters, so many have buffers.
ALL = LARGE * (STEPS - 1)  # The first step creates the state.


def trained_by(make):
    def script(see):
        model = Net()
        optimizer = make(list(model.parameters()))
        schedule = optim.lr_scheduler.LinearLR(optimizer, total_iters=STEPS)
        train(see, model, optimizer, after=lambda _: schedule.step())
        see([p._version for p in model.parameters()])

    return script


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused AdamW": lambda parameters: optim.AdamW(parameters, fused=True),
    "Adam with a tensor for its rate": lambda parameters: optim.Adam(parameters, torch.tensor(1e-3), foreach=False),
    "foreach Adam": lambda parameters: optim.Adam(parameters, amsgrad=True, foreach=True),
    "SGD in groups": lambda parameters: optim.SGD(
        [{"params": parameters[:5], "lr": 0.1}, {"params": parameters[5:]}], 0.01, momentum=0.9, weight_decay=0.1
    ),
    "NAdam": optim.NAdam,
    "Adafactor": optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_update_is_committed(stages, name):
    stages.gpu["overtaking"] = 1
    run = stages.compare_forced(trained_by(OPTIMIZERS[name]), timed_steps=1)
    assert (run.stats["early_updates"], run.stats["early_updates_missed"]) == (ALL, 0)
    assert_on_plan(run)
    assert run.peak <= run.stats["limit_bytes"]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["fused AdamW", "foreach Adam"])
def test_slices_that_share_a_call_are_exact_and_within_the_limit(stages, name):
    script = trained_by(OPTIMIZERS[name])
    stages.record(script, 1)
    stages.generate("200%", *FORCED)
    run = stages.run(script)
    calls = {buffer.get("early_tick") for buffer in json.loads(stages.plan.read_text())["buffers"]} - {None}
    assert len(calls) < stages.query("SELECT count(DISTINCT tick) FROM early_candidates")[0][0]
    assert run.seen == execute(script).seen
    assert (run.stats["early_updates"], run.stats["early_updates_missed"]) == (ALL, 0)
    assert_on_plan(run)
    assert run.peak <= run.stats["limit_bytes"]


def test_the_script_sees_old_values_until_it_steps(stages):
    def script(see):
        model = Net()
        optimizer, aliases = optim.AdamW(model.parameters()), model.state_dict()

        def look(step):
            if step >= LATE:
                see(aliases, model, optimizer, [p.grad for p in model.parameters()])

        train(see, model, optimizer, before=look, after=look)

    assert stages.compare_forced(script, timed_steps=1).stats["early_updates"] >= LARGE * (LATE - 1)


def change_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


def change_gradient(model, optimizer):
    model.head.weight.grad.data[3] = 1


def replace_gradient(model, optimizer):
    model.head.weight.grad = model.head.weight.grad * 2


def drop_gradient(model, optimizer):
    model.head.weight.grad = None


def change_weight(model, optimizer):
    model.head.weight.data.mul_(0.9)


def change_moment(model, optimizer):
    optimizer.state[model.head.weight]["exp_avg"].zero_()


def change_count(model, optimizer):
    optimizer.state[model.head.weight]["step"].data.zero_()


def forget_state(model, optimizer):
    del optimizer.state[model.head.weight]


def export_weight(model, optimizer):
    model.exported = torch.from_dlpack(model.head.weight.detach())


def another_pass(model, optimizer):
    model(batch(99)).backward()


def wrap_again(model, optimizer):
    old = model.head.weight
    new = model.head.weight = optimizer.param_groups[0]["params"][-1] = nn.Parameter(old.data)
    new.grad, optimizer.state[new] = old.grad, optimizer.state.pop(old)


def list_twice(model, optimizer):
    optimizer.param_groups[0]["params"].append(model.head.weight)


def step_twice(model, optimizer):
    optimizer.step()


OF_ONE = [change_gradient, replace_gradient, drop_gradient, change_weight, change_moment, change_count, forget_state]


@pytest.fixture(scope="module")
def recorded(folder):
    stages = Stages(folder, overtaking=1)
    stages.record(lambda see: train(see, Net()), 1)
    stages.generate(stages.generate("min", *FORCED)["limit_bytes"] + 4 * MIB, *FORCED)
    return stages


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        *((one, 1) for one in OF_ONE),
        (export_weight, 3),
        (change_rate, LARGE),
        (another_pass, LARGE),
        (step_twice, 0),
        (wrap_again, 1),
        (list_twice, 2 * LARGE),
    ],
)
def test_a_change_before_the_step_discards_what_it_concerns(recorded, change, missed):
    def script(see):
        model = Net()
        optimizer = optim.AdamW(model.parameters())
        train(see, model, optimizer, before=lambda step: step == LATE and change(model, optimizer))
        see(getattr(model, "exported", None))

    run = recorded.run(script)
    assert run.seen == execute(script).seen
    assert run.stats["early_updates_missed"] == missed


def on_entering(names, action):
    """As a signal handler would, at the first call of such a function."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name in names:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)


@pytest.mark.cpu_only
def test_a_handlers_exception_reaches_the_script(recorded):
    def preempt():
        raise RuntimeError("preempted")

    def script(see):
        with pytest.raises(RuntimeError, match="preempted"):
            train(see, Net(), after=lambda step: step == LATE and on_entering(["_single_tensor_adam"], preempt))

    assert recorded.run(script).seen == execute(script).seen


def test_a_handlers_write_just_before_the_commit_stands(recorded):
    def script(see):
        model = Net()
        write = functools.partial(model.head.weight.data.fill_, 5)
        train(lambda *_: None, model, before=lambda step: step == STEPS - 1 and on_entering(["commit", "adam"], write))
        see(float(model.head.weight.detach().mean().round()))

    assert recorded.run(script).seen == execute(script).seen


def test_a_step_that_is_left_out_changes_nothing(recorded):
    def script(see):
        model = Net()
        optimizer = optim.AdamW(model.parameters())
        for step in range(STEPS):
            model(batch(step)).backward()
            if step not in (2, STEPS - 1):
                optimizer.step()
            optimizer.zero_grad()
        see(model, optimizer)

    assert recorded.run(script).seen == execute(script).seen


def clipped(bounds, foreach, steps=STEPS):
    def script(see):
        model = Net()
        clip = nn.utils.clip_grad_norm_
        train(see, model, before=lambda step: see(clip(model.parameters(), bounds(step), foreach=foreach)), steps=steps)

    return script


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_costs_nothing_until_it_fires_and_then_the_run_stops_trying(stages, foreach):
    run = stages.compare_forced(clipped(lambda _: 100, foreach))
    assert (run.stats["early_updates"], run.stats["early_updates_missed"]) == (ALL, 0)
    assert_on_plan(run)
    # It fires from step 2 to 19. Steps 2, 3, 6 and 13 are tried in vain, and all from 28 on with success.
    firing = clipped(lambda step: 0.001 if 2 <= step < 20 else 100, foreach, steps=30)
    run = stages.run(firing)
    assert run.seen == execute(firing).seen
    assert (run.stats["early_updates"], run.stats["early_updates_missed"]) == (3 * LARGE, 4 * LARGE)
    assert run.peak <= run.stats["limit_bytes"]


def scaled(see):
    model, scaler = Net(), torch.amp.GradScaler(DEVICE)
    optimizer = optim.AdamW(model.parameters(), fused=True)
    for step in range(STEPS):
        scaler.scale(model(batch(step))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_late_rate(see):
    model = Net()
    optimizer = optim.AdamW(model.parameters())
    train(see, model, optimizer, before=lambda _: change_rate(model, optimizer))


@pytest.mark.parametrize("script", [clipped(lambda _: 0.001, True), scaled, with_late_rate])
def test_a_recording_offers_nothing_that_would_have_been_discarded(stages, script):
    stages.record(script, 1)
    assert stages.query("SELECT count(*) FROM early_candidates") == [(0,)]


def test_accumulation_and_auto(stages):
    def script(see):
        model = Net()
        optimizer = optim.AdamW(model.parameters())
        for step in range(STEPS):
            for number in range(5):
                model(batch(5 * step + number)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        see(model, optimizer)

    run = stages.compare_forced(script, timed_steps=1)
    assert run.stats["early_updates"] == ALL
    learnt = stages.auto(script, run.stats["limit_bytes"] + 16 * MIB, *FORCED)
    assert learnt.seen == run.seen
    assert learnt.stats["early_updates"] >= 2 * LARGE
