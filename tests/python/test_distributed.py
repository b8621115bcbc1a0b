"""DDP and FSDP2 on two ranks, which differ: in their inputs' length, in their shards, and in what they log."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import MIB, assert_on_plan
from models import VOCAB, Net, batch
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

STEPS, SAVED_AFTER = 4, 2
WIDTH = 512


def build(strategy):
    model = Net(layers=6 if strategy == "fsdp" else 4, width=WIDTH)
    # Rank 1 has a row less, and its share of the state is too small to be a buffer.
    model.head = nn.Sequential(nn.Linear(WIDTH, 63), nn.Linear(63, VOCAB))
    if strategy != "fsdp":
        return DistributedDataParallel(model, gradient_as_bucket_view=strategy == "views", bucket_cap_mb=4)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (jobs.RANKS,)))
    return model


@contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def collectives():
    """All that this rank has launched, in order, from PyTorch's flight recorder."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))["entries"]
    return [(entry["profiling_name"], entry["input_sizes"], entry["output_sizes"]) for entry in entries]


def state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train(see, strategy, save=None, resume=None, before_clipping=None, length=lambda _step: 48 + 16 * dist.get_rank()):
    model = build(strategy)
    optimizer = torch.optim.AdamW(model.parameters())
    if resume:
        loaded = state(model, optimizer)
        checkpoint.load(loaded, checkpoint_id=resume)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    for step in range(SAVED_AFTER if resume else 0, STEPS):
        tokens = batch(2 * step + dist.get_rank(), 2 * length(step)).chunk(2)
        with no_sync(model):
            model(tokens[0]).backward()
        loss = model(tokens[1])
        loss.backward()
        if before_clipping:
            before_clipping(step, model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        logged = [local(p.detach()).abs().max() for p in model.parameters()] if dist.get_rank() == 0 else None
        see(loss, local(norm), logged)
        if save and step + 1 == SAVED_AFTER:
            checkpoint.save(state(model, optimizer), checkpoint_id=save)
    see.notes["collectives"] = collectives()
    with torch._C.DisableTorchFunction():  # Or it would count as the start of a further, unusual step.
        see([local(tensor) for p in model.parameters() for tensor in (p.detach(), *optimizer.state[p].values())])


def only(*strategies):
    return pytest.mark.parametrize("case", strategies, indirect=True)


@pytest.fixture(params=["ddp", pytest.param("views", marks=pytest.mark.slow), "fsdp"])
def case(request, folder):
    return prepared(request.param, folder)


@cache
def prepared(strategy, folder):
    """A plain run, a recording and a run under the smallest plan. Both runs save a checkpoint halfway.

    Its path is broadcast, so the folders' names are equally long."""
    job = jobs.Job(folder / strategy)
    job.folder.mkdir()
    script = partial(train, strategy=strategy)
    plain = jobs.execute(partial(script, save=job.folder / "regular"))
    job.record(script)
    assert job.launcher.returncode == 0, job.launcher.stderr
    job.generate("min")
    planned = job.run(partial(script, save=job.folder / "planned"))
    return SimpleNamespace(strategy=strategy, job=job, script=script, plain=plain, planned=planned)


def test_every_rank_is_exact_within_a_lower_limit(case):
    for plain, planned in zip(case.plain, case.planned, strict=True):
        assert planned.seen == plain.seen
        assert planned.notes["collectives"] == plain.notes["collectives"]
        assert len(plain.notes["collectives"]) > STEPS
        assert_on_plan(planned)
        assert planned.peak <= planned.stats["limit_bytes"] <= plain.peak - 16 * MIB, planned.messages
        assert not planned.stats["left_in_place_bytes"]
        moved = {kind for kind, size in planned.stats["fetched_bytes"].items() if size > 4 * MIB}
        assert moved >= {"parameter", "state"} | (set() if case.strategy == "views" else {"gradient"})


@only("fsdp")
@pytest.mark.slow
def test_a_second_model_follows_the_plan_of_the_first(case):
    def twice(see):
        for _ in range(2):
            torch.manual_seed(0)
            case.script(see)

    for plain, planned in zip(case.plain, case.job.run(twice), strict=True):
        assert planned.seen == 2 * plain.seen
        assert_on_plan(planned)


def test_the_profile_and_the_reports_have_both_ranks(case):
    job = case.job
    rows = job.query(
        "SELECT rank, local_ranks, departs, ticks, activation_bytes, bucket_bytes, gathered_bytes FROM ranks"
    )
    assert [row[:3] for row in rows] == [(0, 2, 0), (1, 2, 0)]
    assert rows[0][3] > rows[1][3] and rows[0][4] < rows[1][4]
    held = "gathered weights" if case.strategy == "fsdp" else "DDP's buckets"
    ((temporaries,),) = job.query("SELECT max(unmanaged_bytes) FROM ticks")
    assert 4 * MIB < rows[0][6 if case.strategy == "fsdp" else 5] < temporaries
    assert held in subprocess.check_output(["offprof", "report", job.profile], text=True)
    subprocess.check_call(
        ["offplan", "report", job.plan, job.profile, "--stats", job.folder / "stats.json", "--points=0"]
    )
    assert "<th>steps off the plan</th><td>0</td><td>0</td>" in (job.folder / "train.html").read_text()


@only("ddp", "fsdp")
def test_a_checkpoint_from_a_planned_run_resumes_under_the_plan(case):
    resumed = case.job.run(partial(case.script, resume=case.job.folder / "planned"))
    for plain, outcome in zip(case.plain, resumed, strict=True):
        assert outcome.seen == plain.seen[SAVED_AFTER:]
        assert outcome.stats["steps"] == STEPS - SAVED_AFTER
        assert_on_plan(outcome)
        assert outcome.peak <= outcome.stats["limit_bytes"], outcome.messages


@only("ddp", "fsdp")
def test_a_rank_that_leaves_its_plan_keeps_the_order_of_collectives(case):
    def stray(step, model):
        if step == 1 and dist.get_rank() == 1:
            with torch.no_grad():
                nn.Linear(8, 8)(torch.ones(8))
                for parameter in reversed(list(model.parameters())):
                    local(parameter).sum()

    outcomes = case.job.run(partial(case.script, before_clipping=stray, save=case.job.folder / "strayed"))
    assert [outcome.stats["steps_off_plan"] for outcome in outcomes] == [0, 1]
    assert "offplan: rank 1: step 2 departs" in outcomes[1].messages
    for plain, outcome in zip(case.plain, outcomes, strict=True):
        assert outcome.seen == plain.seen
        assert outcome.notes["collectives"] == plain.notes["collectives"]


@only("ddp")
def test_a_rank_that_fails_under_the_plan_ends_the_others(case):
    def fail(step, _model):
        if step == 1 and dist.get_rank() == 1:
            raise ValueError("a bad batch")

    first, second = case.job.run(partial(case.script, before_clipping=fail), fails=True)
    assert "a bad batch" in second.error
    assert any(words in first.error for words in ("Connection", "Broken pipe", "Socket closed"))


JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(768, 768) for _ in range(6))))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(6):
    model(torch.ones(768)).sum().backward()
    optimizer.step()
