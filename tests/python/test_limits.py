"""The limit holds from the start of the process, whatever touches the tensors. Each model's weights alone exceed the
room that its limit leaves."""

import mmap

import pytest
import torch
from harness import MIB, assert_on_plan, assert_within_limit, execute, status_bytes
from models import Net, batch, train
from offplan._memory.buffers import ACTIVATION
from offplan._session.session import Session
from torch import nn
from torch.utils.checkpoint import checkpoint


def deep(cls=Net):
    return cls(layers=16, width=512)  # 64 MiB


def short(step):
    return batch(step, 32)


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def assert_frugal(run, saving=100 * MIB):
    assert_within_limit(run, saving)
    assert run.notes["recording_peak"] <= run.stats["limit_bytes"]


def test_clipping_and_loss_scaling_are_planned(stages):
    def script(see):
        model, scaler = deep(), torch.amp.GradScaler("cpu")
        optimizer = momentum(model)
        for step in range(5):
            scaler.scale(model(short(step))).backward()
            scaler.unscale_(optimizer)
            see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        see(model)

    run = stages.compare(script)
    assert_on_plan(run)
    assert_frugal(run, saving=130 * MIB)


@pytest.mark.parametrize("foreach", [False, True])
def test_norms_are_taken_before_gradients_leave(stages, foreach):
    def script(see):
        model = Net()

        def log(step):
            gradients = [parameter.grad for parameter in model.parameters()]
            see(nn.utils.get_total_norm(gradients, foreach=foreach))

        train(see, model, torch.optim.SGD(model.parameters(), 0.1), before=log)

    assert_on_plan(stages.compare(script))
    ticks = stages.query(
        """SELECT count(buffer) FROM ticks LEFT JOIN uses ON id BETWEEN first_tick AND last_tick
           WHERE kind = 'operation' GROUP BY id"""
    )
    assert set(ticks) == {(0,)}


def test_an_unknown_optimizer_streams(stages):
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            parameters = self.param_groups[0]["params"]
            for p in parameters:
                if not self.state[p]:
                    self.state[p]["mean"] = torch.zeros_like(p)
            torch._foreach_lerp_([self.state[p]["mean"] for p in parameters], [p.grad for p in parameters], 0.1)
            for p in parameters:
                p.sub_(self.state[p]["mean"].sign(), alpha=1e-3)

    def script(see):
        model = deep()
        train(see, model, Sign(model.parameters(), {}), data=short, steps=5)

    assert_frugal(stages.compare(script), saving=130 * MIB)


def test_an_update_written_by_hand_streams(stages):
    def script(see):
        model = deep()
        for step in range(5):
            model(short(step)).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
            model.zero_grad()
        see(model(short(0)))

    run = stages.compare(script)
    assert_on_plan(run)
    assert_frugal(run, saving=70 * MIB)


