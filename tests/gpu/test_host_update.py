"""Updates on the host from recording to run, on the mock GPU, which reports any race on a home."""

import contextlib
import ctypes
import functools
import json
import sqlite3
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import host_scripts as scripts
import mock_gpu
import numpy as np
import pytest
import torch
from harness import Stages, execute, fix_times
from host_scripts import LAYERS, STEPS, WIDTH, Normalised
from mock_gpu import LATE, RANDOM
from models import Net, train
from offplan import _native
from offplan._features.host import memory
from offplan._memory import gpu_state
from offplan._session.auto.planner import Planner

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

RECORDINGS = {"kernel": {}, "bfloat16": {"dtype": torch.bfloat16}, "whole": {"make": Normalised}}
CLIPPERS = {"clipping": scripts.clipping, "loose clipping": partial(scripts.clipping, bounds=[1e6] * STEPS)}
EARLY = ("--policy", Path(__file__).parents[1] / "python/forced.lua")
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def home_declared(*args, home_of=memory.home_of):
    """The mock does not see the host's kernels by itself."""
    home = home_of(*args)
    if home is not None:
        mock_gpu.host_access(home, writes=True)
    return home


def as_script(function):
    def script(see):
        with mock.patch.object(memory, "home_of", home_declared):
            see.notes["result"] = function()

    return script


def plainly(function):
    return execute(as_script(function)).notes["result"]


def run(function, plan, **gpu):
    stages = Stages(plan.parent, **gpu)
    outcome = stages.run(as_script(function))
    return SimpleNamespace(result=outcome.notes["result"], stats=outcome.stats, messages=outcome.messages)


def close(function, plan, **gpu):
    outcome = run(function, plan, **gpu)
    assert_close(outcome.result.values, plainly(function).values)
    return outcome


@pytest.fixture(scope="module")
def profile(folder):
    @functools.cache
    def record(name):
        stages = Stages(tempfile.mkdtemp(dir=folder))
        function = CLIPPERS.get(name) or partial(scripts.ordinary, **RECORDINGS[name])
        stages.record(as_script(function), steps=1)
        return stages.profile

    return record


@pytest.fixture(scope="module")
def plan(build, folder, profile):
    """The host updates every `stride`th weight."""

    @functools.cache
    def generate(name, stride, options):
        stages = Stages(tempfile.mkdtemp(dir=folder))
        fix_times(build, profile(name), stages.profile, stride)
        stages.generate("min", "--host-update", *options)
        buffers = json.loads(stages.plan.read_text())["buffers"]
        assert sum("host_tick" in buffer for buffer in buffers) == 2 * LAYERS // stride
        return stages.plan

    return lambda name="kernel", stride=1, *options: generate(name, stride, options)


def assert_close(values, wanted):
    for value, reference in zip(values, wanted, strict=True):
        np.testing.assert_allclose(value, reference, rtol=1e-4, atol=1e-4 * np.abs(reference).max(), equal_nan=False)


@pytest.mark.parametrize(("name", "way", "value_bytes"), [("bfloat16", "kernel", 2), ("whole", "whole", 4)])
def test_a_recording_lists_the_candidates_with_a_speed(profile, name, way, value_bytes):
    with contextlib.closing(sqlite3.connect(profile(name))) as file:
        rows = file.execute(
            "SELECT name, way, value_bytes, bytes_per_s > 0 FROM host_candidates JOIN buffers ON id = buffer"
        ).fetchall()
    assert sorted(rows) == [(f"{layer}.0.weight", way, value_bytes, 1) for layer in range(LAYERS)]


def test_auto_hands_the_state_of_its_first_steps_to_the_host(build, stages):
    def generate(planner, profile, *args, original=Planner.generate):
        fix_times(build, profile)  # With measured times the host may be given nothing.
        return original(planner, profile, *args)

    with mock.patch.object(Planner, "generate", generate):
        outcome = stages.auto(as_script(scripts.ordinary), "min", "--host-update", "--set", "early=false")
    result = outcome.notes["result"]
    assert_close(result.values, plainly(scripts.ordinary).values)
    assert result.notes["on_host"][0] == 0 < result.notes["on_host"][-1]


