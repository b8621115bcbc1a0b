"""Code that Inductor has compiled, whose weights, activations, gradients and state move between its kernels."""

import functools

import mock_triton
import offplan
import pytest
import torch
import torch._inductor.compile_fx  # Once, instead of in every run.
from harness import DEVICE, MIB, assert_on_plan, placed
from models import STEPS, Net, batch, train
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.any_device

WIDTH, LAYERS = 256, 6
TENSOR_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def no_workers():
    if DEVICE == "cuda":
        mock_triton.compile_only()
    with torch._inductor.config.patch(
        {"compile_threads": 1, "use_static_cuda_launcher": False, "triton.autotune_pointwise": False}
    ):
        yield


class Chain(nn.Module):
    """On the mock GPU it has only matrix products, for which Inductor writes no kernel."""

    def __init__(self, layers=LAYERS):
        super().__init__()
        self.layers = nn.Sequential(*(self.layer() for _ in range(layers)))
        placed(self)

    def layer(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh() if DEVICE == "cpu" else nn.Identity())

    def forward(self, x):
        return self.layers(x)


def rows(step):
    return placed(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(step)))


def training(prepare, passes=1, model=None):
    def script(see):
        trained = Chain() if model is None else model
        optimizer, call = torch.optim.AdamW(trained.parameters()), prepare(trained)
        for step in range(STEPS):
            for number in range(passes):
                (loss := call(rows(passes * step + number)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            see(loss)
        see(trained, optimizer, counters["stats"]["unique_graphs"])

    return script


def in_place(model):
    model.compile()
    return model


def with_free_sizes(model):
    call = torch.compile(model)
    return lambda x: (torch._dynamo.mark_dynamic(x, 0), call(x))[1]


def by_layer(model):
    model.layers = nn.Sequential(*map(torch.compile, model.layers))
    return model


def by_checkpointed_halves(model):
    halves = [torch.compile(model.layers[: LAYERS // 2]), torch.compile(model.layers[LAYERS // 2 :])]
    model.forward = lambda x: halves[1](checkpoint(halves[0], x, use_reentrant=False))
    return model


@pytest.mark.parametrize(("prepare", "passes"), [(torch.compile, 1), (in_place, 4), (with_free_sizes, 1)])
def test_a_model_compiled_whole_needs_room_for_one_kernel(stages, monkeypatch, prepare, passes):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")  # Newer versions of PyTorch allocate one for each product.
    run = stages.compare(training(prepare, passes), timed_steps=1)
    assert_on_plan(run)
    assert run.peak <= run.stats["limit_bytes"] or DEVICE == "cpu"  # There the compiler itself sets the peak.
    assert run.stats["unplanned_fetches"] <= 4 * LAYERS
    used = stages.query(
        "SELECT kind, max(count) FROM (SELECT buffers.kind, count(*) AS count FROM uses JOIN buffers ON buffers.id = "
        "buffer JOIN ticks ON ticks.id BETWEEN first_tick AND last_tick WHERE phase IN ('forward', 'backward') "
        "GROUP BY ticks.id, buffers.kind) GROUP BY kind"
    )
    assert {kind for kind, _ in used} == {"activation", "gradient", "parameter"}
    assert max(count for _, count in used) <= 3
    ((unmanaged,),) = stages.query(
        "SELECT max(unmanaged_bytes) - min(unmanaged_bytes) FROM ticks WHERE label LIKE '%compiled>'"
    )
    assert unmanaged <= 4 * TENSOR_BYTES


def after_an_eager_layer(model):
    model.layers = nn.Sequential(model.layers[0], torch.compile(model.layers[1:]))
    return model


@pytest.mark.parametrize(
    "prepare", [by_layer, after_an_eager_layer, by_checkpointed_halves, lambda model: torch.compile(model.forward)]
)
def test_other_ways_to_compile(stages, prepare):
    run = stages.compare(training(prepare), timed_steps=1)
    assert_on_plan(run)
    stages.generate("100%")
    assert_on_plan(stages.run(training(prepare)))
    assert stages.query("SELECT count(*) FROM ticks WHERE label LIKE '%compiled>'")[0][0] > LAYERS


def test_a_plan_that_is_loaded_after_compiling(stages):
    def script(see):
        model = torch.compile(Chain())
        with offplan.load(stages.plan, model) as runtime:
            training(lambda _: model, model=model)(see)
            see.notes["off_plan"] = runtime.stats()["steps_off_plan"]

    stages.record(training(torch.compile), 1)
    stages.generate("min")
    assert stages.execute(script).notes["off_plan"] == 0


def test_gradients_of_a_block_that_is_called_again_and_again_are_not_kept(stages):
    def looped(model):
        block = torch.compile(model.layers[0])
        model.forward = lambda x: functools.reduce(lambda y, _: block(y), range(12), x.requires_grad_())
        return model

    stages.compare(training(looped, passes=2), timed_steps=1)
    made_in_backward = "SELECT count(*) FROM buffers JOIN ticks ON ticks.id = born WHERE phase = 'backward'"
    assert stages.query(made_in_backward) == [(1,)]


@pytest.mark.cpu_only
def test_compiled_autograd_keeps_its_graph_or_is_refused(stages):
    def script(see, in_time=True):
        model = Chain(2).bfloat16()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(STEPS):
            torch._dynamo.config.compiled_autograd = in_time
            loss = model(rows(step).bfloat16()).square().mean()
            torch._dynamo.config.compiled_autograd = True
            torch.compile(lambda value: value.backward(), backend="aot_eager")(loss)
            optimizer.step()
            optimizer.zero_grad()
        see(model, counters["stats"]["unique_graphs"])

    assert "uses compiled autograd" in stages.compare(script, timed_steps=1).messages
    assert "before the model's first call" in stages.run(lambda see: script(see, False), fails=True).error


def test_a_compiled_call_leaves_the_scripts_modes_in_their_order(stages):
    def script(see):
        helper = torch.compile(torch.sin, backend="eager")

        def after(_):
            torch.set_default_device(DEVICE)
            see(helper(torch.ones(2)))
            torch.set_default_device(None)

        train(see, Net(1), after=after)

    stages.compare(script, timed_steps=1)


def test_a_step_that_is_compiled_whole_is_explained(stages):
    def script(see):
        model = Net(1)
        torch.compile(lambda: model(batch(0)).backward(), backend="eager")()

    assert "compile the model, and not a function" in stages.record(script).messages


def test_every_move_and_auto(stages):
    script = training(torch.compile)
    run = stages.compare_forced(script, timed_steps=1)
    assert run.stats["early_updates"] == (STEPS - 1) * LAYERS
    assert stages.auto(script, run.stats["limit_bytes"] + 32 * MIB).seen == run.seen


def test_outputs_that_the_script_keeps_and_a_second_backward_pass(stages):
    class Open(Chain):
        def forward(self, x):
            hidden = self.layers[0](x)
            return hidden, x @ self.layers[1][0].weight, self.layers[2:](hidden)

    def script(see):
        torch._functorch.config.donated_buffer = False
        model, kept = Open(), []
        optimizer, call = torch.optim.AdamW(model.parameters()), torch.compile(model)
        for step in range(STEPS):
            *kept, last = call(rows(step))
            last.sum().backward(retain_graph=True)
            (last.square().mean() + kept[1].mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            see(kept)
        see(model)

    stages.compare(script, timed_steps=1)


def test_inference_streams_its_weights_and_writes_none_twice(stages):
    def script(see):
        call = torch.compile(Chain().requires_grad_(False))
        see([call(rows(step)) for step in range(STEPS)])

    run = stages.compare(script)
    assert run.stats["fetched_bytes"]["parameter"] >= (STEPS - 1) * (LAYERS - 2) * TENSOR_BYTES
    assert run.stats["stored_bytes"]["parameter"] <= LAYERS * TENSOR_BYTES


def test_what_a_generated_kernel_only_reads_is_not_written_back(stages):
    """The mock runs no kernel of Triton's, so this looks at no values."""

    class Scaled(Chain):
        def __init__(self):
            super().__init__(1)
            self.scales = nn.ParameterList(nn.Parameter(rows(n), requires_grad=False) for n in range(LAYERS))

        def forward(self, x):
            for scale in self.scales:
                x = self.layers(x * scale)
            return x.square().mean()

    stages.record(lambda see: train(see, torch.compile(Scaled()), data=rows), 1)
    assert stages.query("SELECT max(writes) FROM uses JOIN buffers ON id = buffer WHERE name LIKE '%scales%'") == [(0,)]


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["mean"] = torch.zeros_like(parameter)
            self.update(parameter.detach(), parameter.grad, state["mean"])


def nudge(weight, gradient, mean):
    weight.sub_(mean.mul_(0.9).add_(gradient), alpha=0.01)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_an_optimizer_streams_whatever_is_compiled(stages, is_compiled):
    def script(see):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        model = Chain()
        model.register_forward_hook(lambda *call: call[2].square().mean())
        train(see, model, Momentum(model.parameters(), torch.compile(nudge) if is_compiled else nudge), data=rows)
        see(counters["stats"]["unique_graphs"])

    assert_on_plan(stages.compare(script, timed_steps=1))
    spans = stages.query("SELECT first_tick, last_tick FROM uses JOIN buffers ON id = buffer WHERE kind = 'state'")
    assert len({first for first, _ in spans}) == LAYERS


def test_a_compiled_helper_leaves_recomputation_and_reuse_on(stages):
    def script(see):
        helper = torch.compile(torch.sin, backend="aot_eager")
        model = Net()
        model.blocks[0].is_checkpointed = True
        for part in (model.blocks[0].down, model.head):
            part.register_forward_hook(lambda *call: helper(call[2]))
        train(see, model)
        see(counters["stats"]["unique_graphs"])

    run = stages.compare_forced(script, timed_steps=1)
    assert run.stats["reused_bytes"] > 0
    again = stages.recompute(script)
    assert again.seen == run.seen and again.stats["recomputed_bytes"] > 0
