"""How often the host waits for the GPU in a steady step, with several streams and with updates on the host."""

import json
from functools import partial

import mock_gpu
import pytest
import torch
from gpu_scripts import Training, on_stream, random_batch
from harness import fix_times
from torch import nn

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

SLOW_DEVICE = {"kernel_us": 1000}  # So that the host runs ahead.
HOST_LAYERS, HOST_WIDTH = 12, 256


def on_a_stream_of_its_own(see):
    training = Training(see)
    with on_stream(torch.cuda.Stream()):
        training.run(lambda: note_withheld(training))


def with_a_teacher_beside(see):
    training, side, teacher = Training(see), torch.cuda.Stream(), nn.LayerNorm(256, device="cuda")

    def teach():
        note_withheld(training)
        with on_stream(side), torch.no_grad():
            training.losses.append(training.model[0](teacher(random_batch())).sum())

    training.run(teach)


def note_withheld(training):
    stats = torch.cuda.memory_stats()
    training.note("withheld", stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"])


@pytest.mark.parametrize("script", [on_a_stream_of_its_own, with_a_teacher_beside])
def test_a_second_stream_withholds_no_block_and_costs_no_wait(stages, script):
    stages.record(script)
    stages.generate()
    outcome = stages.run(script, gpu=SLOW_DEVICE)
    assert outcome.seen == stages.execute(script).seen
    assert outcome.stats["fetched_bytes"]["parameter"] > 0
    assert set(outcome.notes["withheld"]) == {0}
    assert len(set(outcome.notes["host_syncs"][1:])) == 1


def updated_on_the_host(habit, see):
    model = nn.Sequential(*(nn.Linear(HOST_WIDTH, HOST_WIDTH, bias=False) for _ in range(HOST_LAYERS))).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, amsgrad=habit == "copies")
    scaler = torch.amp.GradScaler("cuda", enabled=habit == "scaler")
    for _ in range(5):
        before = mock_gpu.count("host_syncs")
        scaler.scale(model(random_batch()).sum()).backward()
        if habit == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 1e-6)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        see.notes["waits"] = mock_gpu.count("host_syncs") - before


@pytest.mark.parametrize("habit", ["clipping", "scaler", "copies"])
def test_updates_on_the_host_wait_a_few_times_however_many_tensors(build, stages, habit):
    script = partial(updated_on_the_host, habit)
    stages.record(script, steps=1)
    fix_times(build, stages.profile)
    stages.generate("min", "--host-update")
    assert sum("host_tick" in buffer for buffer in json.loads(stages.plan.read_text())["buffers"]) == 2 * HOST_LAYERS
    assert 1 <= stages.run(script).notes["waits"] <= 7