@pytest.mark.parametrize(("stride", "schedule"), [(1, LATE), (2, LATE), (2, RANDOM)])
def test_the_hosts_state_never_crosses_the_link(plan, stride, schedule):
    outcome, figures = (
        close(scripts.ordinary, plan("kernel", stride), schedule=schedule),
        plan("kernel", stride).read_text(),
    )
    figures, stats = json.loads(figures), outcome.stats
    assert outcome.result.notes["on_host"] == [2 * LAYERS // stride] * STEPS
    assert figures["host_state_bytes"] == 2 * LAYERS // stride * WEIGHT_BYTES
    assert (stats["fetched_bytes"]["state"] > 0) == (stride > 1)
    assert stats["steps_off_plan"] == stats["releases_refused"] == 0
    assert stats["host_bytes"] == figures["host_bytes"]
    assert outcome.messages.count("not bit-identical") == 1


def test_the_host_updates_a_model_that_replaces_the_planned_one(plan):
    assert close(scripts.twice, plan()).result.notes["on_host"] == [2 * LAYERS] * STEPS


def test_clipped_gradients_leave_the_device_only_once(plan):
    outcome = close(scripts.clipping, plan("clipping"))
    assert outcome.stats["stored_bytes"]["gradient"] == STEPS * LAYERS * WEIGHT_BYTES
    assert outcome.stats["steps_off_plan"] == 0


def test_a_plan_is_checked_against_its_profile(profile, plan):
    def check(path, profile):
        return subprocess.run(["offplan", "check", path, profile], capture_output=True, text=True)

    whole, half = plan("kernel", 1), plan("kernel", 2)
    assert check(half, profile("kernel")).returncode == 0
    assert "allows that for only 2" in check(whole, half.with_suffix(".db")).stderr


@pytest.mark.parametrize(
    "options",
    [
        {"make": torch.optim.Adam, "weight_decay": 0.1, "maximize": True},
        {"make": torch.optim.SGD, "lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"make": torch.optim.SGD, "lr": 0.01, "momentum": 0.9, "dampening": 0.5},
        {"amsgrad": True},
        {"make": torch.optim.Adagrad, "eps": 1e-3},
    ],
    ids=["adam", "nesterov", "dampening", "amsgrad", "adagrad"],
)
def test_pytorchs_optimizers(plan, options):
    outcome = close(partial(scripts.ordinary, **options), plan())
    assert min(outcome.result.notes["on_host"]) >= LAYERS
    assert outcome.stats["steps_off_plan"] == 0


@pytest.mark.parametrize("script", [partial(scripts.ordinary, make=Normalised), scripts.with_closure])
def test_another_optimizer_sees_the_whole_model_once(plan, script):
    outcome = close(script, plan("whole"))
    assert outcome.result.notes["on_host"] == [LAYERS] * STEPS
    assert outcome.stats["steps_off_plan"] == 0


@pytest.mark.parametrize(
    "script",
    [
        scripts.busy_loop,
        partial(scripts.loss_scaling, fused=False),
        partial(scripts.loss_scaling, fused=True),
        scripts.refused_pinning,
        scripts.snapshots,
    ],
    ids=["busy", "scaler", "fused-scaler", "unpinned", "snapshots"],
)
def test_habits(plan, script):
    assert close(script, plan("clipping", 2), schedule=RANDOM, seed=1).result.notes["on_host"][-1] >= LAYERS


def test_disguised_state_is_copied_to_the_cpu_and_subclasses_keep_their_overrides():
    overrides = {torch._C.TensorBase.to: "to", torch._C.TensorBase.cpu: "cpu"}

    class Overriding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return overrides[func]

    state, other = torch.ones(4, device="cpu"), torch.ones(4, device="cpu")
    overriding = other.as_subclass(Overriding)
    gpu_state.disguise(state.untyped_storage())
    assert (overriding.to("cpu"), overriding.cpu()) == ("to", "cpu")
    for convert in (torch.Tensor.cpu, lambda t: t.to("cpu"), lambda t: t.to(device="cpu"), lambda t: t.to(other)):
        convert(state).zero_()
        assert convert(other) is other
    assert state.tolist() == [1] * 4
    assert state.to(torch.float32) is state


def test_casts_are_recomputed_although_the_hosts_state_is_disguised(stages):
    def script(see):
        model = Net()
        model.head.register_forward_pre_hook(lambda _, args: args[0].tanh().to(torch.float64).to(torch.float32))
        train(see, model)

    def disguising(see):
        gpu_state.disguise(torch.UntypedStorage(0))
        script(see)

    stages.record(script, 1)
    stages.generate("100%", "--policy", "recompute", "--set", "grain=all")
    usual = stages.run(script).stats
    assert stages.run(disguising).stats["recomputed_bytes"] == usual["recomputed_bytes"] > 0


def test_autograd_notices_the_update(plan):
    assert "modified by an inplace operation" in run(scripts.stale_graph, plan()).result


@pytest.mark.parametrize("options", [{}, {"make": Normalised}], ids=["kernel", "copies"])
def test_masters_gather_small_steps_and_never_undo_an_edit(plan, options):
    path = plan("bfloat16", 1, "--master-dtype", "float32")
    weights, history = run(partial(scripts.with_edits, **options), path, overtaking=1).result
    for weight, wanted in zip(weights, plainly(partial(scripts.replayed_in_float32, history, **options)), strict=True):
        np.testing.assert_allclose(weight, wanted, rtol=2**-7, atol=1e-6)
        assert (weight != wanted).mean() < 0.002


def test_checkpoints_go_both_ways(plan):
    half, plain = plan("kernel", 2), plainly(scripts.checkpoint)
    wanted = plainly(partial(scripts.resumed, plain)).values
    assert_close(plainly(partial(scripts.resumed, run(scripts.checkpoint, half).result)).values, wanted)
    result = run(partial(scripts.resumed, plain), half).result
    assert_close(result.values, wanted)
    assert result.notes["on_host"] == [LAYERS] * 2


def test_a_run_resumes_alike_in_a_new_process_and_an_old_one(plan):
    options, path = RECORDINGS["bfloat16"], plan("bfloat16", 1, "--master-dtype", "float32")
    saved = run(partial(scripts.checkpoint, **options), path).result
    resumed = partial(scripts.resumed, saved, **options)
    new, old = (run(partial(resumed, after_steps=steps), path, overtaking=1) for steps in (0, 2))
    np.testing.assert_equal(new.result.values, old.result.values)


def test_closing_returns_the_state_in_the_models_dtype(plan):
    script = partial(scripts.closed, **RECORDINGS["bfloat16"])
    notes = run(script, plan("bfloat16", 1, "--master-dtype", "float32")).result.notes
    assert notes == {"on_host": [2 * LAYERS] * 2 + [0] * 2, "dtypes": {torch.bfloat16}}


@pytest.mark.parametrize("name", ["kernel", "whole"])
def test_closing_within_a_step(plan, name):
    assert close(partial(scripts.closed_within_a_step, **RECORDINGS[name]), plan(name)).result.notes["on_host"][2:] == [
        0,
        0,
    ]


def test_a_step_on_another_thread_runs_on_the_device(plan):
    assert close(scripts.stepped_on_another_thread, plan()).result.notes["on_host"] == [8, 8, 0, 8]


def test_what_the_host_cannot_do_is_left_to_the_device(plan):
    script = partial(scripts.loss_scaling, fused=True, amsgrad=True)
    outcome = run(script, plan(), overtaking=1)
    np.testing.assert_equal(outcome.result.values, plainly(script).values)
    assert outcome.messages.count("so the device does") == 1


@pytest.mark.parametrize(("name", "options"), [("kernel", ()), ("kernel", EARLY), ("whole", ())])
def test_ctrl_c_leaves_the_model_on_the_device(plan, name, options):
    strikes, faults = run(partial(scripts.interrupted, **RECORDINGS[name]), plan(name, 1, *options)).result
    assert strikes > 10
    assert faults == []


def homes_declared(function):
    def kernel(method, form, *args, run=_native.host_update, **rule):
        for place, address in enumerate((args[0][0], *rule["before"][:2]) if "before" in rule else ()):
            home = (ctypes.c_char * (2 * form[0])).from_address(address)
            mock_gpu.host_access(torch.frombuffer(home, dtype=torch.uint8), writes=place == 0)
        run(method, form, *args, **rule)

    with mock.patch.object(_native, "host_update", kernel):
        return function()


def early_and_late(plan, function, name="kernel", stride=1, **gpu):
    """Gives the counts of updates that were committed and missed. The two runs must agree in every bit."""
    early, late = (run(function, plan(name, stride, *options), **gpu) for options in (EARLY, ()))
    np.testing.assert_equal(early.result, late.result)
    assert late.stats["early_updates"] == 0
    return early.stats["early_updates"], early.stats["early_updates_missed"]


@pytest.mark.parametrize(
    ("name", "stride", "options"),
    [
        ("kernel", 2, {}),
        ("bfloat16", 1, RECORDINGS["bfloat16"]),
        ("kernel", 1, {"make": torch.optim.SGD, "lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_host_works_during_backward(plan, name, stride, options):
    function = partial(homes_declared, partial(scripts.ordinary, **options))
    assert early_and_late(plan, function, name, stride, schedule=RANDOM) == ((STEPS - 1) * LAYERS // stride, 0)


def test_early_kernels_have_their_spares_paid_for(profile, plan):
    path = plan("kernel", 1, *EARLY)
    assert json.loads(path.read_text())["host_state_bytes"] == 4 * LAYERS * WEIGHT_BYTES
    assert subprocess.run(["offplan", "check", path, path.with_suffix(".db")]).returncode == 0


@pytest.mark.parametrize("change", scripts.CHANGES)
def test_a_change_before_the_step_discards_the_hosts_work(plan, change):
    missed = {"look": 0, "fork": 0, "change_rate": LAYERS // 2}.get(change.__name__, 1)
    counts = early_and_late(plan, partial(scripts.changed, change), overtaking=1)
    assert counts == ((STEPS - 1) * LAYERS - missed, missed)


def test_the_host_stops_trying_while_clipping_fires(plan):
    bounds = [1e6] * 2 + [1] * 6  # Steps 2, 3 and 6 are tried in vain.
    counts = early_and_late(plan, partial(scripts.clipping, bounds=bounds), "loose clipping")
    assert counts == (LAYERS, 3 * LAYERS)


@pytest.mark.parametrize(
    "script",
    [
        scripts.busy_loop,
        scripts.snapshots,
        scripts.closed,
        scripts.stepped_on_another_thread,
        scripts.refused_pinning,
        partial(scripts.loss_scaling, fused=True),
    ],
)
def test_habits_with_early_kernels(plan, script):
    early_and_late(plan, script, overtaking=1)
