"""What people with small cards use, unedited and through the real commands."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import MIB, assert_on_plan
from models import STEPS, Net, train
from offplan._session.planned import PlannedSession
from offplan._session.session import Session
from torch import nn

pytestmark = pytest.mark.stack

ROOT = Path(__file__).resolve().parents[2]
ACCELERATE = Path(sys.executable).with_name("accelerate")
# The peak of a command, and not of what this process has started before.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def outcome(folder, *command):
    """The losses that it prints and the weights that it saves, and its peak."""
    folder.mkdir()
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *command], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *lines, peak = done.stdout.splitlines()
    printed = [line.partition(" seconds")[0] for line in lines if line.startswith(("step", "losses"))]
    assert printed
    files = [path.read_bytes() for path in sorted(folder.rglob("*.safetensors"))]
    # The order of a header's metadata is random.
    return (printed, [data[8 + int.from_bytes(data[:8], "little") :] for data in files]), int(peak)


@pytest.mark.parametrize(
    ("launcher", "words", "share"),
    [
        ([sys.executable], "qlora_trl.py --steps 4 --batch 1 --length 16 --rank 128", 0.8),
        ([ACCELERATE, "launch"], "diffusion_lora.py --steps 7 --sample-every 5 --size 8 --layers 8", 0.8),
        ([sys.executable], "train_lm.py --compile --layers 2 --width 1024 --batch 1 --length 128 --steps 4", 0.8),
    ],
    ids=["QLoRA", "diffusion", "compiled"],
)
def test_an_example_gives_the_same_in_less_memory(stages, launcher, words, share):
    name, *flags = words.split()
    command, stats = [*launcher, ROOT / "examples" / name, *flags], stages.folder / "stats.json"
    plain, plain_peak = outcome(stages.folder / "plain", *command)
    limit = int(share * plain_peak)
    planned, peak = outcome(
        stages.folder / "auto", "offplan", "auto", "--limit", str(limit), "--stats", stats, "--", *command
    )
    assert planned == plain
    assert peak <= limit
    assert not json.loads(stats.read_text())["left_in_place_bytes"]


@pytest.fixture(scope="module")
def libraries():
    """Imported once instead of in every run."""
    for name in (
        "bitsandbytes",
        "optimum.quanto",
        "torchao.optim",
        "torchao.quantization",
        "torch._inductor.compile_fx",
    ):
        importlib.import_module(name)
    torch._inductor.config.compile_threads = 1


def by_torchao(layer):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer, Int8WeightOnlyConfig())


def by_quanto(layer):
    from optimum import quanto

    quanto.quantize(layer, weights=quanto.qint8)
    quanto.freeze(layer)


def by_bitsandbytes(layer):
    from bitsandbytes.nn import Linear4bit, Params4bit

    packed = Linear4bit(1, 1, bias=False, compute_dtype=torch.float32)
    packed.weight = Params4bit(layer[0].weight.data, quant_type="nf4", compress_statistics=False, module=packed).to(
        "cpu"
    )
    layer[0] = packed


@pytest.mark.parametrize("quantise", [by_torchao, by_quanto, by_bitsandbytes])
def test_quantised_weights_leave_as_they_are_built_and_are_written_once(stages, libraries, quantise):
    layers, width = 32, 1024

    def script(see):
        model = nn.Sequential()
        for _ in range(layers):
            model.append(nn.Sequential(nn.Linear(width, width, bias=False).requires_grad_(False)))
            quantise(model[-1])
        for step in range(STEPS):
            see(model(torch.full((2, width), float(step))))
            if step == 1 and isinstance(Session.current, PlannedSession):
                see.notes["stored"] = Session.current.stats()["stored_bytes"]

    run = stages.compare(script)
    ((size, unmanaged),) = stages.query("SELECT (SELECT sum(size_bytes) FROM buffers), min(unmanaged_bytes) FROM ticks")
    assert size >= layers * width * width // 2 and unmanaged < MIB
    assert run.stats["stored_bytes"] == run.notes["stored"] and run.stats["fetched_bytes"]["parameter"] > 3 * size
    assert run.peak <= run.stats["limit_bytes"]


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_the_state_of_an_8_bit_optimizer_streams(stages, libraries, library):
    def script(see):
        model = Net(2, 256)
        optimizer = importlib.import_module(f"{library}.optim").AdamW8bit(
            [p for p in model.parameters() if p.dim() == 2]
        )
        train(lambda *values: see(values[0]), model, optimizer, steps=5)

    run = stages.compare(script, timed_steps=1)
    assert_on_plan(run)
    starts = stages.query("SELECT DISTINCT first_tick FROM uses JOIN buffers ON id = buffer WHERE kind = 'state'")
    assert len(starts) >= 6


def test_the_manual_names_the_versions_that_run_here():
    named = re.findall(r"^\| `([\w-]+)` \| (\d[\d.]+) \|", (ROOT / "docs/scripts.md").read_text(), re.MULTILINE)
    assert len(named) == 8
    assert named == [(name, importlib.metadata.version(name)) for name, _ in named]
