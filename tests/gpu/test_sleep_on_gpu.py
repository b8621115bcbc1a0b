"""What sleep and wake do on a GPU alone. tests/python has the rest, for any device."""

from functools import partial

import mock_gpu
import offplan
import pytest
import sleep_scripts as scripts
import torch
from gpu_scripts import LAYERS, STEPS, WIDTH
from harness import MIB, TRANSFERS_ONLY, execute
from mock_gpu import LATE, RANDOM

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4
NO_NAPS, NO_QUIET_NAPS = (partial(script, sleeps=False) for script in (scripts.naps, scripts.quiet_naps))


@pytest.mark.parametrize("schedule", [LATE, RANDOM])
def test_with_no_plan_the_device_is_emptied_and_no_write_is_lost(plain, schedule):
    outcome = execute(scripts.naps, gpu={"schedule": schedule, "overtaking": 1})
    notes = outcome.notes
    assert outcome.seen == plain(NO_NAPS).seen
    assert notes["sleep"] == [0] * (STEPS + 1)
    assert notes["wake"] == [WEIGHT_BYTES] + [3 * WEIGHT_BYTES] * STEPS
    assert outcome.gpu["overtaken_copies"] > 0
    assert len(set(notes["pinned_bytes"][1:])) == 1 and notes["pinned_bytes"][-1] < 3.1 * WEIGHT_BYTES


def test_the_driver_gets_the_memory_back():
    def script(_):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(4)))
        for _ in range(2):
            awake = mock_gpu.count("device_bytes")
            offplan.sleep(model)
            assert awake - mock_gpu.count("device_bytes") >= 62 * MIB
            offplan.wake(model)

    execute(script)


def test_starting_a_sleep_does_not_block_the_host(plain):
    outcome = execute(scripts.quiet_naps, gpu={"schedule": RANDOM, "seed": 2})
    assert outcome.seen == plain(NO_QUIET_NAPS).seen
    assert outcome.notes["syncs_to_start"][1:] == [0] * (STEPS - 1)  # The first runs the self-test.


def test_where_pinning_is_refused_the_tensors_sleep_in_pageable_memory(plain):
    outcome = execute(scripts.refused_pinning)
    assert outcome.seen == plain(NO_QUIET_NAPS).seen
    assert outcome.notes["sleep"] == [0] * STEPS
    assert "refused to pin" in outcome.messages and "cannot sleep" not in outcome.messages


def test_under_a_plan(plain, stages):
    stages.gpu.update(schedule=RANDOM, seed=3, overtaking=1)
    stages.record(scripts.naps, steps=1)
    for limit, *options in (["min"], ["1GiB"], ["1GiB", "--host-limit", "1536KiB"]):
        stages.generate(limit, *TRANSFERS_ONLY, *options)
        outcome = stages.run(scripts.naps)
        assert outcome.seen == plain(NO_NAPS).seen
        assert outcome.notes["sleep"] == [0] * (STEPS + 1)
        assert outcome.stats["steps_off_plan"] == 0
    assert outcome.stats["disk_bytes"] > 0, "state sleeps on the disk once the host is full"
