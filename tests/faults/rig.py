"""Runs the survivor under a plan, in a process whose disk can be made to fail. See tests/devices/preload.c."""

import functools
import multiprocessing.forkserver
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import pytest
from harness import TRANSFERS_ONLY, Stages, execute
from survivor import BETWEEN_KERNELS, Fault, survive

OPTIONS = {
    "transfers": TRANSFERS_ONLY,
    "recipes": ("--policy", "recompute", "--set", "grain=all"),
    "little host memory": (*TRANSFERS_ONLY, "--host-limit", "256KiB"),  # For two buffers at most.
}
# For each device, a plan with homes in the spill file.
ON_DISK = ["transfers", pytest.param("little host memory", marks=[pytest.mark.cuda, pytest.mark.any_version])]


class Outcome(NamedTuple):
    result: Any
    stats: dict


def keep_result(function, see):
    see.notes["result"] = function()


@functools.cache
def plain_history(steps):
    return execute(functools.partial(keep_result, functools.partial(survive, Fault(), steps))).notes["result"].history


@functools.cache
def preloaded_processes(build):
    """They are forks of one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rig"])
    libraries = [os.environ.get("LD_PRELOAD", ""), str(build / "tests/devices/liboff_test_preload.so")]
    paths = [os.environ.get("PYTHONPATH", ""), *sys.path]
    with mock.patch.dict(os.environ, LD_PRELOAD=":".join(libraries), PYTHONPATH=":".join(filter(None, paths))):
        multiprocessing.forkserver.ensure_running()
    return context


class Rig:
    """`plan` is one of OPTIONS."""

    def __init__(self, build, folder, plan):
        self.stages, self.context = Stages(tempfile.mkdtemp(dir=folder), overtaking=1), preloaded_processes(build)
        self.stages.record(functools.partial(keep_result, functools.partial(survive, Fault(), 4)), steps=1)
        self.stages.generate("min", *OPTIONS[plan])

    def run(self, function):
        """The function and its result must be picklable."""
        with ProcessPoolExecutor(1, self.context) as pool:
            run = pool.submit(self.stages.run, functools.partial(keep_result, function)).result()
        assert {path.name for path in self.stages.folder.iterdir()} <= {"train.db", "train.plan", "stats.json"}
        return Outcome(run.notes["result"], run.stats)

    def survives(self, fault, steps):
        """Every step ends as in the plain run, and a tensor saved after a failure is as before that step or after."""
        outcome, plain = self.run(functools.partial(survive, fault, steps)), plain_history(steps)
        assert outcome.result.history == plain
        for failure in outcome.result.failures:
            for saved, *allowed in zip(failure.saved, plain[failure.step - 1], plain[failure.step], strict=True):
                assert saved in allowed or failure.message == BETWEEN_KERNELS, failure[:3]
        return outcome
