"""Trains a small byte-level language model. Plain PyTorch: nothing here knows about offloading."""

import argparse
import time

import torch
from byte_lm import LanguageModel, peak_bytes
from text import TEXT

parser = argparse.ArgumentParser(description=__doc__)
for flag, default in {"layers": 12, "width": 512, "batch": 8, "length": 256, "steps": 8}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
parser.add_argument("--compile", action="store_true", help="compile the model whole")
args = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

torch.manual_seed(0)
torch.use_deterministic_algorithms(device.type == "cuda" or args.compile)
windows = torch.tensor(list(TEXT.encode())).unfold(0, args.length + 1, 1)
model = LanguageModel(args.layers, args.width, args.length).to(device)
if args.compile:
    model.compile()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step in range(1, args.steps + 1):
    began = time.perf_counter()
    loss = model(windows[torch.randint(len(windows), (args.batch,))].to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value, seconds = loss.item(), time.perf_counter() - began
    print(f"step {step} loss {value!r} seconds {seconds:.3f} peak {peak_bytes(device)}", flush=True)
