"""Ordinary training: exact, within the limit, and on the plan."""

import sqlite3

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, MIB, assert_on_plan, assert_within_limit, execute, placed
from models import STEPS, Net, batch, train
from offplan._memory import devices
from offplan._session.session import Session

pytestmark = pytest.mark.any_device


def large(see):
    train(see, Net(layers=10, width=512), data=lambda step: batch(step, 256), steps=5)


@pytest.mark.cpu_only  # Its margins are the CPU device's.
@pytest.mark.parametrize("share", [0.0, 0.5])
def test_memory_follows_the_prediction(stages, share):
    run = stages.compare(large, share)
    assert_on_plan(run)
    assert_within_limit(run, saving=50 * MIB)
    assert run.notes["recording_peak"] <= run.stats["limit_bytes"]
    assert run.stats["predicted_peak_bytes"] - 32 * MIB <= run.peak
    assert run.stats["measured_peak_bytes"] == pytest.approx(run.peak, abs=2 * MIB)
    assert "0 of 5 steps left the plan" in run.messages


def test_all_four_kinds_move_and_unchanged_weights_are_not_written_back(stages):
    stats = stages.compare(lambda see: train(see, Net(width=256), data=lambda step: batch(step, 512))).stats
    assert all(stats["stored_bytes"].values())
    weights = 4 * (3 * 4 + 2) * 256**2
    assert stats["stored_bytes"]["parameter"] <= (STEPS + 1) * weights < stats["fetched_bytes"]["parameter"]


def test_an_empty_plan_moves_nothing(stages):
    def script(see):
        train(see, Net())

    stages.record(script)
    stages.generate("100GiB")
    run = stages.run(script)
    assert run.seen == execute(script).seen
    assert run.stats["disk_bytes"] == 0


def test_uses_are_observed_and_not_inferred_from_ownership(stages):
    class Model(Net):
        def body(self, x):
            with torch.no_grad():  # Nothing is saved, and the module that owns it is not called.
                scale = self.blocks[2].up.weight.abs().mean()
            return super().body(x * scale)

    assert_on_plan(stages.compare(lambda see: train(see, Model())))
    ticks = sqlite3.connect(stages.profile).execute(
        "SELECT ticks.kind, label FROM uses JOIN buffers ON buffer = buffers.id JOIN ticks ON first_tick = ticks.id "
        "WHERE buffers.kind = 'parameter' AND name = 'blocks.2.up.weight' ORDER BY first_tick"
    )
    assert ticks.fetchone() == ("exit", "embed")


def test_tied_weights_and_saved_views_are_stored_once(stages):
    class Model(Net):
        def body(self, x):
            left, right = torch.cat([x, x.cos()], dim=-1).chunk(2, dim=-1)
            return super().body(left * right.t().sin().t() * right[:1].expand_as(left))

    def script(see):
        model = Model()
        model.head.weight = model.embed.weight
        train(see, model)

    assert_on_plan(stages.compare(script))
    names = sqlite3.connect(stages.profile).execute("SELECT name FROM buffers WHERE kind = 'parameter'").fetchall()
    assert ("embed.weight",) in names
    assert ("head.weight",) not in names


def test_accumulation_is_stored_once_and_its_count_may_change(stages):
    def script(see, counts=(6,) * 6):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        for step, count in enumerate(counts):
            for micro in range(count):
                model(batch(10 * step + micro)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        see(model, optimizer)

    assert_on_plan(stages.compare(script, 0.3))
    assert stages.plan.read_text().count('"kind": "forward"') == 3
    assert stages.compare(lambda see: script(see, (6, 6, 6, 6, 2, 9, 6)), 0.3).stats["steps_off_plan"] == 2


def test_a_departure_is_said_once_and_the_plan_resumes(stages):
    def script(see):
        model = Net(dropout=0.1)

        def evaluate(step):
            if step in (4, 6):
                with torch.no_grad():
                    see(model.eval()(batch(99, 77)))
                see(model.train()(batch(98)))  # A graph that never runs backward.

        train(see, model, after=evaluate, steps=10)

    run = stages.compare(script, 0.3)
    assert run.stats["steps_off_plan"] == 2
    assert run.messages.count("departs from the recording") == 1


def test_the_loss_may_be_computed_outside_any_module(stages):
    def script(see):
        model = placed(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(6):
            optimizer.zero_grad()
            loss = torch.nn.CrossEntropyLoss()(F.relu(model(torch.randn(160, 256, device=DEVICE))), batch(step))
            loss.backward()
            optimizer.step()
        see(model, loss)

    assert_on_plan(stages.compare(script))


def test_changing_a_saved_tensor_is_still_an_error(stages):
    class Model(Net):
        spoil = False

        def body(self, x):
            x = super().body(x).exp()
            return x.mul_(2) if self.spoil else x

    stages.record(lambda see: train(see, Model()))
    stages.generate()
    Model.spoil = True
    assert "modified by an inplace operation" in stages.run(lambda see: train(see, Model()), fails=True).error


@pytest.mark.cpu_only
def test_a_constructors_pass_on_the_cpu_does_not_choose_the_device(stages, monkeypatch):
    def script(see):
        model = Net()
        model.blocks[0](torch.zeros(1, 128))
        assert Session.current.ticker is None
        train(see, model)

    monkeypatch.setattr(devices, "gpu_may_be_used", lambda: True)
    assert "recording 4 steps on cpu" in stages.record(script).messages
    assert stages.generate()["stored_bytes"] > 0
