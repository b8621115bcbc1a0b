"""Results that a plan keeps from the first pass of the script's checkpoints, and hands back in the second."""

import contextlib
import ctypes
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_on_plan, placed
from models import STEPS, Net, train
from torch import nn
from torch.utils import checkpoint as checkpoints

pytestmark = pytest.mark.any_device

LATE = 4  # The first step that the recording does not see.
WIDTH = 128
PRODUCT_BYTES = 160 * WIDTH * 4


class Checkpointed(Net):
    """Its body is `function(model, x)`, twice."""

    def __init__(self, function, reentrant=False, **options):
        super().__init__(0, WIDTH)
        self.first, self.second = (placed(nn.Linear(WIDTH, WIDTH)) for _ in range(2))
        self.function, self.options = functools.partial(function, self), {"use_reentrant": reentrant, **options}
        self.step = -1

    def body(self, x):
        self.step += 1
        for _ in range(2):
            x = checkpoints.checkpoint(self.function, x, **self.options)
        return x

    def is_late_repeat(self):
        return self.step >= LATE and torch._C._current_graph_task_id() != -1


def two_layers(model, x):
    return model.second(model.first(x).tanh()).tanh()


def reused_products(stages, function, *args, **kwargs):
    """How many results of a product's size were handed back, in a run that equals the plain one."""
    run = stages.compare_forced(lambda see: train(see, Checkpointed(function, *args, **kwargs)), timed_steps=1)
    return run.stats["reused_bytes"] / PRODUCT_BYTES, run


@pytest.mark.parametrize("reentrant", [False, True])
def test_kernels_are_skipped_and_the_scripts_code_is_not(stages, reentrant):
    def script(see):
        model, calls = Checkpointed(lambda model, x: F.dropout(two_layers(model, F.dropout(x))), reentrant), []
        model.first.register_forward_hook(lambda *call: calls.append(call[2].detach().sum()))
        train(see, model)
        see(calls, torch.rand(1, device=DEVICE))

    run = stages.compare_forced(script, timed_steps=1)
    assert run.stats["reused_bytes"] == 4 * STEPS * PRODUCT_BYTES
    assert run.stats["fetched_bytes"]["activation"] >= run.stats["reused_bytes"]
    assert_on_plan(run)
    assert stages.force(script, "--set", "offload=false", "--set", "recompute=true").seen == run.seen


def test_results_that_are_changed_in_place(stages):
    def adapted(model, x):
        result = model.first(x)
        result += x.sin()
        return model.second(result.relu_()).mul_(0.5).tanh()

    assert reused_products(stages, adapted)[0] == 4 * STEPS


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_attention_and_convolutions(stages, dropout):
    def script(see):
        convolution = placed(nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.BatchNorm1d(WIDTH)))

        def mixed(model, x):
            heads = convolution(x.t()[None])[0].t().contiguous().view(1, -1, 2, WIDTH // 2).transpose(1, 2)
            attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)
            return model.first(F.dropout(attended.transpose(1, 2).reshape(x.shape))).tanh()

        model = Checkpointed(mixed)
        model.convolution = convolution
        train(see, model)

    assert stages.compare_forced(script, timed_steps=1).stats["reused_bytes"] >= 6 * STEPS * PRODUCT_BYTES