dist.barrier()
del model  # Or gloo's threads live on into the interpreter's end, and can abort it.
dist.destroy_process_group()
"""


def test_a_job_runs_under_its_real_launcher(tmp_path, folder):
    (tmp_path / "job.py").write_text(JOB)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["offplan", "auto", "--limit", "min", "--spill-dir", folder, "--stats", "run.json", "-o", "job.plan"]
    command += ["--profile", "job.db", "--", *launcher]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--nproc-per-node", "2", "job.py"], cwd=tmp_path, env=env, check=True, timeout=600)
    for rank, name in enumerate(("run.json", "run.rank1.json")):
        stats = json.loads((tmp_path / name).read_text())
        assert (stats["rank"], stats["steps"], stats["steps_off_plan"]) == (rank, 6, 0)
        assert stats["fetched_bytes"]["state"] > 0
    assert (tmp_path / "job.rank1.plan").exists()
    again = subprocess.run(["offplan", "generate", "job.rank1.db"], cwd=tmp_path, capture_output=True, text=True)
    assert "with 2 to a node" in again.stderr  # So each rank has taken its share of the host.


def by_hand(see):
    """Rank 1 launches its collectives only after rank 0's backward, through all of which rank 0's are thus pending."""
    model, first = Net(width=256), dist.get_rank() == 0
    optimizer, ready, works = torch.optim.SGD(model.parameters(), lr=0.1), [], []

    def launch(parameter):
        works.append(dist.all_reduce(parameter.grad, async_op=True))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(launch if first else ready.append)
    for step in range(STEPS):
        gather = partial(functional.all_gather_tensor, model.blocks[1].up.weight.detach(), 0, dist.group.WORLD)
        weights = gather() if first else None
        model(batch(2 * step + dist.get_rank())).backward()
        if first:
            jobs.store.set(f"backward {step}", "done")
        else:
            jobs.store.wait([f"backward {step}"])
            weights = gather()
        while ready:
            launch(ready.pop(0))
        while works:
            works.pop().wait()
        see(weights + 0)
        optimizer.step()
        optimizer.zero_grad()
    see(model)


def test_nothing_moves_under_a_collective(folder):
    def alone(see):
        """The same step, so that the plan would move everything that the collectives work on."""
        model = Net(width=256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    job = jobs.Job(folder)
    job.record(alone)
    job.generate("min")
    plain, planned = jobs.execute(by_hand), job.run(by_hand)
    assert [outcome.seen for outcome in planned] == [outcome.seen for outcome in plain]
    assert planned[0].stats["releases_refused"] > 0
    assert planned[1].stats["stored_bytes"]["gradient"] > 0


def test_a_collective_that_is_followed_by_its_future_keeps_no_memory():
    def script(see):
        for _ in range(48):
            dist.all_reduce(torch.ones(MIB), async_op=True).get_future().wait()

    plain = jobs.execute(script)
    recorded = jobs.execute(script, {"mode": "record", "output": "", "steps": 1, "command": "", "spill_dir": None})
    assert recorded[0].peak < plain[0].peak + 64 * MIB


def test_a_rank_that_fails_while_recording_holds_nobody_up(folder):
    def script(see):
        model = DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(STEPS):
            if step == 3 and dist.get_rank() == 1:
                raise ValueError("a bad batch")
            model(batch(step)).backward()
            optimizer.step()

    job = jobs.Job(folder / "failing")
    job.folder.mkdir()
    outcomes = job.record(script, steps=3, fails=True)
    assert "a bad batch" in outcomes[1].error
    assert job.launcher.returncode == 1 and not job.profile.exists()
