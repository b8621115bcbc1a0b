"""What the benchmarks share: running a workload through offplan's stages, and printing tables and verdicts."""

import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

Figures = dict[str, Any]  # As in JSON.
Verdict = dict[str, str]


class Failure(Exception):
    pass


class Stopped(Failure):
    pass


def cause_in(errors: str) -> str:
    """The last exception, or else offplan's last message, or else the last line."""
    lines = errors.strip().splitlines()[::-1]
    marks = ("Error: ", "offplan: ", "offprof: ", "")
    return next((line for mark in marks for line in lines if mark in line), "")


def run(command: Sequence[object], log: Path, limit_s: float | None = None, **options: Any) -> str:
    """Returns the command's standard output, and adds all that it printed to the log."""
    command = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        process = subprocess.Popen(command, start_new_session=True, **streams, **options)
        try:
            ending, kind = f"exit status {process.wait(limit_s)}", Failure
        except subprocess.TimeoutExpired:
            ending, kind = f"stopped after {limit_s:.0f} s", Stopped
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
                    process.wait(5)
        out.seek(0), err.seek(0)
        output, errors = out.read(), err.read()
    with open(log, "ab", buffering=0) as file:  # One write, so that threads need no lock.
        file.write(f"$ {shlex.join(command)}\n{output}{errors[-20000:]}[{ending}]\n\n".encode())
    if process.returncode != 0:
        raise kind(f"{ending}: {cause_in(errors)[:400]}")
    return output


def last_json(output: str) -> Figures:
    """Some peers print a line or two as they exit."""
    lines = [line for line in output.splitlines() if line.startswith('{"')]
    if not lines:
        raise Failure("it printed no figures")
    return json.loads(lines[-1])


def present_device() -> str:
    """Asked of another process, so that this one takes no memory from the runs."""
    question = "import torch; print('cuda' if torch.cuda.is_available() else 'cpu')"
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True).stdout.split()
    return answer[-1] if answer else sys.exit(f"{sys.executable} cannot import PyTorch; run this with one that can")


def built_program(name: str) -> Path:
    path = Path(os.environ.get("OFFPLAN_BUILD", HERE.parent / "build"), "bench", name)
    return (
        path if path.exists() else sys.exit(f"there is no {path}; run `make`, or set OFFPLAN_BUILD to a build folder")
    )


class Stages:
    """Runs workloads plainly and under plans, and keeps profiles, plans and the log in one folder."""

    def __init__(self, folder: Path, device: str, seconds: float = math.inf) -> None:
        if not shutil.which("offplan"):
            sys.exit("offplan is not on PATH; install it, or add BUILD/python/offplan/bin")
        self.folder, self.device, self.deadline = folder.resolve(), device, time.monotonic() + seconds
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "log.txt"

    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, *command: object) -> str:
        return run(command, self.log, None if self.deadline == math.inf else max(self.left_s(), 0))

    def script(self, workload: str, steps: int, *flags: str) -> list[object]:
        return [sys.executable, HERE / "train.py", workload, "--device", self.device, "--steps", steps, *flags]

    def train(self, workload: str, steps: int, *flags: str) -> Figures:
        return last_json(self.run(*self.script(workload, steps, *flags)))

    def profile(self, workload: str) -> Path:
        return self.folder / f"{workload}.db"

    def record(self, workload: str, timed_steps: int) -> None:
        script = self.script(workload, timed_steps + 3)
        self.run("offprof", "record", "--steps", timed_steps, "-o", self.profile(workload), "--", *script)

    def generate(self, workload: str, limit: int | str, *options: str) -> tuple[Path, Figures]:
        """Returns the plan's path and its figures."""
        path = self.folder / f"{workload}-{''.join(filter(str.isalnum, ''.join((str(limit), *options))))}.plan"
        summary = self.run(
            "offplan", "generate", self.profile(workload), "--limit", limit, *options, "--json", "-o", path
        )
        return path, json.loads(summary)

    def train_planned(self, workload: str, steps: int, limit: int | str, *options: str) -> Figures:
        """The script's own figures, with the plan's under `plan` and the runtime's under `stats`."""
        path, summary = self.generate(workload, limit, *options)
        stats = path.with_suffix(".stats.json")
        figures = last_json(self.run("offplan", "run", path, "--stats", stats, "--", *self.script(workload, steps)))
        return figures | {"plan": summary, "plan_file": path.name, "stats": json.loads(stats.read_text())}


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes >= 2**32 else f"{size_bytes / 2**20:.0f} MiB"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, with the columns lined up."""
    widths = [max(len(row[column]) for row in (header, *rows)) for column in range(len(header))]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def verdict(target: str, met: bool | None, evidence: str) -> Verdict:
    """`met` is None where a run that it takes is missing."""
    return {"target": target, "status": {True: "met", False: "missed", None: "not measured"}[met], "evidence": evidence}


def conclude(path: Path, tables: Sequence[str], verdicts: list[Verdict], figures: Figures) -> int:
    """Prints the results, keeps them as Markdown and JSON, and returns the exit status."""
    lines = "\n".join(f"- {each['status']}: {each['target']} ({each['evidence']})" for each in verdicts)
    text = "\n\n".join((*tables, lines))
    path.with_suffix(".md").write_text(text + "\n")
    path.with_suffix(".json").write_text(json.dumps({**figures, "targets": verdicts}, indent=1) + "\n")
    print(text)
    return int(any(each["status"] == "missed" for each in verdicts))


def main(function: Callable[[], int]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the running process is stopped too.
    try:
        sys.exit(function())
    except (Failure, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
