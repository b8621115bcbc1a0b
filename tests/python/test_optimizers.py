"""The update runs in slices where that is exact, and nothing around it can tell."""

import sqlite3

import pytest
import torch
from harness import DEVICE, assert_on_plan
from models import Net, batch, train
from offplan._session.planned import PlannedSession
from offplan._session.session import Session

pytestmark = pytest.mark.any_device


def update_ticks(stages):
    return sqlite3.connect(stages.profile).execute("SELECT count(*) FROM ticks WHERE kind = 'update'").fetchone()[0]


OPTIMIZERS = {
    "AdamW fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "Adam foreach amsgrad": lambda parameters: torch.optim.Adam(parameters, foreach=True, amsgrad=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, nesterov=True),
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.dim() == 2], ns_steps=1),
    **{
        name: getattr(torch.optim, name)
        for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_known_optimizers_are_sliced(stages, name):
    def script(see):
        model = Net(layers=2, width=256)
        train(see, model, OPTIMIZERS[name](model.parameters()), data=lambda step: batch(step, 16), steps=5)

    assert_on_plan(stages.compare(script))
    assert update_ticks(stages) > 1


def test_a_subclass_with_global_state_is_stepped_whole(stages):
    class Normalised(torch.optim.Adam):
        def step(self):
            (group,) = self.param_groups
            group["calls"] = group.get("calls", 0) + 1
            group["lr"] = 0.01 / group["calls"] / float(sum(p.grad.norm() for p in group["params"]))
            super().step()

    def script(see):
        model = Net(width=256)
        train(see, model, Normalised(model.parameters()), after=lambda _: note_refusals(see))

    def note_refusals(see):
        if isinstance(Session.current, PlannedSession):
            see.notes.setdefault("refusals", []).append(Session.current.stats()["releases_refused"])

    stages.gpu["overtaking"] = 1  # The first step makes the state, so its operations are not the recorded ones.
    run = stages.compare(script)
    assert update_ticks(stages) == 1
    assert run.stats["steps_off_plan"] == 0
    assert set(run.notes["refusals"]) == {run.notes["refusals"][0] if DEVICE == "cuda" else 0}
    assert run.stats["stored_bytes"]["state"] > 0


@pytest.mark.parametrize("name", ["AdamW", "LBFGS"])
def test_hooks_closures_and_schedulers_see_one_step(stages, name):
    def script(see):
        model = Net(width=256)
        if name == "AdamW":
            groups = [[p for p in model.parameters() if p.dim() == dim] for dim in (1, 2)]
            optimizer = torch.optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}])
        else:
            optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=2)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        optimizer.register_step_pre_hook(lambda o, *_: see([len(group["params"]) for group in o.param_groups]))
        optimizer.register_step_post_hook(lambda o, *_: see(model.head.weight))

        def closure():
            optimizer.zero_grad()
            loss = model(batch(0))
            loss.backward()
            see(loss)
            return loss

        for _ in range(6):
            see(optimizer.step(closure))
            schedule.step()
        see(model, optimizer)

    stages.compare(script)


def test_two_optimizers_make_one_step(stages):
    def script(see):
        first, second = Net(), Net(layers=1)
        optimizers = [torch.optim.Adam(first.parameters()), torch.optim.RMSprop(second.parameters())]
        for step in range(7):
            losses = [first(batch(step)), second(batch(step))]  # The second graph lives through the first update.
            for loss, optimizer in zip(losses, optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        see(first, second)

    run = stages.compare(script)
    assert run.stats["steps"] == 7
    assert_on_plan(run)
