#!/usr/bin/env python3
"""Checks a wheel of offplan on a GPU: the assumptions about hardware, a transformer of 1B parameters, three Llamas
under small limits, and then sleep, inference and data-parallel training.

It needs only Python with PyTorch, and transformers for inference, and carries on past failures. The exit status is 0 if
every selected check passed.
"""

import argparse
import json
import math
import os
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpu_jobs
import runs
from runs import HERE, Failure, size_text

SHARED_PROBES = (
    *("layout", "watch_block", "watch_mapped", "round_trip", "mapped_matmul", "mapped_attention", "mapped_cpu"),
    *("mapped_copy", "mapped_save", "mapped_foreach", "mapped_fused", "twin_on_stream", "triton_reads"),
)
LONE_PROBES = (
    "self_test",
    "stitching",
    "context_size",
    "overlap",
    "small_copies",
    "cupti",
)  # These measure, so they run alone.
JOBS = {
    "sleep": gpu_jobs.sleeping,
    "inference": gpu_jobs.generating,
    "ddp": partial(gpu_jobs.parallel, strategy="ddp"),
    "fsdp": partial(gpu_jobs.parallel, strategy="fsdp"),
}
LLAMAS = {  # The limit, and the options of train.py.
    "llama-3b": ("16GiB",),
    "llama-1b": ("8GiB", "--batch", 2, "--accumulate", 2, "--clip"),
    "llama-8b-lora": ("12GiB", "--batch", 2, "--checkpoint"),
}
LATE_PARTS = {"transformer", *LLAMAS, *JOBS}
PARTS = (*SHARED_PROBES, *LONE_PROBES, "small", "transformer", *LLAMAS, *JOBS)

# The most that one process may take, and the share of the budget by which a stage must end, so that one which hangs
# leaves time for the others.
PROBE_S, RUN_S, RECORD_S = 60, 75, 150
SHARED_END, LONE_END, SMALL_END, TRANSFORMER_END, LLAMAS_END = 0.1, 0.17, 0.25, 0.5, 0.9
HOST_LOSS_TOLERANCE, PREDICTION_TOLERANCE = 5e-3, 0.1  # Relative.


class OutOfTime(Failure):
    status = "not run"


