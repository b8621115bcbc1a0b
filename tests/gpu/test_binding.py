"""Recording and running on the mock GPU: what is copied, in which order, and who waits."""

import functools
import json
import shutil

import gpu_scripts as scripts
import pytest
from harness import MIB, TRANSFERS_ONLY, Stages
from mock_gpu import EAGER, LATE, RANDOM

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

SCHEDULES = {"late": {"schedule": LATE}, "random": {"schedule": RANDOM, "seed": 1}, "eager": {"schedule": EAGER}}
KINDS = ["activation", "parameter", "gradient", "state"]


@pytest.fixture(scope="module")
def pinned(folder):
    """Stages whose plan has all homes in pinned memory."""
    stages = Stages(folder)
    stages.record(scripts.ordinary)
    stages.generate()
    return stages


@pytest.fixture(scope="module")
def on_disk(pinned):
    (folder := pinned.folder / "disk").mkdir()
    stages = Stages(folder)
    shutil.copy(pinned.profile, stages.profile)
    stages.generate("min", *TRANSFERS_ONLY, "--host-limit", "1MiB")
    return stages


@pytest.fixture(scope="module")
def fetching_early(pinned):
    """Its copies are in flight for a whole layer. How long those of a searched plan are depends on the host's speed."""
    (folder := pinned.folder / "early").mkdir()
    stages = Stages(folder)
    shutil.copy(pinned.profile, stages.profile)
    stages.generate("100%", "--policy", "layers")
    return stages


@pytest.fixture(params=["pinned", "on_disk"])
def tiers(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def exact(plain):
    def run(stages, script, schedule="late", like=None, **gpu):
        outcome = stages.run(script, gpu={**SCHEDULES[schedule], **gpu})
        assert outcome.seen == plain(like or script).seen
        return outcome

    return run


def in_last_step(outcome, name):
    return outcome.notes["counts"][-1][name] - outcome.notes["counts"][-2][name]


@pytest.mark.parametrize("schedule", ["late", "random"])
def test_planned_run_is_exact_and_never_blocks_the_host(exact, pinned, schedule):
    outcome, figures = exact(pinned, scripts.ordinary, schedule), json.loads(pinned.plan.read_text())
    stats, notes = outcome.stats, outcome.notes
    assert figures["device"] == stats["device"] == "cuda"
    assert [kind for kind in KINDS if stats["stored_bytes"][kind] and stats["fetched_bytes"][kind]] == KINDS
    predicted = pinned.generate()
    assert in_last_step(outcome, "to_host_bytes") == predicted["stored_bytes"]
    assert in_last_step(outcome, "to_device_bytes") == predicted["fetched_bytes"]
    assert len(set(notes["host_syncs"])) == 1
    (pinned_bytes,) = set(notes["pinned_bytes"])
    assert 0 <= pinned_bytes - figures["host_bytes"] < 1 << 16  # The self-test has a few pages.
    assert stats["steps_off_plan"] == 0
    assert outcome.peak == stats["measured_peak_bytes"] <= figures["limit_bytes"]


def test_fused_optimizer(exact, pinned):
    exact(pinned, scripts.fused)


@pytest.mark.parametrize("schedule", ["late", "random"])
def test_state_on_the_disk_is_host_tensors_that_can_be_saved_and_kept(exact, on_disk, schedule):
    outcome = exact(on_disk, scripts.checkpoints, schedule)
    assert outcome.stats["disk_bytes"] > 0
    assert outcome.stats["host_bytes"] <= MIB
    assert all(outcome.notes["state_on_host"][2::2])


def test_views_of_state_on_the_disk_follow_it_back(exact, on_disk):
    assert exact(on_disk, scripts.kept_views_of_state, overtaking=1).notes["views_on_host"]


def test_refused_pinning_falls_back_with_a_warning(exact, pinned):
    outcome = exact(pinned, scripts.refused_pinning, like=scripts.ordinary)
    assert outcome.messages.count("refused to pin") == 1
    assert outcome.stats["stored_bytes"]["activation"] > 0
    assert outcome.stats["stored_bytes"]["parameter"] > 0


@pytest.mark.parametrize("schedule", ["late", "random"])
@pytest.mark.parametrize("script", [scripts.evaluation, scripts.second_stream])
def test_habits_stay_exact(exact, tiers, script, schedule):
    exact(tiers, script, schedule)


@pytest.mark.parametrize("tiers", ["fetching_early", "on_disk"], indirect=True)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_unplanned_reads_and_writes_stay_exact(exact, tiers, schedule):
    assert exact(tiers, scripts.unplanned_accesses, schedule, overtaking=1).gpu["overtaken_copies"] > 0


def test_a_fetched_block_is_not_reused_under_another_stream(exact, pinned):
    exact(pinned, scripts.replaced_on_a_second_stream)


def test_activations_that_the_script_keeps_stay_within_reach_of_kernels(exact, on_disk):
    exact(on_disk, scripts.kept_activations)


@pytest.mark.parametrize("ignored", [(True, False), (False, True)], ids=["compute", "copies"])
def test_a_missing_wait_is_noticed(plain, pinned, ignored):
    outcome = pinned.run(functools.partial(scripts.ignored_waits, *ignored), violates=True)
    assert outcome.violations[0].startswith("race:")
    if ignored[0]:  # Kernels compute as they are launched, so only a copy can come late and change the result.
        assert outcome.seen != plain(scripts.ordinary).seen


def test_cupti_times_reach_the_profile(stages):
    """Kernels are so long that nothing else counts beside their number."""
    kernel_s, launches = 0.002, in_last_step(stages.execute(scripts.ordinary), "launches")
    stages.record(scripts.ordinary, steps=1, gpu={"kernel_us": kernel_s * 1e6})
    assert stages.query("SELECT device, device_name, clock FROM profile") == [
        ("cuda", "Test GPU", "CUPTI activity records")
    ]
    phases = dict(stages.query("SELECT phase, sum(compute_s) FROM ticks GROUP BY phase"))
    assert all(phases[phase] > scripts.LAYERS * kernel_s for phase in ("forward", "backward", "update"))
    small_parameters = 3 * scripts.LAYERS  # The tape for recipes copies each.
    ((slices,),) = stages.query("SELECT count(*) FROM ticks WHERE kind = 'update'")
    phases["update"] /= slices  # Each repeats the launches of the plain run's one call.
    assert launches <= round(sum(phases.values()) / kernel_s) <= launches + small_parameters


def test_the_context_counts_from_the_start(pinned):
    [(base, setup)] = pinned.query("SELECT base_bytes, setup_bytes FROM profile")
    assert setup > base == 500 * MIB


@pytest.mark.parametrize(
    ("script", "gpu", "reason"),
    [
        (scripts.another_profiler, {}, "another profiler"),
        (scripts.taken_over, {}, "another profiler"),
        (scripts.ordinary, {"cupti": 0}, "libcupti"),
    ],
    ids=["subscribed", "taken over", "missing"],
)
def test_a_recording_can_do_without_cupti(exact, stages, script, gpu, reason):
    stages.record(script, gpu={**SCHEDULES["random"], **gpu})
    [(clock,)] = stages.query("SELECT clock FROM profile")
    assert "without CUPTI" in clock and reason in clock
    stages.generate("min", "--policy", "auto")
    exact(stages, scripts.ordinary)
