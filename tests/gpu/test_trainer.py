"""examples/hf_trainer.py, a pretrained model on real text, through the real commands on the mock GPU."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import MIB

pytestmark = [pytest.mark.cuda, pytest.mark.any_version, pytest.mark.frameworks]

STEPS = 4
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/hf_trainer.py"
SCRIPT = [sys.executable, EXAMPLE, "--steps", str(STEPS), "--batch", "1", "--length", "32", "--output", "model"]


class Training(NamedTuple):
    losses: str
    weights: str
    gpu: dict  # The mock's own counts.


def run(folder, *command):
    """A violation ends a process with the status 70."""
    env = {**os.environ, "DRYGPU_STATS": "gpu.json", "OMP_NUM_THREADS": "1"}
    env.pop("PYTORCH_NVML_BASED_CUDA_CHECK")
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(folder, *launcher):
    losses = run(folder, *launcher, *SCRIPT).splitlines()[-1]
    weights, counts = folder / "model/model.safetensors", folder / "gpu.json"
    training = Training(losses, hashlib.sha256(weights.read_bytes()).hexdigest(), json.loads(counts.read_text()))
    weights.unlink(), counts.unlink()
    return training


def test_fine_tuning_is_bit_identical_and_within_its_limit(stages):
    folder = stages.folder
    plain = train(folder)
    assert len(set(json.loads(plain.losses.removeprefix("losses ")))) == STEPS

    run(folder, "offprof", "record", "--steps", "1", "--spill-dir", ".", "--", *SCRIPT)
    assert stages.query("SELECT device, clock FROM profile") == [("cuda", "CUPTI activity records")]
    limit_bytes = stages.generate(stages.between(0.1), "--policy", "auto")["limit_bytes"]
    assert limit_bytes < plain.gpu["peak_device_bytes"] - 400 * MIB

    planned = train(folder, "offplan", "run", "train.plan", "--strict", "--stats", "stats.json", "--")
    stats = json.loads((folder / "stats.json").read_text())
    assert (planned.losses, planned.weights) == (plain.losses, plain.weights)
    assert planned.gpu["peak_device_bytes"] <= limit_bytes
    assert (stats["steps"], stats["steps_off_plan"], stats["releases_refused"]) == (STEPS, 0, 0)
    assert stats["stored_bytes"]["state"] > 0 and not stats["left_in_place_bytes"]
    assert stats["host_blocks"] == stats["disk_bytes"] == 0
    assert planned.gpu["unmaps"] == planned.gpu["event_waits"] == 0
    assert planned.gpu["device_waits"] == plain.gpu["device_waits"]
