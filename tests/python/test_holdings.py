"""Large tensors move however the script holds them, so that the smallest limit does not grow with the layers."""

import copy

import pytest
import torch
from harness import assert_on_plan, placed
from models import STEPS
from torch import nn

pytestmark = pytest.mark.any_device

WIDTH, LAYERS = 512, 24
TENSOR_BYTES = 4 * WIDTH * WIDTH


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", placed(torch.randn(WIDTH, WIDTH) / 20))

    def forward(self, x):
        return (x @ self.packed).tanh()


class Scaled(nn.Parameter):
    """As bitsandbytes' weights, it has more in an attribute."""


class Scales:
    def __init__(self):
        self.values = placed(torch.rand(WIDTH, WIDTH))


class Unpacking(nn.Module):
    def __init__(self):
        super().__init__()
        weight = Scaled(placed(torch.randn(WIDTH, WIDTH) / 10), requires_grad=False)
        weight.scales = Scales()
        self.weight = weight

    def forward(self, x):
        return (x @ (self.weight * self.weight.scales.values)).tanh()


def linear():
    layer = placed(nn.Linear(WIDTH, WIDTH, bias=False))
    nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    return layer


def stacked(make=linear):
    return nn.Sequential(*(make() for _ in range(LAYERS)))


def rows(step):
    return placed(torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step)))


def loop(see, model, after, optimizer=None):
    for step in range(STEPS):
        (loss := model(rows(step)).square().mean()).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
        after()
        see(loss)


def sums(tensors):
    """One at a time, since copies of all would set the peak."""
    return [float(tensor.detach().sum()) for tensor in tensors]


def no_parameters(see):
    model = stacked(Packed)
    see([model(rows(step)) for step in range(STEPS)])


def attributes(see):
    model = stacked(Unpacking)
    see([model(rows(step)) for step in range(STEPS)])


def buffers_under_an_adapter(see):
    model = stacked(Packed).append(linear())
    loop(see, model, lambda: None, torch.optim.SGD(model.parameters(), 0.1))


def averaged_copy(see):
    model = stacked()
    average = copy.deepcopy(model)

    @torch.no_grad()
    def update():
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)

    loop(see, model, update, torch.optim.SGD(model.parameters(), 0.1))
    see(sums(average.parameters()))


def shadows(see):
    model = stacked()
    kept = [parameter.clone().detach() for parameter in model.parameters()]

    @torch.no_grad()
    def update():
        for shadow, parameter in zip(kept, model.parameters(), strict=True):
            shadow.sub_(0.1 * (shadow - parameter))

    loop(see, model, update, torch.optim.SGD(model.parameters(), 0.1))
    see(sums(kept))


def reference_that_is_never_called(see):
    model = stacked()
    reference = copy.deepcopy(model)
    loop(see, model, lambda: None, torch.optim.SGD(model.parameters(), 0.1))
    see(sums(reference.parameters()))


def by_hand(see):
    model = stacked()
    means = [torch.zeros_like(parameter) for parameter in model.parameters()]

    @torch.no_grad()
    def update():
        for mean, parameter in zip(means, model.parameters(), strict=True):
            mean *= 0.9
            parameter -= mean.add_(parameter.grad, alpha=0.01)
            parameter.grad = None

    loop(see, model, update)
    see(sums(means))


def in_backward(see):
    model = stacked()
    optimizer = torch.optim.Optimizer(model.parameters(), {})

    @torch.no_grad()
    def update(parameter):
        state = optimizer.state[parameter]
        if not state:
            state["mean"] = torch.zeros_like(parameter)
        parameter.sub_(state["mean"].mul_(0.9).add_(parameter.grad, alpha=0.01))
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    loop(see, model, lambda: None)
    see(sums(state["mean"] for state in optimizer.state.values()))


@pytest.mark.parametrize(
    "script",
    [
        no_parameters,
        attributes,
        buffers_under_an_adapter,
        averaged_copy,
        shadows,
        reference_that_is_never_called,
        by_hand,
        in_backward,
    ],
)
def test_all_but_a_few_layers_leave(stages, script):
    run = stages.compare(script)
    assert_on_plan(run)
    ((outside, least),) = stages.query("SELECT base_bytes + slack_bytes, min(unmanaged_bytes) FROM ticks, profile")
    assert run.stats["limit_bytes"] - outside - least <= LAYERS // 2 * TENSOR_BYTES  # With cuBLAS's workspace.
    assert run.peak <= run.stats["limit_bytes"], run.messages


def test_a_tensor_that_comes_later_is_found_by_being_worked_on(stages):
    def script(see):
        model, sums_so_far = stacked(), []

        @torch.no_grad()
        def update():
            if not sums_so_far:
                sums_so_far.extend(parameter * 0 for parameter in model.parameters())
            torch._foreach_add_(sums_so_far, list(model.parameters()))

        loop(see, model, update, torch.optim.SGD(model.parameters(), 0.1))
        see(sums(sums_so_far))

    stages.compare(script, timed_steps=3)
    assert stages.query("SELECT count(*) FROM buffers WHERE name LIKE 'parameter#%' AND born IS NULL") == [(LAYERS,)]