def test_layers_that_the_recording_never_used(stages):
    class Model(Net):
        depth = 1

        def body(self, x):
            for block in self.blocks[: self.depth]:
                x = block(x)
            return x

    def script(see):
        model = deep(Model)
        train(see, model, momentum(model), data=short, after=lambda step: setattr(model, "depth", 1 + step // 3 * 15))

    assert_frugal(stages.compare(script))


@pytest.mark.slow
def test_late_checkpoints_and_evaluations(stages):
    def script(see):
        model = deep()
        optimizer = momentum(model)

        def save_and_evaluate(step):
            if step == 4:
                torch.save((model.state_dict(), optimizer.state_dict()), stages.folder / "checkpoint.pt")
                with torch.no_grad():
                    see(model(batch(0, 64)))

        train(see, model, optimizer, data=short, after=save_and_evaluate, steps=6)

    assert_frugal(stages.compare(script, 0.1))


@pytest.mark.slow
def test_checkpointed_blocks_have_their_inputs_offloaded(stages):
    class Model(Net):
        def body(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def script(see):
        model = Model(layers=40, width=32)
        train(see, model, data=lambda step: batch(step, 1 << 14), steps=5)

    run = stages.compare(script)
    assert_on_plan(run)
    assert_frugal(run, saving=30 * MIB)
    assert run.stats["stored_bytes"]["activation"] >= 5 * 20 * 2 * MIB


def test_the_weights_that_autocast_caches_move_before_it_ends(stages):
    class Model(Net):
        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(tokens)

    def script(see):
        model = Model(layers=64, width=256)
        train(see, model, torch.optim.SGD(model.parameters()), data=lambda step: batch(step, 1), steps=4)

    run = stages.compare(script)
    assert_on_plan(run)
    assert_frugal(run, saving=60 * MIB)
    assert run.stats["stored_bytes"]["activation"] >= 4 * 24 * MIB  # Of 32 MiB of copies in each step.


@pytest.mark.parametrize("late_length", [pytest.param(3000, marks=pytest.mark.slow), 8192])
def test_shorter_steps_stay_on_the_plan_and_longer_ones_within_the_limit(stages, late_length):
    lengths = [2000, 4096, 1000, 3000, 17, late_length, 4096]

    def script(see):
        train(see, Net(layers=8, width=128), data=lambda step: batch(step, lengths[step]))

    run = stages.compare(script, 0.6)
    assert_within_limit(run)
    assert run.stats["steps_off_plan"] == (late_length > 4096)


def test_a_model_built_on_the_meta_device_and_converted(stages):
    def script(see):
        with torch.device("meta"):
            model = deep()
        model.to_empty(device="cpu")
        model.head.weight = model.embed.weight
        for p in model.parameters():
            nn.init.uniform_(p, -0.05, 0.05)
        model.to(torch.float64).to(torch.float32)
        train(see, model, momentum(model), data=short, steps=5)
        assert model.head.weight is model.embed.weight

    run = stages.compare(script, 0.05)
    assert_on_plan(run)
    assert_frugal(run)


def test_converting_a_mapped_checkpoint_that_another_rank_has_mapped_too(stages):
    path = stages.folder / "weights.pt"

    def script(see):
        weights, model = torch.load(path, mmap=True), nn.ParameterList()
        weights[0][::4096] = 2
        before = status_bytes("RssFile")
        for weight in weights:
            model.append(nn.Parameter(weight.double()))
        see.notes["growth"] = status_bytes("RssFile") - before
        assert weights[0].sum() == MIB + MIB // 4096

    execute(lambda _: torch.save([torch.ones(MIB) for _ in range(16)], path))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as other:
        assert any(other[:: mmap.PAGESIZE // 2 + 1])  # Maps every page.
        assert stages.record(script).notes["growth"] < 24 * MIB  # Of 64.


def test_going_over_the_limit_warns_or_if_strict_raises(stages):
    def script(see):
        hoard = []
        train(see, Net(), after=lambda step: step == 4 and hoard.append(torch.ones(64 * MIB, dtype=torch.uint8)))

    assert stages.compare(script).messages.count("over the limit") == 1
    assert "offplan.Error: memory peaked at" in stages.run(script, strict=True, fails=True).error


def test_activations_that_the_plan_keeps_get_buffers_only_when_the_guard_needs_them(stages):
    def script(see):
        model = Net(layers=8, width=128)
        optimizer = momentum(model)
        for step in range(6):
            loss = model(batch(step, 4096))
            for again in range(2 if step == 4 else 0):
                see.notes[again] = activations()
                loss = loss + model(batch(again, 4096))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        see(model)

    def activations():
        """Whether each is away, the oldest first."""
        buffers = Session.current.ticker.buffers.by_key.values() if Session.current else ()
        return [buffer.away for buffer in buffers if buffer.kind == ACTIVATION]

    run = stages.compare(script, 1.0)
    assert_within_limit(run, saving=100 * MIB)
    assert run.notes[0] == []
    assert run.notes[1][0] and not run.notes[1][-1]
