#!/usr/bin/env python3
"""Runs plain PyTorch, offplan and the peers side by side, on whichever device is present.

Each run leaves a file in the output folder. The same command goes on with the missing runs, and reports on all.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import chart
import links
import runs
import standings
from runs import Figures
from sizes import SIZES

UNFINISHED = 3  # The exit status of a piece that is not the last.
OFFLOADERS = ("save_on_cpu", "fsdp2", "torchao", "deepspeed")
PACKAGES = ("torchao", "deepspeed")  # Peers that do not come with PyTorch.
PEERS = ("checkpoint", *(name + suffix for name in OFFLOADERS for suffix in ("", "+checkpoint")))
DEFAULTS = {
    "cpu": {"workloads": ["gpt"], "limits": ["50%", "35%"], "peers": PEERS[:1], "rounds": 2, "steps": 4},
    "cuda": {
        "workloads": ["llama-3b", "llama-1b", "llama-8b-lora", "gpt"],
        "limits": ["16GiB", "24GiB"],
        "peers": PEERS,
        "rounds": 1,
        "steps": 6,
        "seconds": 450,
    },
}


class Contender(NamedTuple):
    kind: str  # plain, peer or offplan
    setting: str = ""  # The peer, or offplan's limit: a size, a share of the plain peak, or a peer for its peak.
    host_update: bool = False

    @property
    def name(self) -> str:
        if self.kind != "offplan":
            return self.setting or self.kind
        limit = f"the peak of {self.setting}" if self.setting in PEERS else self.setting
        return f"offplan{' --host-update' if self.host_update else ''} at {limit}"


Run = tuple[str, Contender, int]  # With its workload and its round.


class Skipped(Exception):
    pass


class OutOfTime(Exception):
    pass


def contenders(args: argparse.Namespace) -> list[Contender]:
    """Each run of offplan follows the one that sets its limit."""

    def ours(setting: str) -> list[Contender]:
        return [Contender("offplan", setting, on_host) for on_host in (False, True)[: 1 + (args.device == "cuda")]]

    listed = [Contender("plain"), *(each for limit in args.limits for each in ours(limit))]
    return listed + [each for peer in args.peers for each in (Contender("peer", peer), *ours(peer))]


def flags_for(peer: str) -> list[str]:
    """The options of train.py."""
    return [
        flag for part in peer.split("+") for flag in (("--peer", part) if part in OFFLOADERS else ("--checkpoint",))
    ]


class Contest:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.stages = args, runs.Stages(args.output, args.device, args.seconds)
        self.folder = self.stages.folder / "runs"
        self.folder.mkdir(exist_ok=True)
        self.has_progressed = False

    def path(self, workload: str, contender: Contender, turn: int) -> Path:
        return self.folder / f"{workload}.{'-'.join(contender.name.replace('/', ' ').split())}.{turn}.json"

    def peak_of(self, workload: str, contender: Contender) -> int:
        figures = read_run(self.path(workload, contender, 0)).get("figures")
        if not figures:
            raise Skipped(f"{contender.name} has no peak")
        return figures["peak_bytes"]

    def limit(self, workload: str, setting: str) -> int | str:
        if setting in PEERS:
            return self.peak_of(workload, Contender("peer", setting))
        if setting.endswith("%"):
            return round(self.peak_of(workload, Contender("plain")) * float(setting[:-1]) / 100)
        return setting

    def run_peer(self, workload: str, peer: str) -> Figures:
        for part in peer.split("+"):
            if part in PACKAGES and not importlib.util.find_spec(part):
                raise Skipped(f"{part} is not installed")
            if part in OFFLOADERS and self.args.device != "cuda":
                raise Skipped(f"{part} needs a GPU")
        return self.stages.train(workload, self.args.steps, *flags_for(peer))

    def run_offplan(self, workload: str, contender: Contender) -> Figures:
        limit = self.limit(workload, contender.setting)
        if not self.stages.profile(workload).exists():
            self.stages.record(workload, 2)
            self.has_progressed = True
        options = ["--host-update"] if contender.host_update else []
        figures = self.stages.train_planned(workload, self.args.steps, limit, *options)
        spans = (figures["stats"].pop("timeline", None) or {}).get("spans", [])
        plan, profile = self.stages.folder / figures["plan_file"], self.stages.profile(workload)
        shares = links.shares(spans, plan, profile)
        return figures | {"link_shares": shares, "link_s": links.least_s(figures["plan"], profile)}

    def outcome(self, workload: str, contender: Contender) -> Figures:
        try:
            if contender.kind == "plain":
                figures = self.stages.train(workload, self.args.steps)
            elif contender.kind == "peer":
                figures = self.run_peer(workload, contender.setting)
            else:
                figures = self.run_offplan(workload, contender)
        except Skipped as error:
            return {"fault": f"skipped: {error}"}
        except runs.Failure as error:
            if isinstance(error, runs.Stopped) and self.has_progressed:  # It did not have a whole piece to itself.
                raise OutOfTime from error
            return {"fault": f"failed: {error}"}
        if not all(map(math.isfinite, figures["losses"])):
            return {"fault": "failed: its loss is not finite"}
        return {"figures": figures}

    def planned(self) -> list[Run]:
        """Every other round runs backwards, so that a machine which drifts favours nobody."""
        listed = contenders(self.args)
        return [
            (workload, contender, turn)
            for turn in range(self.args.rounds)
            for workload in self.args.workloads
            for contender in (reversed(listed) if turn % 2 else listed)
        ]

    def missing(self) -> list[Run]:
        return [run for run in self.planned() if not self.path(*run).exists()]

    def forget_skipped(self) -> None:
        """What they lacked may be there now: a package, or the peak of a run that was repeated."""
        for path in (self.path(*run) for run in self.planned()):
            if path.exists() and standings.is_skipped(read_run(path)):
                path.unlink()

    def go_on(self) -> None:
        self.forget_skipped()
        for workload, contender, turn in self.missing():
            if self.has_progressed and self.stages.left_s() < self.args.seconds / 10:
                raise OutOfTime
            print(f"round {turn + 1}: {workload}, {contender.name}", file=sys.stderr)
            result = {"workload": workload, "name": contender.name, **contender._asdict(), "device": self.args.device}
            result |= self.outcome(workload, contender)
            partial = self.folder / "partial"
            partial.write_text(json.dumps(result) + "\n")
            partial.replace(self.path(workload, contender, turn))
            self.has_progressed |= not standings.is_skipped(result)


def read_run(path: Path) -> Figures:
    try:
        result = json.loads(path.read_text())
    except ValueError:
        result = None
    if not isinstance(result, dict) or not {"workload", "name", "device", *Contender._fields} <= result.keys():
        raise runs.Failure(f"{path} is not the result of a run; delete it")
    return result


def report(folder: Path) -> int:
    results = [read_run(path) for path in sorted(folder.glob("runs/*.json"))]
    machines = {result["figures"]["device_name"] for result in results if "figures" in result}
    if len(machines) > 1 or len({result["device"] for result in results}) != 1:
        raise runs.Failure(f"{folder}/runs must hold runs, all from one kind of device; give another folder with -o")
    workloads = standings.by_workload(results)
    for workload, entries in workloads.items():
        (folder / f"{workload}.svg").write_text(chart.draw(f"{workload} on {''.join(machines)}", entries))
    tables = [
        part
        for name, entries in workloads.items()
        for part in (f"{name} on {''.join(machines)}", *standings.tables(entries))
    ]
    device = results[0]["device"]
    verdicts = standings.judge(device, workloads, DEFAULTS[device]["peers"])
    return runs.conclude(folder / "compare", tables, verdicts, {"devices": [*machines], "workloads": workloads})


def limit_argument(text: str) -> str:
    if text.endswith("%") and not 0 < float(text[:-1]) < math.inf:
        raise ValueError(text)
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("results/compare"), help="default: %(default)s")
    parser.add_argument("--device", choices=DEFAULTS, help="default: a GPU if there is one")
    parser.add_argument("--workloads", nargs="+", choices=SIZES, metavar="NAME", help="any of: %(choices)s")
    parser.add_argument("--limits", nargs="*", type=limit_argument, help="sizes, or shares of the measured plain peak")
    parser.add_argument("--peers", nargs="*", choices=PEERS, metavar="PEER", help="any of: %(choices)s")
    parser.add_argument("--rounds", type=int, help="how often each contender runs")
    parser.add_argument("--steps", type=int, help="of each run, 2 of them untimed")
    parser.add_argument("--seconds", type=float, help="stop after this long (default: 450 on a GPU)")
    parser.add_argument("--report", action="store_true", help="run nothing, and report on the runs that are there")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 3:
        parser.error("--steps must be 3 or more")
    if not args.report:
        args.device = args.device or runs.present_device()
        for key, value in {"seconds": math.inf, **DEFAULTS[args.device]}.items():
            setattr(args, key, value if getattr(args, key) is None else getattr(args, key))
    return args


def main() -> int:
    args = parse_arguments()
    if args.report:
        return report(args.output)
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # The peers' counterpart of offplan's heap.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    contest = Contest(args)
    with contextlib.suppress(OutOfTime):
        contest.go_on()
    left = len(contest.missing())
    status = report(args.output) if any(contest.folder.glob("*.json")) else 0
    if left:
        print(f"\n{left} runs are left; run the same command again", file=sys.stderr)
    return UNFINISHED if left else status


if __name__ == "__main__":
    runs.main(main)
