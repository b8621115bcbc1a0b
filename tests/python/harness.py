"""Runs a script, written as a function, plainly, under the recorder and under a plan.

Each run is a fork of the test process, which has PyTorch imported already and never computes itself. On the mock
GPU, a violation of the CUDA API fails the run, and the peak is that of the device.
"""

import atexit
import contextlib
import ctypes
import gc
import hashlib
import json
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import mock_gpu
import models
import torch
import torch._dynamo  # Optimizers import it, which takes a second each time.
from mock_gpu import DEVICE, placed  # noqa: F401 (for the tests)
from offplan import _native
from offplan._session import launch, launcher
from offplan._step import ticks
from offplan._torch import operators

MIB = 1 << 20
TIMEOUT_S = 300
GPU_SLICE_BYTES = 1 << 18  # So that a small model's update has several slices, like a large one's.
TRANSFERS_ONLY = ("--set", "recompute=false", "--set", "early=false")
FORCED = ("--policy", str(Path(__file__).with_name("forced.lua")))

# In a fork this would page in parts of the libraries, which a real process has had since they were loaded.
_native.watch_threads(False)

if mock_gpu.PRESENT:  # Each takes half a second, and would give the same in every fork.
    list(operators.mutating(None, built_in=True))
    _native.host_calibrate = mock.Mock(return_value=_native.host_calibrate(1))


def status_bytes(key):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(key))


def digest(value):
    """Stands for a value bit for bit."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return digest(value.state_dict())
    if isinstance(value, dict):
        return [(key, digest(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [digest(part) for part in value]
    if not torch.is_tensor(value):
        return repr(value)
    dense = value.detach().cpu().to_dense().contiguous().flatten()
    return hashlib.sha256(dense.view(torch.uint8).clone().numpy()).hexdigest()[:16]


@dataclass
class Outcome:
    seen: list = field(default_factory=list)
    peak: int = 0
    error: str = ""  # The traceback of what the script raised.
    messages: str = ""
    stats: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)  # What the script noted besides, which is not compared.
    gpu: dict = field(default_factory=dict)  # The mock's counts.
    violations: list = field(default_factory=list)

    def __call__(self, *values):
        """The script's way to observe something."""
        self.seen.append(digest(values))


def _shed_inheritance():
    """What the test process has left lying about would be freed in mid-run, and by more than a small model weighs."""
    for name in ("last_value", "last_exc"):  # Of a test that failed. A recording would take it for the script's.
        vars(sys).pop(name, None)
    gc.freeze()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Restarts VmHWM.


def _child(script, settings, gpu, result, messages):
    os.dup2(messages.fileno(), 2)
    sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    signal.alarm(TIMEOUT_S)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts its background jobs without it.
    atexit._clear()
    _shed_inheritance()
    if mock_gpu.PRESENT:
        mock_gpu.configure(**gpu)
        mock.patch.object(ticks, "GPU_SLICE_BYTES", GPU_SLICE_BYTES).start()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    outcome = Outcome()

    def report(run_exit_handlers):
        outcome.peak = status_bytes("VmHWM")
        run_exit_handlers()
        if mock_gpu.PRESENT:
            outcome.gpu, outcome.violations = mock_gpu.stats(), mock_gpu.violations()
            outcome.peak = outcome.gpu["peak_device_bytes"]
        sys.stderr.flush()
        pickle.dump(outcome, result)
        result.flush()
        os._exit(0)

    launcher.die = lambda: report(lambda: None)  # A recording that has no launcher kills itself.
    try:
        if settings is not None:
            launch.start(settings, lambda _: None)
        script(outcome)
    except SystemExit:
        pass
    except BaseException as error:
        outcome.error = traceback.format_exc()
        sys.last_value = error  # As Python does before it exits.
    report(atexit._run_exitfuncs)


