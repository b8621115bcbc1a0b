"""Rehearses bench/gpu_check.py on the CPU device."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile

import gpu_check
import pytest

BENCH = gpu_check.HERE
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}


def pack(build, path):
    """The build's package as a wheel has it."""
    with zipfile.ZipFile(path, "w") as wheel:
        for file in (build / "python/offplan").rglob("*"):
            name = str(file.relative_to(build / "python"))
            if file.is_file() and "__pycache__" not in name:
                wheel.writestr(name, file.read_bytes())
    return path


def check(wheel, output, *options):
    command = [sys.executable, BENCH / "gpu_check.py", wheel, "--device", "cpu", "-o", output, *options]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True)
    return done, json.loads((output / "figures.json").read_text())["checks"]


def probe(build):
    command, env = [sys.executable, BENCH / "probes.py", "cpu"], {**ENV, "PYTHONPATH": str(build / "python")}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_every_probe_runs(build):
    done = probe(build)
    assert done.returncode == 0, done.stderr
    names = [json.loads(line)["probe"] for line in done.stdout.splitlines()]
    assert names == [*gpu_check.SHARED_PROBES, *gpu_check.LONE_PROBES]


@pytest.mark.slow
def test_rehearsal_leaves_its_figures(build, folder):
    out = folder / "out"
    done, checks = check(pack(build, folder / "a.whl"), out, "--only", "transformer", "llama-1b")
    assert done.returncode == 0, done.stdout + done.stderr
    assert checks["transformer min"]["figures"]["weights"] == checks["transformer plain"]["figures"]["weights"]
    assert checks["transformer recompute"]["figures"]["stats"]["recomputed_bytes"] > 0
    assert checks["transformer auto"]["figures"]["stats"]["plans_made"] == 1
    assert checks["llama-1b min"]["figures"]["stats"]["stored_bytes"]["state"] > 0
    assert "no GPU figures" in (out / "summary.txt").read_text()
    assert (out / "transformer.db").exists()
    with tarfile.open(out / "plans.tar.gz") as plans:
        assert {"transformer-min.plan", "transformer-min.stats.json"} < set(plans.getnames())


def test_a_crash_or_a_hang_stops_neither_the_check_nor_its_clock(build, tmp_path):
    broken = "import os, sys, time\ntime.sleep(600) if 'cupti' in sys.argv else os.abort()"
    wheel = pack(build, tmp_path / "a.whl")
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("torch.py", broken)
    done, checks = check(wheel, tmp_path / "out", "--only", "layout", "cupti", "small", "--seconds", "50")
    assert done.returncode == 1
    assert "exit status -6" in checks["layout"]["faults"][0]
    assert "stopped after" in checks["cupti"]["faults"][0]
    assert checks["small min"]["faults"] == ["there is no profile"]


@pytest.mark.parametrize("words", [["missing.whl"], [__file__]])
def test_anything_but_a_wheel_is_refused(words):
    done = subprocess.run([sys.executable, BENCH / "gpu_check.py", *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert "make wheel" in done.stderr
