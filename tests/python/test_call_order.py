"""Which model a script calls first, and on which thread, can differ between its recording and its run."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_on_plan, execute
from models import Net, batch, train
from offplan._session.session import Session
from offplan._step import turn
from torch import nn

# What a script may do before its first step, given its model, and a frozen one of the same shape.
OPENINGS = {
    "frozen_twin": lambda model, twin: twin(batch(0)),
    "unfrozen_twin": lambda model, twin: twin.requires_grad_()(batch(0)),
    "part_of_the_model": lambda model, twin: model.head(torch.ones(4, 128)),
}


def opened_by(opening):
    def script(see):
        model, twin = Net(), Net().requires_grad_(False)
        with torch.no_grad():
            opening(model, twin)
        train(see, model, steps=5)

    return script


def assert_back_on_plan(stages, recorded, script):
    stages.record(recorded)
    stages.generate()
    run = stages.run(script)
    assert run.seen == execute(script).seen
    assert run.stats["steps_off_plan"] <= 1, run.messages
    assert run.stats["steps"] == 5


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("stage", ["recording", "run"])
def test_a_call_that_only_one_stage_makes(stages, opening, stage):
    scripts = opened_by(OPENINGS[opening]), opened_by(lambda *_: None)
    assert_back_on_plan(stages, *(scripts if stage == "recording" else reversed(scripts)))


def test_a_trained_model_and_its_unfrozen_copy_in_the_other_order(stages):
    def script(see, warm_copy=False):
        model, copy = Net(2), Net(2)
        if warm_copy:
            copy(batch(0))

        def loss(tokens):
            own = model(tokens)
            with torch.no_grad():
                other = copy(tokens)
            return own - other

        train(lambda *values: see(values[-1]), loss, torch.optim.AdamW(model.parameters()), steps=5)

    assert_back_on_plan(stages, script, lambda see: script(see, warm_copy=True))


class Pair:
    """Two models that are trained together."""

    def __init__(self, layers=1, warm_second=False):
        self.first, self.second = Net(2), Net(layers)
        if warm_second:
            self.second(batch(0))

    def __call__(self, tokens):
        return self.first(tokens) + self.second(tokens)

    def script(self, see):
        optimizer = torch.optim.AdamW([*self.first.parameters(), *self.second.parameters()])
        train(lambda *values: see(values[-1]), self, optimizer, steps=5)


def test_two_trained_models_in_the_other_order(stages):
    assert_back_on_plan(stages, lambda see: Pair().script(see), lambda see: Pair(warm_second=True).script(see))


@pytest.mark.parametrize("recorded", [lambda see: Pair().script(see), lambda see: train(see, Net(2))])
def test_a_changed_or_added_model_beside_a_known_one_is_refused(stages, recorded):
    stages.record(recorded)
    stages.generate()
    run = stages.run(lambda see: Pair(layers=3, warm_second=True).script(see), fails=True)
    assert "the plan is for another model" in run.error
    assert not run.seen


def test_a_known_model_does_not_vouch_for_one_that_has_no_gradients_to_show(stages):
    def script(_see):
        known, other = Net(2), Net(3)
        known(batch(0))
        torch.autograd.grad(other(batch(0)), list(other.parameters()))

    stages.record(lambda see: train(see, Net(2)))
    stages.generate()
    assert "the plan is for another model" in stages.run(script, fails=True).error


@contextlib.contextmanager
def teacher_at_work(see):
    """A thread builds a frozen model and is in the middle of a call of it, as it nearly always is from then on."""
    inside, stop, losses = threading.Event(), threading.Event(), set()

    def linger(*_):
        inside.set()
        time.sleep(0.05)

    def teach():
        teacher = Net(2).requires_grad_(False)
        teacher.head.register_forward_pre_hook(linger)
        while not stop.is_set():
            losses.add(float(teacher(batch(0))))

    thread = threading.Thread(target=teach)
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    see(sorted(losses))


def with_an_optimizer(see):
    model = Net()
    train(see, model, before=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 1.0), steps=5)


def by_hand(see):
    model = Net()
    for step in range(6):
        model(batch(step)).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
    see(model)


@pytest.mark.parametrize("training", [with_an_optimizer, by_hand])
def test_a_thread_that_came_first_gives_way_to_the_one_that_trains(stages, training):
    def script(see):
        with teacher_at_work(see):
            training(see)

    def ticks():
        return [(kind, label.removeprefix("Net#2").lstrip(".")) for kind, label in stages.query(query)]

    query = "SELECT kind, label FROM ticks ORDER BY id"
    stages.record(training)
    alone = ticks()
    run = stages.compare(script)
    assert ticks() == alone
    assert_on_plan(run)


def test_weights_that_the_first_thread_is_still_loading_lose_no_write(stages):
    def script(see):
        weights, writes, busy = [], [0], True

        def load():
            weights.append(nn.Linear(1024, 1024).weight.requires_grad_(False).zero_())
            while busy:
                weights[0].add_(1)
                writes[0] += 1

        thread = threading.Thread(target=load)
        thread.start()
        while not weights:
            time.sleep(0.01)
        try:
            train(lambda *_: None, Net(1), steps=4)
        finally:
            busy = False
            thread.join()
            see.notes.update(moves=Session.current.ticker.buffers.find(weights[0]).moves, writes=writes[0])
            see.notes["values"] = weights[0].unique().tolist()

    notes = stages.record(script).notes
    assert notes["moves"] and notes["values"] == [notes["writes"]]


def test_a_worker_does_not_wait_for_the_call_that_is_waiting_for_it(stages, monkeypatch):
    class Threaded(Net):
        def body(self, x):
            with ThreadPoolExecutor(1) as pool:  # Gradients are enabled there.
                return pool.submit(super().body, x).result()

    def script(see):
        model = Threaded()
        with torch.no_grad():
            see([model(batch(step)) for step in range(3)])

    monkeypatch.setattr(turn.Turn, "await_end_of_call", lambda _: pytest.fail("it waited"))
    stages.record(script)
    assert stages.profile.exists()
