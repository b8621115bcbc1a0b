"""The peak around the logits of a large vocabulary."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, MIB, assert_on_plan, placed
from models import batch, train
from torch import nn

pytestmark = pytest.mark.any_device

WORDS, TOKENS = 8192, 256
WIDE_BYTES = 4 * WORDS * TOKENS


class Talker(nn.Module):
    def __init__(self, finish=lambda logits, tokens: F.cross_entropy(logits.float(), tokens.roll(1))):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, 8), nn.Linear(8, WORDS, bias=False)
        self.finish = finish
        self.bfloat16()

    def forward(self, tokens):
        return self.finish(self.head(self.embed(tokens)), tokens)


def talk(see, *arguments):
    train(see, Talker(*arguments), data=lambda step: batch(step, TOKENS), steps=5)


def test_the_smallest_plan_holds_two_wide_tensors_instead_of_three(stages):
    run = stages.compare(talk, timed_steps=1)
    ((base, slack),) = stages.query("SELECT base_bytes, slack_bytes FROM profile")
    ((least_other,),) = stages.query("SELECT min(unmanaged_bytes) FROM ticks")
    assert run.stats["limit_bytes"] - base - slack - least_other < 2 * WIDE_BYTES + MIB
    assert run.peak <= run.stats["limit_bytes"]
    assert_on_plan(run)


def test_logits_that_the_script_keeps(stages):
    def script(see):
        kept = []

        def finish(logits, tokens):
            loss = F.cross_entropy(logits.float(), tokens.roll(1))
            see(kept, logits.argmax(-1))
            kept[:] = [logits]
            return loss

        talk(see, finish)

    assert_on_plan(stages.compare(script, timed_steps=1))


def in_a_list(kept, scores):
    scores.register_hook(kept.append)
    return scores


def as_a_view(kept, scores):
    scores.register_hook(lambda gradient: kept.append(gradient[:4]))
    return scores


def as_an_export(kept, scores):
    scores.register_hook(lambda gradient: kept.append(torch.from_dlpack(gradient)))
    return scores


def as_a_storage(kept, scores):
    scores.register_hook(lambda gradient: kept.append(gradient.untyped_storage()))
    return scores


def after_the_node(kept, scores):
    scores.grad_fn.register_hook(lambda _, gradients: kept.append(gradients[0].clone()))
    return scores


def for_another_node(kept, scores):
    other = torch.zeros_like(scores, requires_grad=True)
    other.register_hook(lambda gradient: kept.append(gradient.clone()))
    late = other * 2
    late.grad_fn._set_sequence_nr(0)
    return scores + late


def read_locals(frame, event, _):
    len(frame.f_locals)


def interrupt(frame, event, _):
    if frame.f_code.co_name == "_engine_run_backward":
        raise KeyboardInterrupt


@pytest.mark.parametrize("tracer", [read_locals, interrupt])
def test_a_gradient_that_anyone_else_can_reach_is_not_overwritten(stages, tracer):
    def script(see):
        kept, ways = [], [as_a_storage, as_a_view, as_an_export, after_the_node, for_another_node, in_a_list]
        model = placed(Talker())
        loss = model(batch(0, TOKENS))
        sys.settrace(tracer)
        with contextlib.suppress(KeyboardInterrupt):
            loss.backward()
        sys.settrace(None)
        model.finish = lambda logits, tokens: F.nll_loss(ways.pop()(kept, logits.float().log_softmax(-1)), tokens)
        train(see, model, data=lambda step: batch(step, TOKENS), steps=len(ways))
        see(kept[:-1], torch.empty(0, device=DEVICE).set_(kept[-1]))

    stages.record(talk, 1)
    stages.generate("100%")
    assert stages.run(script).seen == stages.execute(script).seen
