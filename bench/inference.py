"""Generation under a plan against Accelerate's offloading at the same peak, with the page cache counted for both.

Accelerate runs first, keeping a share of the layers on the device. Its peak is then the plan's limit.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import runs

SPEED_UP = 1.5
MARGIN = 0.10
RECORDED_CALLS = 5
TOKENS = 32


class Contest:
    def __init__(self, stages, tokens):
        self.stages, self.model = stages, stages.folder / "model"
        self.script = [sys.executable, runs.HERE / "generate.py", self.model, "--device", stages.device]
        self.script += ["--tokens", tokens]

    def generate(self, *flags):
        return runs.last_json(self.stages.run(*self.script, *flags))

    def record(self):
        profile = self.stages.profile("generate")
        self.stages.run("offprof", "record", "--calls", RECORDED_CALLS, "-o", profile, "--", *self.script)

    def planned(self, limit):
        path, plan = self.stages.generate("generate", limit)
        stats = path.with_suffix(".stats.json")
        figures = runs.last_json(self.stages.run("offplan", "run", path, "--stats", stats, "--", *self.script))
        return figures | {"plan": plan, "stats": json.loads(stats.read_text())}

    def round(self, share):
        peer = self.generate("--accelerate", share)
        return {"share": share, "accelerate": peer, "offplan": self.planned(peer["peak_bytes"])}


def row(result):
    peer, ours = result["accelerate"], result["offplan"]
    return (
        f"{result['share']:.0%}",
        runs.size_text(peer["peak_bytes"]),
        f"{peer['token_s']:.3g} s",
        runs.size_text(ours["peak_bytes"]),
        f"{ours['token_s']:.3g} s",
        f"{peer['token_s'] / ours['token_s']:.2f}",
        f"{ours['plan']['predicted_step_s']:.3g} s",
    )


def verdicts(result, plain):
    peer, ours, where = result["accelerate"], result["offplan"], f"With {result['share']:.0%} kept"
    speed_up, predicted_s = peer["token_s"] / ours["token_s"], ours["plan"]["predicted_step_s"]
    error, excess = ours["token_s"] / predicted_s - 1, predicted_s / ours["plan"]["lower_bound_s"] - 1
    stored, exact = ours["stats"]["stored_bytes"]["parameter"], ours["logits"] == plain["logits"]
    sizes = f"{runs.size_text(ours['peak_bytes'])}; wrote {runs.size_text(stored)}"
    return [
        runs.verdict(
            f"{where}, {SPEED_UP} times as fast as Accelerate, or within {MARGIN:.0%} of a prediction near its bound",
            speed_up >= SPEED_UP or max(error, excess) <= MARGIN,
            f"{speed_up:.2f} times; {error:+.0%} against the prediction, which is {excess:.0%} over the bound",
        ),
        runs.verdict(
            f"{where}, the plain run's logits, within Accelerate's peak, and no weight written twice",
            exact and ours["peak_bytes"] <= peer["peak_bytes"] and stored <= plain["weight_bytes"],
            f"{'equal' if exact else 'different'}; {sizes}",
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--tiny", action="store_true", help="a model of 80 MiB, to try the benchmark itself")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.75], help="of the layers, that stay")
    parser.add_argument("-o", "--output", type=Path, default=Path("results/inference"), help="must be on a disk")
    args = parser.parse_args()
    device = args.device or runs.present_device()
    contest = Contest(runs.Stages(args.output, device), TOKENS)
    try:
        plain = contest.generate("--create", "tiny" if args.tiny else device)
        contest.record()
        results = [contest.round(share) for share in args.shares]
    finally:
        shutil.rmtree(contest.model, ignore_errors=True)
    header = ("Layers kept", "Accelerate: peak", "a token", "offplan: peak", "a token", "Speed-up", "Predicted")
    intro = (
        f"{runs.size_text(plain['weight_bytes'])} of weights on {device}; a plain token takes {plain['token_s']:.3g} s."
    )
    judged = [verdict for result in results for verdict in verdicts(result, plain)]
    tables = (intro, runs.table(header, list(map(row, results))))
    return runs.conclude(contest.stages.folder / "inference", tables, judged, {"plain": plain, "rounds": results})


if __name__ == "__main__":
    runs.main(main)
