"""A script replaces a model by another of the same form after its recording, or even during it."""

import copy

import pytest
import torch
from harness import assert_within_limit
from models import Net, batch, train
from torch import nn

FOLDS = 3


def folds(see, kept=None, build=Net, steps=5):
    for _ in range(FOLDS):
        model = build()
        train(see, model, steps=steps)
        if kept is not None:
            kept.append(model)


def assert_off_plan_at_most(run, steps, of):
    assert run.stats["steps"] == of
    assert run.stats["steps_off_plan"] <= steps, run.messages


def test_each_fold_follows_the_plan(stages):
    assert_off_plan_at_most(stages.compare(folds), 0, of=5 * FOLDS)


@pytest.mark.slow
def test_earlier_folds_that_are_kept_make_room(stages):
    run = stages.compare(lambda see: folds(see, [], lambda: Net(6, 512), steps=4), share=0.8, timed_steps=1)
    assert_off_plan_at_most(run, 0, of=4 * FOLDS)
    assert_within_limit(run)


def test_a_new_head_on_the_same_body(stages):
    def script(see):
        body = Net()

        def build():
            model = copy.copy(body)
            model._modules = {**body._modules, "head": copy.deepcopy(body.head)}
            return model

        folds(see, [], build)

    assert_off_plan_at_most(stages.compare(script), 0, of=5 * FOLDS)


def test_a_trial_copy_is_trained_and_then_the_model_again(stages):
    def script(see):
        model = Net()
        train(see, model, steps=5)
        trial = copy.deepcopy(model)
        train(see, trial, steps=3)
        train(see, model, steps=3)

    assert_off_plan_at_most(stages.compare(script), 0, of=11)


class Learner:
    """Learns from a frozen copy of itself."""

    def __init__(self):
        self.online = Net()
        self.renew_target()

    def renew_target(self):
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def __call__(self, tokens):
        with torch.no_grad():
            wanted = self.target(tokens)
        return self.online(tokens) * wanted

    def train(self, see, **options):
        train(lambda *values: see(values[-1]), self, torch.optim.AdamW(self.online.parameters()), **options)


def test_a_target_network_that_is_copied_anew(stages):
    def script(see):
        learner = Learner()
        learner.train(see, after=lambda step: step % 5 == 4 and learner.renew_target(), steps=12)

    assert_off_plan_at_most(stages.compare(script), 0, of=12)


def test_a_copy_for_one_evaluation_displaces_nobody(stages):
    def script(see):
        learner, copies = Learner(), []

        def evaluate(step):
            if step == 5:
                copies.append(copy.deepcopy(learner.online))
                with torch.no_grad():
                    see(copies[0](batch(0)))

        learner.train(see, after=evaluate, steps=10)

    assert_off_plan_at_most(stages.compare(script), 1, of=10)


def test_a_model_that_acts_before_it_learns_leaves_the_target_its_name(stages):
    def script(see):
        for trial in range(2):
            learner = Learner()
            with torch.no_grad():
                see([learner.online(batch(0)) for _ in range(trial)])
            learner.train(see, steps=5)

    assert_off_plan_at_most(stages.compare(script), 1, of=10)


def test_a_model_of_another_form_is_no_successor(stages):
    def script(see):
        model = Net()
        train(see, model, steps=5)
        other = Net()
        other.blocks[1].up, other.blocks[1].down = nn.Linear(128, 128), nn.Linear(128, 128)
        train(see, other, steps=3)
        train(see, model, steps=3)

    assert stages.compare(script).stats["steps_off_plan"] == 3


def test_a_model_that_is_made_anew_during_the_recording(stages):
    assert_off_plan_at_most(stages.compare(lambda see: folds(see, build=lambda: Net(8), steps=2)), 1, of=2 * FOLDS)


def test_two_models_of_one_form_with_an_optimizer_each(stages):
    def trial(see):
        models = Net(), Net()
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        for step in range(6):
            for model, optimizer in zip(models, optimizers, strict=True):
                model(batch(step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        see(models)

    assert_off_plan_at_most(stages.compare(lambda see: (trial(see), trial(see))), 2, of=12)


def test_copies_made_in_every_step_of_a_model_that_is_never_called(stages):
    def script(see):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(10):
            for task in range(2):
                learner = copy.deepcopy(model)
                learner(batch(2 * step + task)).backward()
                for own, learnt in zip(model.parameters(), learner.parameters(), strict=True):
                    own.grad = learnt.grad if own.grad is None else own.grad + learnt.grad
            optimizer.step()
            optimizer.zero_grad()
        see(model)

    assert_off_plan_at_most(stages.compare(script), 2, of=10)  # Until the copies have the recorded step's numbers.


def test_a_new_prompt_for_a_frozen_model(stages):
    def tune(see, model):
        prompt = torch.randn(160, 128, requires_grad=True)
        optimizer = torch.optim.Adam([prompt])
        train(lambda *_: None, lambda _: model(prompt).square().mean(), optimizer, steps=5)
        see(prompt)

    def script(see):
        model = nn.Sequential(*Net(6).blocks).requires_grad_(False)
        for _ in range(FOLDS):
            tune(see, model)

    assert_off_plan_at_most(stages.compare(script), FOLDS, of=5 * FOLDS)  # A prompt is unknown until its first update.