def execute(script, settings=None, fails=False, gpu=None, violates=False):
    """Calls `script(see)` in a child. `settings` are a launcher's, and `gpu` those of the mock."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile("w+") as messages:
        if (pid := os.fork()) == 0:
            try:
                _child(script, settings, gpu or {}, result, messages)
            finally:
                os._exit(0)
        status = os.waitpid(pid, 0)[1]
        result.seek(0)
        messages.seek(0)
        assert status == 0, f"the script died with {os.waitstatus_to_exitcode(status)}: {messages.read()}"
        outcome = pickle.load(result)
        outcome.messages = messages.read()
    if bool(outcome.error) != fails:
        raise AssertionError((outcome.error or "the script did not fail\n") + outcome.messages)
    if bool(outcome.violations) != violates:
        raise AssertionError("\n".join(outcome.violations[:3]) or "the mock found no violation")
    return outcome


def fix_times(build, profile, copy=None, stride=1):
    """Makes a profile, or a copy of it, one whose plans are always the same. See tests/host/fix_times.c."""
    subprocess.run([build / "tests/host/fix_times", profile, copy or profile, str(stride)], check=True)


class Stages:
    """The three stages, with their files in `folder`."""

    def __init__(self, folder, **gpu):
        self.folder, self.gpu = Path(folder), gpu
        self.profile, self.plan = self.folder / "train.db", self.folder / "train.plan"
        self.forces = False  # `compare` also tries the script with its blocks checkpointed, and every move forced.

    def record(self, script, steps=2, **options):
        settings = {"mode": "record", "output": str(self.profile), "steps": steps, "command": "test"}
        return self.execute(script, settings, **options)

    def execute(self, script, settings=None, gpu=None, **options):
        settings = settings and {**settings, "spill_dir": str(self.folder)}
        return execute(script, settings, gpu={**self.gpu, **(gpu or {})}, **options)

    def generate(self, limit="min", *flags):
        """Whether recomputing pays depends on the times that were measured, so only flags can ask for it."""
        flags = flags or TRANSFERS_ONLY
        command = ["offplan", "generate", self.profile, "--limit", str(limit), "--json", "-o", self.plan, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def between(self, share):
        """A limit this far from the smallest towards the plain peak."""
        least = self.generate("min")["limit_bytes"]
        return int(least + share * (self.generate("100%")["limit_bytes"] - least))

    def run(self, script, strict=False, **options):
        return self.with_stats(script, {"mode": "run", "plan": str(self.plan), "strict": strict}, **options)

    def auto(self, script, limit="min", *flags, fails=False, gpu=None, **settings):
        settings = {"mode": "auto", "limit": str(limit), "flags": list(flags or TRANSFERS_ONLY), **settings}
        return self.with_stats(script, settings, fails=fails, gpu=gpu)

    def with_stats(self, script, settings, **options):
        stats = self.folder / "stats.json"
        stats.unlink(missing_ok=True)
        outcome = self.execute(script, {**settings, "stats": str(stats)}, **options)
        if stats.exists():
            outcome.stats = json.loads(stats.read_text())
        return outcome

    def recompute(self, script, grain="all"):
        """Runs the script under a plan that recomputes at this grain."""
        self.generate("min", "--policy", "recompute", "--set", f"grain={grain}")
        return self.run(script)

    def force(self, script, *flags, **options):
        """Runs the script under a plan that reuses every result and updates early, in little more than that needs."""
        least = self.generate("min", *FORCED, *flags)["limit_bytes"]
        self.generate(least + 4 * MIB, *FORCED, *flags)
        return self.run(script, **options)

    def compare_forced(self, script, timed_steps=2):
        plain = self.execute(script)
        recording = self.record(script, timed_steps)
        assert self.profile.exists(), recording.messages
        forced = self.force(script)
        assert plain.seen
        assert forced.seen == plain.seen
        return forced

    def query(self, statement):
        with contextlib.closing(sqlite3.connect(self.profile)) as profile:
            return profile.execute(statement).fetchall()

    def compare(self, script, share=0.0, timed_steps=2):
        """Records the script and returns the outcome of its planned run, which equals the plain one."""
        if self.forces:
            with mock.patch.object(models.Block, "is_checkpointed", True):
                self.compare_forced(script, timed_steps)
        plain = self.execute(script)
        recording = self.record(script, timed_steps)
        assert self.profile.exists(), recording.messages
        self.generate(self.between(share) if share else "min")
        planned = self.run(script)
        assert plain.seen
        assert planned.seen == plain.seen
        assert sum(planned.stats["stored_bytes"].values()) > 0, "nothing was offloaded"
        planned.notes.update(plain_peak=plain.peak, recording_peak=recording.peak, recording=recording.messages)
        return planned


def assert_on_plan(outcome):
    assert outcome.stats["steps_off_plan"] == 0, outcome.messages
    assert outcome.stats["releases_refused"] == 0


def assert_within_limit(outcome, saving=0):
    assert outcome.peak <= outcome.stats["limit_bytes"], outcome.messages
    assert outcome.stats["limit_bytes"] <= outcome.notes["plain_peak"] - saving, "the limit was no constraint"