def install(wheel, folder):
    """A wheel with no dependencies is installed by unpacking it, which needs no pip."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    for name in ("offprof", "offplan"):
        (folder / "offplan/bin" / name).chmod(0o755)


def describe(figures):
    if "peak_bytes" not in figures:
        shown = {key: f"{value:.3g}" if isinstance(value, float) else value for key, value in figures.items()}
        return ", ".join(f"{key} {value}" for key, value in shown.items() if not isinstance(value, dict))
    text = f"peak {size_text(figures['peak_bytes'])}, step {figures['step_s']:.3f} s"
    if "stats" in figures:
        stats = figures["stats"]
        text += (
            f" (limit {size_text(stats['limit_bytes'])}; predicted {size_text(stats['predicted_peak_bytes'])}, "
            f"{stats['predicted_step_s']:.3f} s)"
        )
    return text


class Check:
    """Runs processes within the time budget, and keeps the results on disk as they come."""

    def __init__(self, args, work):
        self.args, self.work, self.out = args, work, args.output.resolve()
        self.began = time.monotonic()
        self.deadline = self.began
        self.results, self.lock = {}, threading.Lock()
        self.label = "GPU" if args.device == "cuda" else "CPU device at a tiny size: a rehearsal, with no GPU figures"
        self.env = {**os.environ, "PYTHONFAULTHANDLER": "1"}
        for name, first in (("PATH", work / "site/offplan/bin"), ("PYTHONPATH", work / "site")):
            self.env[name] = os.pathsep.join(filter(None, (str(first), os.environ.get(name))))
        (self.out / "log.txt").write_text("")

    def end_stage_by(self, share):
        self.deadline = self.began + self.args.seconds * share

    def run(self, command, limit_s):
        """Returns the command's standard output."""
        limit_s = min(limit_s, self.deadline - time.monotonic())
        if limit_s < 1:
            raise OutOfTime("no time was left")
        return runs.run(command, self.out / "log.txt", limit_s, cwd=self.work, env=self.env)

    def figures_of(self, command, limit_s):
        return runs.last_json(self.run(command, limit_s))

    def attempt(self, name, job):
        """Runs a job that returns figures and a list of faults. Returns the figures, or None if there are none."""
        began, figures = time.monotonic(), None
        try:
            figures, faults = job()
            status = "failed" if faults else "passed"
        except Exception as error:
            status, faults = (
                getattr(error, "status", "failed"),
                [str(error) if isinstance(error, Failure) else repr(error)],
            )
        with self.lock:
            self.results[name] = {"status": status, "faults": faults, "took_s": time.monotonic() - began}
            self.results[name]["figures"] = figures
            print(self.line(name), flush=True)
            self.save()
        return figures

    def line(self, name):
        result = self.results[name]
        notes = filter(None, (*result["faults"], describe(result["figures"] or {})))
        return f"{result['status']:8}{name:26}{result['took_s']:4.0f} s  {'; '.join(notes)}".rstrip()

    def verdict(self):
        passed = sum(result["status"] == "passed" for result in self.results.values())
        return f"{passed} of {len(self.results)} checks passed in {time.monotonic() - self.began:.0f} s ({self.label})"

    def save(self):
        figures = {
            "device": self.args.device,
            "label": self.label,
            "wheel": self.args.wheel.name,
            "checks": self.results,
        }
        (self.out / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
        (self.out / "summary.txt").write_text("\n".join([self.verdict(), "", *map(self.line, self.results), ""]))

    def probe(self, name):
        def job():
            figures = self.figures_of([sys.executable, HERE / "probes.py", self.args.device, name], PROBE_S)
            del figures["probe"]
            return figures, []

        self.attempt(name, job)


class Workload:
    """The transformer at one size, plainly and under plans."""

    def __init__(self, check, name, size, *options):
        self.check, self.name, self.on_gpu = check, name, check.args.device == "cuda"
        size = size if self.on_gpu else "gpt-tiny"
        self.script = [sys.executable, HERE / "train.py", size, "--device", check.args.device, "--deterministic"]
        self.script += [*options, "--repeat-batch"]  # The loss then falls quickly, which shows the updates.
        self.profile = check.out / f"{name}.db"
        self.plain = check.attempt(f"{name} plain", lambda: (check.figures_of(self.script, RUN_S), []))
        self.recorded = check.attempt(f"{name} record", self.record) is not None

    def record(self):
        self.check.run(["offprof", "record", "--steps", 2, "-o", self.profile, "--", *self.script], RECORD_S)
        self.check.run(["offprof", "report", self.profile], RUN_S)
        return {"profile": self.profile.name}, []

    def differences(self, figures, exact=True):
        if self.plain is None:
            return ["there is no plain run to compare with"]
        if not exact:
            pairs = zip(figures["losses"], self.plain["losses"], strict=True)
            is_close = all(math.isclose(*pair, rel_tol=HOST_LOSS_TOLERANCE) for pair in pairs)
            return [] if is_close else ["not close to the plain run's losses"]
        return [
            f"not the plain run's {key}" for key in ("losses", "weights", "state") if figures[key] != self.plain[key]
        ]

    def reference(self, name, *options):
        def job():
            figures = self.check.figures_of([*self.script, *options], RUN_S)
            return figures, self.differences(figures)

        self.check.attempt(f"{self.name} {name}", job)

    def run_plan(self, name, options, needs_disk, at_once):
        if not self.recorded:
            raise Failure("there is no profile")
        stem = f"{self.name}-{''.join(filter(str.isalnum, name))}"
        plan, stats = self.check.work / f"{stem}.plan", self.check.work / f"{stem}.stats.json"
        if not at_once:
            self.check.run(["offplan", "generate", self.profile, *options, "-o", plan], RUN_S)
        command = ["auto", *options, "-o", plan] if at_once else ["run", plan]
        figures = self.check.figures_of(["offplan", *command, "--stats", stats, "--", *self.script], RECORD_S)
        figures["stats"] = json.loads(stats.read_text())
        figures["stats"].pop("timeline", None)  # It is long, and the archive has it.
        faults = self.differences(figures, exact="--host-update" not in options)
        if figures["peak_bytes"] > figures["stats"]["limit_bytes"]:
            faults.append("over the limit")
        if figures["stats"]["steps_off_plan"]:
            faults.append(f"{figures['stats']['steps_off_plan']} steps left the plan")
        missed = abs(figures["stats"]["predicted_step_s"] / figures["step_s"] - 1)
        if self.on_gpu and self.name in LLAMAS and missed > PREDICTION_TOLERANCE:
            faults.append(f"the prediction is {missed:.0%} off")
        if needs_disk and not (figures["stats"]["disk_bytes"] and figures["state_on_host"]):
            faults.append("no optimizer state was on the disk")
        if "recompute" in options and not figures["stats"]["recomputed_bytes"]:
            faults.append("nothing was recomputed")
        if "--host-update" in options and not any(
            "host_tick" in each for each in json.loads(plan.read_text())["buffers"]
        ):
            faults.append("nothing was updated on the host")
        return figures, faults

    def planned(self, name, *options, needs_disk=False, at_once=False):
        self.check.attempt(f"{self.name} {name}", lambda: self.run_plan(name, options, needs_disk, at_once))


def run_parts(check, parts, limits):
    check.end_stage_by(SHARED_END if parts - set(SHARED_PROBES) else 1)
    with ThreadPoolExecutor(max(1, min(6, len(os.sched_getaffinity(0)) // 2))) as pool:
        list(pool.map(check.probe, [name for name in SHARED_PROBES if name in parts]))
    check.end_stage_by(LONE_END if parts & {"small", *LATE_PARTS} else 1)
    for name in LONE_PROBES:
        if name in parts:
            check.probe(name)
    if "small" in parts:
        check.end_stage_by(SMALL_END if parts & LATE_PARTS else 1)
        small = Workload(check, "small", "gpt-small")
        small.planned("disk", "--limit", "min", "--host-limit", "1MiB", needs_disk=True)
        small.planned("min", "--limit", "min")
        small.planned("recompute", "--limit", "min", "--policy", "recompute")
        if small.on_gpu:
            small.planned("host update", "--limit", "min", "--host-update")
    if "transformer" in parts:
        check.end_stage_by(TRANSFORMER_END if parts & {*LLAMAS, *JOBS} else 1)
        large = Workload(check, "transformer", "gpt-1b")
        large.planned(limits[0], "--limit", limits[0])
        large.planned("recompute", "--limit", limits[0], "--policy", "recompute")
        large.planned("auto", "--limit", limits[0], at_once=True)
        large.reference("checkpoint", "--checkpoint")
        if large.on_gpu:
            large.planned("host update", "--limit", "min", "--host-update")
        for limit in limits[1:]:
            large.planned(limit, "--limit", limit)
        if large.on_gpu:  # If this differs too, no difference above is offplan's doing.
            large.reference("plain again")
    check.end_stage_by(LLAMAS_END if parts & set(JOBS) else 1)
    for name in filter(parts.__contains__, LLAMAS):
        limit, *options = LLAMAS[name]
        limit = limit if check.args.device == "cuda" else "min"
        Workload(check, name, name, *options).planned(limit, "--limit", limit)
    check.end_stage_by(1)
    for name in filter(parts.__contains__, JOBS):
        check.attempt(name, partial(JOBS[name], check))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="from `make wheel`")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check"), help="a folder (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=("probes", *PARTS), metavar="PART", help="any of: %(choices)s")
    parser.add_argument("--limits", nargs="+", metavar="LIMIT", help="for the transformer (default: 50%% 75%% min)")
    parser.add_argument("--seconds", type=int, default=1000, help="the time budget (default: %(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses at a tiny size")
    args = parser.parse_args()
    if not zipfile.is_zipfile(args.wheel):
        parser.error(f"{args.wheel} is not a wheel; build one with `make wheel`")
    return args


def main():
    args = parse_arguments()
    parts = set(args.only or PARTS)
    if "probes" in parts:
        parts |= {*SHARED_PROBES, *LONE_PROBES}
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        work = Path(folder)
        try:
            install(args.wheel, work / "site")
            args.output.mkdir(parents=True, exist_ok=True)
            check = Check(args, work)
        except OSError as error:
            sys.exit(f"cannot install {args.wheel} and write to {args.output}: {error}")
        try:
            run_parts(check, parts, args.limits or (["50%", "75%", "min"] if args.device == "cuda" else ["min"]))
        finally:
            with tarfile.open(check.out / "plans.tar.gz", "w:gz") as archive:
                for path in sorted([*work.glob("*.plan"), *work.glob("*.stats.json")]):
                    archive.add(path, path.name)
    print(f"{check.verdict()}; see {args.output}")
    return int(any(result["status"] != "passed" for result in check.results.values()))


if __name__ == "__main__":
    runs.main(main)
