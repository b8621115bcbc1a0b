#!/usr/bin/env python3
"""Records each workload, runs it under several limits, and sets the plans' predictions against what is measured."""

import argparse
import sys
from pathlib import Path

import runs
from sizes import SIZES

PEAK_ERROR, STEP_ERROR = 0.03, 0.1


def limits_of(stages, workload, places):
    """A share of the plain peak would not do: for a small model, most of that is PyTorch itself."""
    _, smallest = stages.generate(workload, "min")
    low, high = smallest["limit_bytes"], smallest["plain_peak_bytes"]
    return [low + round(place * max(0, high - low)) for place in places]


def measure(stages, workload, args):
    print(f"recording {workload}", file=sys.stderr)
    stages.record(workload, 3)
    for limit in limits_of(stages, workload, args.places):
        print(f"running {workload} in {runs.size_text(limit)}", file=sys.stderr)
        figures = stages.train_planned(workload, args.steps, limit)
        plan = figures["plan"]
        yield {
            "workload": workload,
            "peak_error": plan["predicted_peak_bytes"] / figures["peak_bytes"] - 1,
            "step_error": plan["predicted_step_s"] / figures["step_s"] - 1,
            **figures,
        }


def row(case):
    plan, size = case["plan"], runs.size_text
    return [
        *(case["workload"], f"{size(plan['limit_bytes'])} ({plan['limit_bytes'] / plan['plain_peak_bytes']:.0%})"),
        *(size(plan["predicted_peak_bytes"]), size(case["peak_bytes"]), f"{case['peak_error']:+.1%}"),
        *(f"{plan['predicted_step_s']:.2f} s", f"{case['step_s']:.2f} s", f"{case['step_error']:+.1%}"),
    ]


def within(cases, target, key, least, most):
    values = [case[key] for case in cases]
    return runs.verdict(
        target, least <= min(values) and max(values) <= most, f"{min(values):+.1%} to {max(values):+.1%}"
    )


def judge(cases):
    outcomes = {(case["workload"], case["weights"], repr(case["losses"])) for case in cases}
    workloads, strays = {case["workload"] for case in cases}, sum(case["stats"]["steps_off_plan"] for case in cases)
    verdicts = [
        within(cases, f"the predicted peak is within {PEAK_ERROR:.0%}, and never under", "peak_error", 0, PEAK_ERROR),
        within(cases, f"the predicted step is within {STEP_ERROR:.0%}", "step_error", -STEP_ERROR, STEP_ERROR),
        runs.verdict("every step keeps to its plan", strays == 0, f"{strays} left it"),
    ]
    if cases[0]["stats"]["device"] == "cpu":  # A GPU's default kernels differ from run to run.
        evidence = f"{len(outcomes)} outcomes of {len(workloads)} workloads"
        verdicts.append(runs.verdict("results do not depend on the limit", len(outcomes) == len(workloads), evidence))
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results/predictions"), help="default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=["gpt", "resnet", "lora"], metavar="NAME")
    parser.add_argument(
        "--places",
        nargs="+",
        type=float,
        default=[0.7, 0.4, 0.1],
        help="of the limits, from 0 for the smallest to 1 for the plain peak (default: 0.7 0.4 0.1)",
    )
    parser.add_argument("--steps", type=int, default=7, help="of each run, 2 of them untimed (default: %(default)s)")
    args = parser.parse_args()
    stages = runs.Stages(args.output, runs.present_device())
    cases = [case for workload in args.workloads for case in measure(stages, workload, args)]
    header = ["Workload", "Limit", "Predicted peak", "Measured", "Error", "Predicted step", "Measured", "Error"]
    table = runs.table(header, [*map(row, cases)])
    return runs.conclude(stages.folder / "predictions", [table], judge(cases), {"cases": cases})


if __name__ == "__main__":
    runs.main(main)
