"""Trains a model with random weights on random data, and prints its figures as a last line of JSON.

It knows nothing of offplan, so the same script serves for the plain runs, the peers' and the planned ones.
"""

import argparse
import ctypes
import hashlib
import io
import json
import os
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import peers
import torch
from architectures import MODELS
from sizes import SIZES, Size
from torch import Tensor, nn

UNTIMED_STEPS = 2
DIMENSIONS = ("layers", "width", "classes", "batch", "length")
LARGEST_SAVED_MODEL = 30_000_000  # In parameters. Saving the state of a larger one would take longer than the steps.


def digest(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        total.update((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()))
    return total.hexdigest()


def resident_peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))


def card_bytes() -> int:
    """All that is on the card, which must have no other user."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def peak_bytes(device: str, context_bytes: int) -> int:
    """On a GPU, what the card holds now, unless the allocator's reserve has been higher than that allows."""
    if device == "cpu":
        return resident_peak_bytes()
    return max(card_bytes(), context_bytes + torch.cuda.max_memory_reserved())


def needed_bytes(device: str, context_bytes: int) -> int:
    """The peak without the allocator's cache, which it would give up on a smaller card."""
    return resident_peak_bytes() if device == "cpu" else context_bytes + torch.cuda.max_memory_allocated()


def saved_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """What a checkpoint of the optimizer holds."""
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return [value for state in torch.load(file, map_location="cpu")["state"].values() for value in state.values()]


def build(size: Size, device: str) -> nn.Module:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if size.precision == "bfloat16" else torch.float32)
    with torch.device(device):
        model = MODELS[size.model](size)
    torch.set_default_dtype(torch.float32)
    return model


def learn_clipped(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train_step(trainer: peers.Trainer, batches: list[tuple[Tensor, ...]], size: Size, device: str) -> float:
    for number, batch in enumerate(batches, 1):
        with torch.autocast(device, torch.bfloat16, enabled=size.precision == "autocast"):
            loss = trainer.forward(*(tensor.to(device) for tensor in batch))
        loss.backward() if number < len(batches) else trainer.learn(loss)
    return loss.item()  # Waits for the whole step.


def train(
    model: nn.Module, trainer: peers.Trainer, size: Size, args: argparse.Namespace, context_bytes: int
) -> dict[str, Any]:
    generator, losses, times_s = torch.Generator().manual_seed(0), [], []
    for _ in range(args.steps):
        if args.repeat_batch:
            generator.manual_seed(0)
        if args.paced:
            sys.stdin.readline()
        began, began_cpu = time.perf_counter(), time.process_time()
        batches = [model.draw_batch(size, generator) for _ in range(args.accumulate)]
        losses.append(train_step(trainer, batches, size, args.device))
        times_s.append(time.perf_counter() - began)
        if args.paced:
            print(times_s[-1], time.process_time() - began_cpu, flush=True)
    return {
        "device_name": torch.cuda.get_device_name() if args.device == "cuda" else "CPU",
        "torch": torch.__version__,
        "tokens": size.tokens * args.accumulate,
        "peak_bytes": peak_bytes(args.device, context_bytes),
        "needed_bytes": needed_bytes(args.device, context_bytes),
        "host_peak_bytes": resident_peak_bytes(),
        "step_s": statistics.median(times_s[UNTIMED_STEPS:]),
        "steps_s": times_s,
        "losses": losses,
    }


def results(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    states = [value for state in optimizer.state.values() for value in state.values()]
    return {
        "parameters": parameters,
        "state_on_host": sum(value.is_cpu and value.dim() > 0 for value in states),
        "weights": digest([*peers.trained_parameters(model), *model.buffers()]),
        "state": digest(saved_state(optimizer)) if parameters <= LARGEST_SAVED_MODEL else None,
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SIZES)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=6)
    for name in DIMENSIONS:
        parser.add_argument(f"--{name}", type=int, help="default: the workload's")
    parser.add_argument("--checkpoint", action="store_true", help="recompute each block in backward")
    parser.add_argument("--accumulate", type=int, default=1, help="passes in a step")
    parser.add_argument("--clip", action="store_true", help="clip the gradients' norm to 1")
    parser.add_argument("--peer", choices=peers.PEERS, help="on a GPU, train with another offloader")
    parser.add_argument("--deterministic", action="store_true", help="on a GPU, use only repeatable kernels")
    parser.add_argument("--repeat-batch", action="store_true", help="train on the same batch in every step")
    parser.add_argument("--paced", action="store_true", help="wait for a line before each step, and print its times")
    args = parser.parse_args()
    if args.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be more than the {UNTIMED_STEPS} that warm up")
    if args.accumulate < 1 or (args.peer and (args.accumulate > 1 or args.clip)):
        parser.error("--accumulate must be at least 1, and a peer can neither accumulate nor clip")
    return args


def main() -> None:
    args = parse_arguments()
    size = SIZES[args.workload]._replace(**{name: vars(args)[name] for name in DIMENSIONS if vars(args)[name]})
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    context_bytes = card_bytes() if args.device == "cuda" else 0
    model = build(size, args.device)
    model.checkpoints = args.checkpoint
    with peers.prepared(args.peer, model, size) as trainer:
        if args.clip:
            trainer = trainer._replace(learn=partial(learn_clipped, model, trainer.optimizer))
        figures = train(model, trainer, size, args, context_bytes)
        if not args.peer:
            figures |= results(model, trainer.optimizer)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
