"""The real commands and start-up module, with stand-ins for torch and for the Python side that they start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

LAUNCH = """
import sys
from offplan._session.launcher import Launcher
def start(settings, claim):
    torch = sys.modules["torch"]
    assert torch.complete
    torch.settings, torch.claim, torch.launcher = settings, claim, Launcher(settings.pop("trail", None))
"""

TORCH = """
import os, shutil
settings = None
def record():
    claim()
    shutil.copy(os.environ["SAMPLE_PROFILE"], settings["output"])
    launcher.note_recording()
def train(steps=100):
    claim()
    if settings["mode"] == "record" and steps >= settings["steps"] + 2:
        record()
        launcher.rest(60)
complete = True
"""

TRAIN = """
import json, torch
print(json.dumps(torch.settings))
torch.train()
"""


def restore_signals():
    """Under nohup, or in a shell's background, these are ignored, and a child would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


class Shell:
    """Runs commands in a folder of their own."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env

    def start(self, *words, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**streams, "cwd": self.folder, "text": True, "errors": "surrogateescape", **options}
        options.setdefault("preexec_fn", restore_signals)
        return subprocess.Popen(words, env={**self.env, **(env or {})}, **options)

    def run(self, *words, status=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*words, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=600)
            finally:
                process.kill()
        assert process.returncode == status, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(words, status, stdout, stderr)

    def json(self, *words, **options):
        return json.loads(self.run(*words, **options).stdout)

    def write(self, name, text, executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if executable else 0o644)
        return path

    def files(self):
        return {path.name for path in self.folder.iterdir()}


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def package(build, tmp_path_factory):
    package = tmp_path_factory.mktemp("site packages") / "offplan"
    for part in ("bin", "_boot"):
        shutil.copytree(build / "python/offplan" / part, package / part)
    (package / "__init__.py").write_text("")
    (package / "_session").mkdir()
    (package / "_session/launch.py").write_text(LAUNCH)
    shutil.copy(build / "python/offplan/_session/launcher.py", package / "_session")
    return package


@pytest.fixture(scope="session")
def samples(build, tmp_path_factory):
    """Holds cpu.db, cuda.db and varied.db, which tests/profiler/write_sample.c describes."""
    folder = tmp_path_factory.mktemp("samples")
    subprocess.run([build / "tests/profiler/write_sample"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def new_shell():
    """Makes a shell in an empty folder, with nothing of the checkout or its build in reach."""

    def make(*programs):
        path = [*map(str, programs), *(entry for entry in os.get_exec_path() if not entry.endswith("/offplan/bin"))]
        env = {**os.environ, "PATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
        for name in ("PYTHONPATH", "MAKEFLAGS", "MAKELEVEL"):
            env.pop(name, None)
        return Shell(Path(tempfile.mkdtemp(dir=parent)).resolve(), env)

    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:  # A spill file needs a disk, which /tmp may not be.
        yield make


@pytest.fixture
def shell(new_shell, package, samples, tmp_path):
    shell = new_shell(package / "bin", Path(sys.executable).parent)
    shell.env.update(SAMPLE_PROFILE=str(samples / "cpu.db"))
    shell.write("torch/__init__.py", TORCH)
    shell.write("torch/version.py", "__version__ = '2.10.0'")
    shell.write("train.py", TRAIN)
    return shell


@pytest.fixture
def plan(shell, samples):
    shell.run("offplan", "generate", samples / "cpu.db", "--limit", "60%", "-o", "train.plan")
    return "train.plan"
