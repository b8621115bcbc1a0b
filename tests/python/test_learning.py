"""`offplan auto` follows a script that changes: other sizes, calls between steps, and new ways."""

import copy
import itertools
import random

import offplan
import pytest
import torch
from harness import DEVICE, MIB
from models import Net, batch, placed, train
from offplan._session.session import Session

pytestmark = pytest.mark.any_device


def compare(stages, script, limit="min"):
    plain, run = stages.execute(script), stages.auto(script, limit)
    assert plain.seen and run.seen == plain.seen
    run.notes["plain_peak"] = plain.peak
    return run


def causes(run):
    return run.stats["steps_off_plan_by_cause"]


class Attentive(Net):
    """It saves tensors that are constant, linear and quadratic in the length."""

    def body(self, x):
        for block in self.blocks:
            x = block((x @ (2 * block.up.weight).T @ block.up.weight @ x.T).softmax(-1) @ x)
        return x


def test_growing_inputs_are_planned_for_before_they_come(stages):
    lengths = [200, 260, 300, 320, 350, 390, 430, 480, 540, 590, 1400, 1500, 1600, 700]

    def script(see):
        train(see, Attentive(), data=lambda step: batch(step, lengths[step]), steps=len(lengths))

    run = compare(stages, script)
    assert causes(run) == {"being recorded": 1}, run.messages
    assert run.peak <= run.stats["limit_bytes"], run.messages
    assert DEVICE == "cuda" or run.peak < run.notes["plain_peak"]


def test_only_a_recording_raises_a_named_limit(stages):
    lengths = [600, 700, 1000, 1000, 1900, 1900]

    def script(see, steps=None):
        train(see, Attentive(), data=lambda step: batch(step, lengths[step]), steps=steps or len(lengths))

    limit = stages.auto(lambda see: script(see, 4)).stats["limit_bytes"] + 8 * MIB
    run = compare(stages, script, limit)
    assert causes(run) == {"being recorded": 1}
    assert run.messages.count("going on at the lowest limit") == 1
    assert limit < run.stats["limit_bytes"] >= run.peak


def test_short_batches_do_not_pay_for_the_longest(stages):
    lengths = [4096] * 4 + [256] * 6 + [4096, 256, 256]

    def script(see):
        totals = see.notes["totals"] = []

        def after(_):
            totals.append(sum(Session.current.stats()["stored_bytes"].values()) if Session.current else 0)

        train(see, Net(width=256), data=lambda step: batch(step, lengths[step]), after=after, steps=len(lengths))

    run = compare(stages, script)
    stored = [b - a for a, b in itertools.pairwise(run.notes["totals"])]
    assert stored[4] > MIB
    assert stored[8] == stored[11] == 0 < stored[9]
    assert causes(run) == {"being recorded": 1}, run.messages
    assert run.stats["plans_made"] == 2


def test_a_late_pass_may_be_the_longest(stages):
    def script(see):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(8):
            for length in (160, 200, 900 if step > 4 else 180):
                (loss := model(batch(step, length))).backward()
            optimizer.step()
            optimizer.zero_grad()
            see(loss)
        see(model)

    assert causes(compare(stages, script)) == {"being recorded": 1}


def test_evaluation_and_generation_get_plans_and_a_teacher_is_part_of_the_step(stages):
    def script(see):
        model, teacher = Net(), Net(layers=2).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.no_grad()
        def call(which, lengths):
            see([which(batch(length, length)) for length in lengths])

        call(model, [200] * 12)
        for step in range(10):
            call(teacher, [160])
            (loss := model(batch(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 3 == 2:
                call(model, [200] * 3 + list(range(1, 12)))
            see(loss)
        see(model)

    run = compare(stages, script)
    assert not causes(run), run.messages
    assert run.stats["steps"] == 10


def averaging(see):
    model = Net()
    average = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def after(step):
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(parameter, 0.01)
        if step == 4:
            see(average(batch(99)))

    train(see, model, after=after, steps=9)
    see(average)


def test_a_newly_called_model_costs_one_step(stages):
    assert causes(compare(stages, averaging)) == {"being recorded": 1}
    assert causes(stages.compare(averaging)) == {"an evaluation": 1}


def test_new_ways_are_recorded(stages):
    def script(see):
        model = Net()
        model.blocks.requires_grad_(False)
        train(see, model, after=lambda step: step == 3 and model.requires_grad_(True), steps=11)

    run = compare(stages, script)
    assert causes(run).pop("being recorded") == 2 == sum(causes(run).values())
    assert run.stats["plans_made"] == 2
    assert "came instead" not in run.messages


def test_skipped_layers_are_recorded_ever_more_rarely(stages):
    class Sampled(Net):
        choices = random.Random(0)

        def body(self, x):
            for block in self.choices.sample(list(self.blocks), 3):
                x = block(x)
            return x

    run = compare(stages, lambda see: train(see, placed(Sampled(layers=6)), steps=24))
    assert causes(run)["being recorded"] <= 6 and causes(run)["other modules"] > 6
    assert run.peak <= run.stats["limit_bytes"], run.messages


def test_sleep_between_steps(stages):
    def script(see):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())

        def after(step):
            offplan.sleep(model, optimizer, weights=False)
            with torch.no_grad():
                see(model(batch(step, 20 + step)))
            offplan.wake(model, optimizer)

        train(see, model, optimizer, after=after, steps=6)

    assert not causes(compare(stages, script))
