"""The commands around a job of several ranks, whose recordings are samples."""

import re

import pytest

JOB = """
import os, shutil, sys, torch
torch.claim()
for rank in sys.argv[1:] if torch.settings["mode"] == "record" else ():
    shutil.copy(f"{os.environ['SAMPLES']}/{rank}.db", f"{torch.settings['output']}.rank{rank[-1]}")
"""
NODE = ("--", "python", "job.py", "rank3", "rank2")


@pytest.fixture(autouse=True)
def job(shell, samples):
    shell.write("job.py", JOB)
    shell.env["SAMPLES"] = str(samples)


def test_a_node_records_one_profile_and_reports_its_ranks_side_by_side(shell):
    before = shell.files()
    assert "this node has 2 of the job's 4 ranks" in shell.run("offprof", "record", *NODE).stderr
    assert shell.files() == before | {"train.db"}
    report = shell.run("offprof", "report", "train.db").stdout
    rows = [re.split(r"  +", line.strip()) for line in report.splitlines()]
    for row in (["rank", "2", "3"], ["activations", "192 MiB", "193 MiB"], ["DDP's buckets", "48.0 MiB", "48.0 MiB"]):
        assert row in rows
    assert "gathered weights" not in report


def test_the_limit_is_for_each_rank_and_the_host_limit_for_the_node(shell):
    shell.run("offprof", "record", *NODE)
    plan = shell.json("offplan", "generate", "train.db", "--limit", "300MiB", "--host-limit", "1GiB", "--json")
    assert (plan["limit_bytes"], plan["host_limit_bytes"]) == (300 << 20, 512 << 20)


def test_a_missing_rank_leaves_no_profile(shell):
    before = shell.files()
    assert "only 1 of this node's 2 ranks" in shell.run("offprof", "record", *NODE[:-1], status=1).stderr
    assert shell.files() == before