def test_autocast(stages):
    def narrow(model, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return two_layers(model, torch.cat([x, x])).float()[: len(x)]

    assert reused_products(stages, narrow)[0] == 4 * STEPS


def through_data(model, x):
    if model.is_late_repeat():
        model.first.weight.data.mul_(0.9)
    return two_layers(model, x)


def another_number(model, x):
    return two_layers(model, x * (0.9 if model.is_late_repeat() else 1.1))


def another_layout(model, x):
    weight = model.first.weight
    return model.second((x @ (weight.t() if model.is_late_repeat() else weight)).tanh()).tanh()


def a_small_tensor(model, x):
    if model.is_late_repeat():
        model.first.bias.data.add_(0.1)
    return two_layers(model, x)


def a_kept_export(model, x):
    """Nothing in PyTorch hears of the write."""
    if model.step >= LATE and not hasattr(model, "alias"):
        model.alias = torch.from_dlpack(model.first.bias.detach())
    if model.is_late_repeat():
        model.alias.add_(0.1)
    return two_layers(model, x)


def a_kept_address(model, x):
    if model.step >= LATE and not hasattr(model, "address"):
        model.address = model.first.bias.data_ptr()
    if model.is_late_repeat():
        ctypes.c_float.from_address(model.address).value += 1
    return two_layers(model, x)


def another_setting(model, x):
    torch.set_flush_denormal(model.is_late_repeat())
    try:
        return model.second((model.first(x * 1e-39) * 1e30).tanh()).tanh()
    finally:
        torch.set_flush_denormal(False)


CHANGES = [through_data, another_number, another_layout, a_small_tensor, a_kept_export]


@pytest.mark.parametrize(
    "change", [*CHANGES, *(pytest.param(one, marks=pytest.mark.cpu_only) for one in (a_kept_address, another_setting))]
)
def test_a_repeat_that_differs_is_computed(stages, change):
    stages.gpu["overtaking"] = 1
    assert reused_products(stages, change)[0] == 4 * LATE


def test_other_random_numbers_in_the_repeat(stages):
    def noisy(model, x):
        return model.second(F.dropout(model.first(x))).tanh()

    assert reused_products(stages, noisy, preserve_rng_state=False)[0] == 2 * STEPS


def test_numbers_that_are_drawn_on_the_cpu_for_a_tensor_elsewhere(stages):
    def noisy(model, x):
        return two_layers(model, x + torch.rand_like(x, device="cpu").to(DEVICE) if model.step >= LATE else x + 0)

    assert reused_products(stages, noisy, preserve_rng_state=False)[0] == 4 * LATE


@pytest.mark.cpu_only
def test_a_kernel_that_rounds_differently_without_gradients(stages):
    def recurrent(model, x):
        weights, state = torch.linspace(-0.1, 0.1, 4 * WIDTH**2).view(-1, WIDTH), x.new_zeros(1, 8, WIDTH)
        if model.step >= LATE:
            arguments = [weights * 1, weights * 2, x.new_zeros(4 * WIDTH), x.new_ones(4 * WIDTH)]
            x = torch.lstm(x.view(20, 8, -1) * 1, (state, state + 1), arguments, True, 1, 0.0, True, False, False)[0]
        return two_layers(model, x.reshape(-1, WIDTH))

    assert reused_products(stages, recurrent, True)[0] == 4 * LATE


@pytest.mark.cpu_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_kernel_that_asks_for_pointers_within_a_parallel_loop(stages, reentrant):
    def aligned(model, x):
        y = two_layers(model, x)
        return y + F.ctc_loss(y.view(20, 8, -1).log_softmax(-1), torch.ones(8, 5).long(), [20] * 8, [5] * 8) / 100

    assert reused_products(stages, aligned, reentrant)[0] == 4 * STEPS


def test_nested_and_selective_checkpoints_and_a_graph_that_is_kept(stages):
    def script(see):
        selective = functools.partial(checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

        def nested(model, x):
            x = checkpoints.checkpoint(model.first, x.sin(), use_reentrant=False)
            return model.second(x.tanh()).tanh()

        model = Checkpointed(nested)
        model.head.register_forward_pre_hook(
            lambda _, args: (
                checkpoints.checkpoint(two_layers, model, *args, use_reentrant=False, context_fn=selective)
                if model.step % 2
                else None
            )
        )
        model.register_forward_hook(lambda *call: None if model.step % 2 else call[2].backward(retain_graph=True))
        train(see, model)

    stages.compare_forced(script)


def test_a_function_that_raises_leaves_nothing_behind(stages):
    def script(see):
        def failing(model, x):
            x = two_layers(model, x)
            if model.step == LATE:
                raise KeyError
            return x

        model = Checkpointed(failing)
        with contextlib.suppress(KeyError):
            train(see, model)
        train(see, model, steps=2)
        see(torch._C._dispatch_tls_local_include_set())

    assert stages.compare_forced(script, timed_steps=1).stats["reused_bytes"] >= 4 * (LATE + 1) * PRODUCT_BYTES
