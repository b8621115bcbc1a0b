"""The real commands around a real script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness
import mock_gpu
import pytest
from harness import TRANSFERS_ONLY

SCRIPT = """
import sys
import torch
from models import Net, batch, train

torch.manual_seed(0)

def show(*values):
    print([getattr(value, "tolist", lambda: None)() for value in values])

try:
    train(show, Net(), data=lambda step: batch(step, 1024))
finally:
    print("cleaned up")
sys.exit(3)
"""


@pytest.mark.slow
def test_record_generate_and_run(stages):
    def run(*words, status=0):
        helpers = [str(Path(module.__file__).parent) for module in (harness, mock_gpu)]
        path = os.pathsep.join([*helpers, os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(words, cwd=stages.folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    (stages.folder / "train.py").write_text(SCRIPT)
    script = [sys.executable, "-m", "train"]
    plain = run(*script, status=3)

    recording = run("offprof", "record", "--steps", "1", "--", *script)
    assert recording.stdout.splitlines() == plain.stdout.splitlines()[:3]
    assert "step 3 of 3 (timed)" in recording.stderr
    assert "monotonic clock" in recording.stderr
    assert "blocks.* (3 Block)" in run("offprof", "report", "train.db").stdout

    run("offplan", "generate", "train.db", "--limit", "50%", status=1)  # Most of so small a job is PyTorch itself.
    run(*recording.stderr.rpartition("next: ")[2].split())
    run("offplan", "generate", "train.db", "--limit", "min", *TRANSFERS_ONLY)
    run("offplan", "check", "train.plan", "train.db")
    planned = run("offplan", "run", "train.plan", "--stats", "stats.json", "--strict", "--", *script, status=3)
    assert planned.stdout == plain.stdout
    stats = json.loads((stages.folder / "stats.json").read_text())
    assert (stats["steps"], stats["steps_off_plan"]) == (7, 0)
    assert stats["stored_bytes"]["activation"] > 0
    assert {path.name for path in stages.folder.iterdir()} == {"train.py", "train.db", "train.plan", "stats.json"}
    run("offplan", "report", "train.plan", "train.db", "--stats", "stats.json", "--points", "0")
    assert "Measured, in step 4" in (stages.folder / "train.html").read_text()
