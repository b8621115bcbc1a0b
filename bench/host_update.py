"""Times the host's AdamW kernel against PyTorch's fused CPU AdamW, and says whether the two targets are met.

    python bench/host_update.py

All contenders use PyTorch's threads setting and the same tensors, and take turns. Run it on a quiet machine.
"""

import argparse
import statistics
import sys
import time
from itertools import count

import torch
from offplan import _native
from offplan._features.host import kernels, memory, survey

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
PAUSE_S = 0.05  # OpenMP's threads spin for a while after their work, which would be charged to the next in line.
TRAFFIC_BYTES = 28  # For each value in float32: four arrays are read, and three written.
TARGETS = {"float32": 1.0, "bfloat16": 1.25}


class Contenders:
    def __init__(self, tensors, values):
        like = torch.empty(values)
        self.masters = [memory.zeros(like, torch.float32).normal_() for _ in range(tensors)]
        for master in self.masters:
            master.grad = memory.to_host(master, torch.float32).mul_(0.01)
        self.weights = [memory.to_host(master, torch.bfloat16) for master in self.masters]
        self.gradients = [memory.to_host(master.grad, torch.bfloat16) for master in self.masters]
        self.moments = [[memory.zeros(like, torch.float32) for _ in range(2)] for _ in range(tensors)]
        self.fused, self.unfused = self.optimizer(fused=True), self.optimizer(fused=False)
        self.steps = count(1)

    def optimizer(self, fused):
        optimizer = torch.optim.AdamW(self.masters, fused=fused, **OPTIONS)
        for master, (first, second) in zip(self.masters, self.moments, strict=True):
            optimizer.state[master] = {"step": torch.tensor(0.0), "exp_avg": first, "exp_avg_sq": second}
        return optimizer

    def kernel(self, weights, gradients, masters):
        rule = {"step": next(self.steps), "decoupled_weight_decay": True, **OPTIONS}
        for arrays in zip(weights, gradients, masters, self.moments, strict=True):
            kernels.run(kernels.ADAM, *arrays, **rule)

    def ours_float32(self):
        self.kernel(self.masters, [master.grad for master in self.masters], [None] * len(self.masters))

    def ours_bfloat16(self):
        self.kernel(self.weights, self.gradients, self.masters)

    def pytorch_float32(self):
        self.fused.step()

    def pytorch_bfloat16(self):
        for master, gradient in zip(self.masters, self.gradients, strict=True):
            master.grad.copy_(gradient)
        self.fused.step()
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.copy_(master)

    def on_copies(self):
        """What an optimizer without a kernel costs: copies of weights and gradients, its passes, and the copy back."""
        copies = [(memory.to_host(m, m.dtype), memory.to_host(m.grad, m.dtype)) for m in self.masters]
        self.unfused.step()
        for master, (weights, _) in zip(self.masters, copies, strict=True):
            master.copy_(weights)


def timed(function):
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensors", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--values", type=positive, default=1 << 23, help="in each tensor; default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=21, help="default: %(default)s")
    call = parser.parse_args()

    contenders = Contenders(call.tensors, call.values)
    names = [*(f"{who}_{dtype}" for dtype in TARGETS for who in ("pytorch", "ours")), "on_copies"]
    times = {name: [] for name in names}
    for number in range(call.rounds + 1):
        for name in names if number % 2 else reversed(names):
            times[name].append(timed(getattr(contenders, name)))
    seconds = {name: statistics.median(series[1:]) for name, series in times.items()}  # The first round warms up.

    values = call.tensors * call.values
    print(f"AdamW on {values / 1e6:.3g}M values, {_native.host_variant()}, {torch.get_num_threads()} threads, ", end="")
    print(f"PyTorch {torch.__version__}, median of {call.rounds} rounds\n")
    print(f"{'Weights':10}{'PyTorch':>10}{'offplan':>10}{'Ratio':>8}{'Target':>8}")
    missed = False
    for dtype, target in TARGETS.items():
        theirs, ours = seconds[f"pytorch_{dtype}"], seconds[f"ours_{dtype}"]
        verdict = "met" if theirs / ours >= target else "missed"
        missed |= verdict == "missed"
        print(f"{dtype:10}{theirs * 1e3:7.1f} ms{ours * 1e3:7.1f} ms{theirs / ours:8.2f}{target:8.2f}  {verdict}")
    calibrated = _native.host_calibrate(torch.get_num_threads())
    print(f"\nThe kernel moves {values * TRAFFIC_BYTES / seconds['ours_float32'] / 1e9:.1f} GB/s; ", end="")
    print(f"a recording would calibrate it at {calibrated / 1e9:.1f}.")
    print(f"Unfused AdamW on copies takes {seconds['on_copies'] / seconds['ours_float32']:.1f} times as long; ", end="")
    print(f"the planner assumes {survey.COPIES_SLOWDOWN}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
