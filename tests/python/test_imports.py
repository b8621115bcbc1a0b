"""Whatever a recording imports counts as the script's memory. `torch._dynamo` alone takes up to 170 MiB."""

import subprocess
import sys

import pytest
from harness import DEVICE

# The harness has imported it, as any optimizer does. So this is a new Python, and it updates its weights by hand.
SCRIPT = """
import os, sys, torch
from torch import nn
device, folder = sys.argv[1:]

def work():
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).to(device)
    data = torch.ones(2, 64, 128, device=device)
    with torch.no_grad():
        model(data)
    for _ in range(4):
        model(data).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    ignored = {*sys.stdlib_module_names, "offplan"}
    print(*(name for name in sys.modules if name.partition(".")[0] not in ignored), flush=True)

if os.fork() == 0:
    work()
    os._exit(0)
os.wait()
from offplan._session import launch
settings = {"mode": "record", "output": folder + "/train.db", "steps": 1, "command": "", "spill_dir": folder}
launch.start({**settings, "run_on": True}, lambda _: None)
work()
"""


@pytest.mark.any_device
def test_a_recording_imports_nothing_that_the_script_does_not(stages):
    done = subprocess.run([sys.executable, "-c", SCRIPT, DEVICE, stages.folder], capture_output=True, text=True)
    assert done.returncode == 0 and stages.profile.exists(), done.stderr
    plain, recorded = (set(line.split()) for line in done.stdout.splitlines())
    assert "torch._dynamo" not in plain
    assert recorded - plain == set()
