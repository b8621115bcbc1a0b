"""Random scripts give the plain run's results under random plans. `--seeds 0-299` tries more of them."""

import contextlib
import itertools

import pytest
from harness import DEVICE, execute
from loop import FAILED, train
from scenarios import RECORDED_STEPS, STEPS, draw

pytestmark = pytest.mark.any_device

QUICK_SEEDS = "6-11"
TIMED_STEPS = RECORDED_STEPS - 2


def pytest_generate_tests(metafunc):
    first, _, last = (metafunc.config.getoption("seeds") or QUICK_SEEDS).partition("-")
    metafunc.parametrize("seed", range(int(first), int(last or first) + 1))


@contextlib.contextmanager
def described(scenario):
    try:
        yield
    except Exception:
        target = "test-cuda" if DEVICE == "cuda" else "test-python"
        print(f"{scenario}\nrerun: make {target} TESTS='tests/generated --seeds {scenario.seed}'")
        raise


def generate(stages, plan):
    stages.generate(stages.between(plan.share) if plan.share else "min", *(plan.options or ("--policy", "auto")))


def assert_recorded(stages, recording, plain):
    if not stages.profile.exists() and sum(FAILED in seen for seen in plain) >= STEPS - RECORDED_STEPS:
        pytest.skip("the script itself fails in too many steps to be recorded")
    assert stages.profile.exists(), recording.messages


def assert_same(planned, plain):
    for found, expected in itertools.zip_longest(planned, plain):
        assert found == expected, f"the first difference is at {(expected or found)[0]}"


def test_results_are_bit_identical(stages, seed):
    scenario = draw(seed, on_gpu=DEVICE == "cuda")

    def script(see):
        see.seen = train(scenario)

    stages.gpu.update(seed=seed, overtaking=1)
    with described(scenario):
        plain, recording = execute(script), stages.record(script, TIMED_STEPS)
        assert_recorded(stages, recording, plain.seen)
        for plan in scenario.plans:
            generate(stages, plan)
            assert_same(stages.run(script, gpu={"schedule": plan.schedule}).seen, plain.seen)
        flags = "--set", f"offload={seed % 3 > 0}", "--set", f"recompute={seed % 2 > 0}"
        assert_same(stages.force(script, *flags, gpu={"schedule": plan.schedule}).seen, plain.seen)
        limit = stages.between(plan.share) if plan.share else "min"
        assert_same(stages.auto(script, limit, *(plan.options or ("--policy", "auto"))).seen, plain.seen)
