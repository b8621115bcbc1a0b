"""Recomputing everything that has a recipe gives the same bits and repeats no side effect, whatever the script does."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import offplan._session.session
import pytest
import torch
import torch.nn.functional as F
from harness import MIB, assert_on_plan, assert_within_limit, execute
from models import VOCAB, Block, Net, batch, train
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

SCRIPTS = []
LATE = 4  # The first step after the recording.


def script(function):
    SCRIPTS.append(function)
    return function


def run_steps(see, model, between=None, forward=None, steps=6):
    """`between` runs between the forward and backward passes of each step after the recording."""
    optimizer = torch.optim.AdamW(model.parameters())
    for model.step in range(steps):
        loss = (forward or model)(batch(model.step))
        if between and model.step >= LATE:
            between(loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        see(loss, torch.rand(2))
    see(model, optimizer)


class Attention(Block):
    def forward(self, x):
        heads = self.norm(x).view(1, -1, 2, 64).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=self.drop.p, is_causal=True)
        return super().forward(x + mixed.transpose(1, 2).reshape(x.shape))


def net_of(*blocks):
    model = Net(0)
    model.blocks.extend(blocks)
    return model


@script
def dropout_under_autocast(see):
    model = net_of(Attention(128, 0.1), Attention(128, 0.2))
    run_steps(see, model, forward=torch.autocast("cpu")(lambda tokens: model(tokens.repeat(2))))


@script
def running_statistics_counters_and_hooks(see):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.cache = 0, []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.total += x.detach().mean()
            self.cache.append(x.shape)
            return F.silu(x * self.calls)

    counting, hooked = Counting(), []
    model = net_of(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(inplace=True), counting, Block(128))
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: hooked.append(type(module).__name__))
    run_steps(see, model)
    see(counting.calls, counting.cache, hooked)


@script
def weights_written_before_backward(see):
    model = Net()

    def write(_):
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
        model.blocks[0].up.weight.data = torch.randn(256, 128) / 10

    run_steps(see, model, write)


@script
def saved_activations_kept_and_written(see):
    model, kept = Net(), []
    for block in model.blocks:
        block.up.register_forward_hook(lambda _, x, y: kept.extend((x[0], y)) if model.step >= LATE else None)

    def write(_):
        kept[0].data.add_(1)
        kept[3].data.mul_(2)
        see(kept)
        kept.clear()

    run_steps(see, model, write)


@script
def kernels_that_write_through_a_pointer(see):
    model = Net()

    def scribble(_module, _inputs, output):
        if model.step >= LATE:
            ctypes.memset(output.data_ptr(), 0, 4096)

    for module in (model.blocks[0].up, model.blocks[1].norm, model.blocks[1].down):
        module.register_forward_hook(scribble)
    run_steps(see, model)


@script
def kernels_chosen_for_the_forward_pass_only(see):
    model = net_of(Attention(128), Attention(128))

    def forward(tokens):
        with sdpa_kernel(SDPBackend.MATH):
            return model(tokens)

    run_steps(see, model, forward=forward)


@script
def an_autocast_cache_that_goes_stale(see):
    class Twice(Block):
        def forward(self, x):
            x = super().forward(x)
            if model.step == LATE:
                self.up.bias.data.add_(0.1)
            return super().forward(x)

    model = net_of(Twice(128))
    layer = model.blocks[0].up

    def forward(tokens):
        with torch.autocast("cpu"):
            if model.step == LATE + 1:
                F.linear(torch.ones(1, 128), layer.weight)
            if model.step == LATE + 3:
                model(tokens)
            if model.step in (LATE + 1, LATE + 3):
                layer.weight.data.mul_(2)
            return model(tokens.repeat(2))

    run_steps(see, model, forward=forward, steps=8)


@script
def a_teacher_in_inference_mode(see):
    class Distilled(Block):
        def forward(self, x):
            y = self.down(F.gelu(self.up(self.norm(x))) * 2).tanh() * 2
            with torch.inference_mode():
                taught = self.norm(x)
            return x + y + taught.clone()

    run_steps(see, net_of(Distilled(128), Distilled(128)))


@script
def backward_under_transforms(see):
    model = Net(2, dropout=0.1)

    def probe(loss):
        differentiate = partial(torch.autograd.grad, loss, model.blocks[0].up.bias, retain_graph=True)
        if model.step == LATE:
            see(differentiate(torch.ones(2), is_grads_batched=True))
        elif model.step == LATE + 2:
            see(torch.vmap(differentiate)(torch.ones(2)))
        elif model.step == LATE + 4:
            see(torch.inference_mode()(differentiate)())

    run_steps(see, model, probe, steps=9)


@script
def backward_on_another_thread(see):
    """As on a GPU. Its counter of operations decides the order in which second-order gradients are summed."""
    model, worker = Net(), ThreadPoolExecutor(1)

    def differentiate(loss):
        worker.submit(loss.backward, retain_graph=True).result()
        see(worker.submit(torch._C._autograd._get_sequence_nr).result())

    run_steps(see, model, differentiate)


@script
def backward_twice_and_of_second_order(see):
    model = Net()

    def differentiate(loss):
        loss.backward(retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, model.blocks[1].up.weight, create_graph=True)
        gradient.square().sum().backward(retain_graph=True)

    run_steps(see, model, differentiate)


@script
def a_graph_that_outlives_the_update(see):
    model, graphs = Net(), []

    def forward(tokens):
        if model.step >= LATE:
            graphs.append(model(tokens))
        return model(tokens)

    run_steps(see, model, forward=forward)
    see(graphs)


@script
def backward_in_a_forked_child(see):
    model = Net()

    def fork(loss):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writing, torch.autograd.grad(loss, model.blocks[0].up.bias)[0].numpy().tobytes())
            finally:
                os._exit(0)
        os.close(writing)
        see(os.read(reading, 4096), os.waitpid(child, 0)[1])

    run_steps(see, model, fork)


@script
def closed_before_backward(see):
    def close(_):
        session = offplan._session.session.Session.current
        if session is not None:
            see.notes["stats"] = session.stats()
            session.close()

    run_steps(see, Net(), close)


@pytest.mark.parametrize("function", SCRIPTS, ids=lambda function: function.__name__)
@pytest.mark.filterwarnings("ignore")
def test_recomputing_everything_is_exact(stages, function):
    plain = execute(function)
    stages.record(function, steps=1)
    planned = stages.recompute(function)
    assert planned.seen == plain.seen
    assert planned.notes.get("stats", planned.stats)["recomputed_bytes"] > 0


def test_each_grain_saves_memory_without_copying_what_it_recomputes(stages):
    def wide(see):
        train(see, Net(4), data=lambda step: batch(step, 4096), steps=3)

    plain = execute(wide)
    stages.record(wide, steps=1)
    recomputed = {}
    for grain in ("cheap", "blocks"):
        run = stages.recompute(wide, grain)
        run.notes["plain_peak"] = plain.peak
        assert run.seen == plain.seen
        assert_on_plan(run)
        assert_within_limit(run, saving=20 * MIB)
        assert run.stats["unplanned_fetches"] == 0
        recomputed[grain] = run.stats["recomputed_bytes"]
    stages.generate(stages.between(0.3), "--policy", "auto")
    run = stages.run(wide)
    assert run.seen == plain.seen
    assert run.peak <= run.stats["limit_bytes"]
    # A block saves its input, its norm's output, and two tensors of twice that size.
    assert recomputed["blocks"] == 3 * 4 * 10 * MIB
    assert 0 < recomputed["cheap"] < recomputed["blocks"]


def recipes(stages, function):
    stages.record(function, steps=1)
    rows = stages.query(
        """SELECT made.name, group_concat(read.name, ' ') FROM recipes JOIN buffers made ON made.id = recipes.buffer
           LEFT JOIN sources ON sources.buffer = made.id LEFT JOIN buffers read ON read.id = source GROUP BY made.id"""
    )
    return {name: set((sources or "").split()) for name, sources in rows}


def test_what_the_recording_sees_change_gets_no_recipe(stages):
    def function(see):
        model = Net()
        model.blocks[0].up.register_forward_hook(lambda _, __, y: y.data.clamp_(max=1).numpy().fill(1))
        model.register_forward_hook(lambda *_: model.blocks[1].up.weight.data.mul_(0.9).sum() and None)
        train(see, model)

    found = recipes(stages, function)
    assert found["blocks.2#0"] == {"blocks.2.up#0", "blocks.2.up.weight"}
    assert not found.keys() & {"blocks.0#0", "blocks.1#0"}


def test_a_narrow_residual_stream_is_recovered_from_its_norms(stages):
    class Normed(Block):
        def forward(self, x):
            wide = x.float()
            normed = (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
            return x + self.down(F.gelu(self.up(normed)))

    def function(see):
        model = net_of(*(Normed(256) for _ in range(4)))
        model.embed, model.head = nn.Embedding(VOCAB, 256), nn.Linear(256, VOCAB)
        run_steps(see, model.bfloat16())

    assert recipes(stages, function)["blocks.3#0"] == {"blocks.2#0", "blocks.2.down#0", "blocks.2.down.weight"}
    assert stages.recompute(function).seen == execute(function).seen


def test_a_frozen_encoder_keeps_its_fast_path(stages):
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)

        def forward(self, x):
            return x + self.encoder.forward(x.detach()[None], src_key_padding_mask=torch.arange(160)[None] > 150)[0]

    assert not recipes(stages, lambda see: run_steps(see, net_of(Block(128), Frozen())))
