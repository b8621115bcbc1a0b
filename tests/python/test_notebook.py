"""`offplan.auto` in a real Jupyter kernel."""

import ast
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks

SETUP = f"""
import sys, torch, offplan
sys.path += {[str(Path(__file__).parents[1] / name) for name in ("python", "drygpu")]}
from models import Net, batch

def fresh():
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.AdamW(model.parameters())

def learn(steps):
    for step in steps:
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()

model, optimizer = fresh()
learn(range(9))
plain = model
"""


def test_cells_train_fail_and_change_the_limit(folder):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
    manager.start_kernel()
    client = manager.client()

    def cell(code, status="ok"):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)["content"]
        assert reply["status"] == status, reply
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        cell(SETUP)
        cell(f"runtime = offplan.auto(limit='min', spill_dir={str(folder)!r}); model, optimizer = fresh()")
        assert "recorded step 2 of 3" in cell("learn(range(2))")
        cell("model(torch.tensor([10**6]))", status="error")
        assert "going on under a plan" in cell("learn(range(2, 6))")
        cell(f"offplan.auto(limit='20GiB', spill_dir={str(folder)!r})")
        assert "within 20.0 GiB" in cell("learn(range(6, 9))")
        stats = ast.literal_eval(cell("runtime.close(); print(runtime.stats())"))
        assert stats["steps"] == 9 and stats["fetched_bytes"]["state"] > 0
        assert cell("print(all(map(torch.equal, plain.parameters(), model.parameters())))") == "True\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
