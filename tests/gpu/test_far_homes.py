"""Weights and gradients at homes that no kernel can reach: on the disk, or in memory that could not be pinned."""

import copy
import ctypes
import io
import os
import signal
import threading

import mock_gpu
import pytest
import safetensors.torch
import torch
from harness import MIB, TRANSFERS_ONLY, Stages, assert_on_plan
from models import Net, batch, train
from offplan import _native, _torch
from offplan._memory import lender
from torch import nn

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

ON_DISK = (*TRANSFERS_ONLY, "--host-limit", "0")
FIRST_STRAY_STEP = 3  # A recording has ended by then.


def crowd(*_):
    """Makes this the step's fullest moment, so that under the smallest limit all that is idle is away."""
    torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")


def is_far(tensor):
    return bool(_native.peek(_torch.storage_key(tensor))[0] & _native.FAR_BIT)


def training(between=None, before=None):
    """`between` comes after an update, and `before` after backward. Both get the model, in steps not recorded."""

    def script(see):
        def when(function):
            def call(step):
                crowd()
                if function is not None and step >= FIRST_STRAY_STEP:
                    tensors = [t for p in model.parameters() for t in (p, p.grad) if t is not None]
                    see.notes["far"] = sum(map(is_far, tensors))
                    function(see, model)

            return call

        lender.PIECE_BYTES = 48 << 10  # So that a weight takes several.
        model = Net()
        train(see, model, before=when(before), after=when(between), steps=5)

    return script


@pytest.fixture(scope="module")
def stages(folder):
    stages = Stages(folder)
    stages.record(training(), steps=1)
    stages.generate("min", *ON_DISK)
    return stages


def compare(stages, script):
    planned = stages.run(script)
    assert planned.seen == stages.execute(script).seen
    assert planned.notes.get("far", 1) > 0
    return planned


def test_a_plan_with_no_pinned_homes_is_exact_and_lends_nothing_in_its_steps(stages):
    def note_loans(see, _):
        see.notes.setdefault("lent", []).append(lender.lender.lent_bytes)

    planned = compare(stages, training(note_loans))
    assert_on_plan(planned)
    assert planned.stats["host_bytes"] == 0
    assert min(planned.stats["fetched_bytes"][kind] for kind in ("parameter", "gradient")) > 0
    assert len(set(planned.notes["lent"])) == 1


def reads(see, model):
    weight = model.blocks[0].up.weight
    see(weight.t()[3:9].sum(0), weight[5, 7].item(), repr(weight), weight[2].tolist())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True):
        see([parameter.norm() for parameter in model.blocks[0].parameters()])
    see(
        weight.new_empty(0).set_(weight.detach()),
        torch.cat([block.down.weight for block in model.blocks]),
        copy.deepcopy(model),
    )
    with torch.inference_mode():
        see(nn.functional.linear(weight, weight), weight.to("cpu", torch.float16))
    heads = weight.detach().view(1, 4, 64, 128)
    see(nn.functional.scaled_dot_product_attention(heads, heads, heads))
    torch.save(model.state_dict(), file := io.BytesIO())
    see(torch.load(io.BytesIO(file.getvalue())))
    torch.save(model.state_dict(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    see(torch.load(io.BytesIO(file.getvalue()), weights_only=False), safetensors.torch.save(model.state_dict()))


def writes(see, model):
    with torch.no_grad():
        model.blocks[0].up.weight.data[3].mul_(2)
        torch._foreach_mul_([block.down.weight for block in model.blocks], 0.5)
        torch.add(model.blocks[1].up.weight, 1, out=model.blocks[2].up.weight)
        model.head.weight.untyped_storage().copy_(model.embed.weight.untyped_storage())
    model.blocks[1].load_state_dict({key: value.cpu() / 3 for key, value in model.blocks[0].state_dict().items()})


def touches_gradients(see, model):
    def on_another_thread():
        see(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        model.head.weight.grad.view(-1)[::3].zero_()

    (thread := threading.Thread(target=on_another_thread)).start()
    thread.join()


def keeps_addresses(see, model):
    up, down = model.blocks[0].up.weight, model.blocks[0].down.weight
    assert not up.data_ptr() & _native.FAR_BIT
    torch.from_dlpack(down.detach()).mul_(0.5)
    model.head.weight.untyped_storage().resize_(MIB)


@pytest.mark.parametrize(
    "habit", [{"between": reads}, {"between": writes}, {"before": touches_gradients}, {"between": keeps_addresses}],
    ids=["reads", "writes", "gradients", "addresses"],
)  # fmt: skip
def test_an_access_that_the_plan_does_not_foresee_is_exact(stages, habit):
    assert compare(stages, training(**habit)).stats["lent_bytes"] > 0


def test_saving_a_checkpoint_leaves_the_weights_away(stages):
    def save(see, model):
        torch.save(model.state_dict(), io.BytesIO())
        (thread := threading.Thread(target=safetensors.torch.save, args=[model.state_dict()])).start()
        thread.join()
        see.notes["after"] = sum(map(is_far, model.parameters()))

    planned = compare(stages, training(save))
    assert planned.notes["after"] == planned.notes["far"]


def test_a_thread_that_reads_beside_the_steps_sees_frozen_weights_whole(tmp_path):
    def script(see):
        model, stop, sums = Net(), threading.Event(), set()
        frozen = model.blocks[1].requires_grad_(False).up.weight

        def read():
            while not stop.wait(0.002):
                sums.add(frozen.sum().item())

        (thread := threading.Thread(target=read, daemon=True)).start()
        train(
            see,
            model,
            torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1),
            after=crowd,
            steps=5,
        )
        stop.set()
        thread.join()
        see(sorted(sums))

    stages = Stages(tmp_path)
    stages.record(script, steps=1)
    stages.generate("min", *ON_DISK)
    assert compare(stages, script).stats["lent_bytes"] > 0


def test_a_recipe_keeps_the_values_of_a_source_that_is_overwritten_at_its_home(tmp_path):
    def script(see):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            loss = model(batch(step))
            crowd()
            if step >= FIRST_STRAY_STEP:
                weight = model.blocks[0].up.weight
                see.notes["far"] = is_far(weight)
                weight.data.mul_(2)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        see(model)

    stages = Stages(tmp_path)
    stages.record(script, steps=1)
    stages.generate("min", "--policy", "recompute", "--set", "grain=all", "--host-limit", "0")
    assert compare(stages, script).stats["recomputed_bytes"] > 0


def test_code_outside_the_dispatcher_gets_an_error_that_names_the_cause(stages):
    def ask(see, model):
        weight = next(filter(is_far, model.parameters()))
        torch._C._data_address(weight)

    assert "outside PyTorch's dispatcher" in stages.run(training(ask), fails=True).error


def test_a_loan_that_finds_no_memory_raises_and_loses_nothing(stages):
    def starve(see, model):
        weight = model.blocks[0].up.weight
        if is_far(weight):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="no room"):
                patch.setattr(lender.Loan, "pieces", lambda *_: (_ for _ in ()).throw(error))
                weight.data.zero_()

    error = torch.OutOfMemoryError("no room")
    compare(stages, training(starve))


def test_an_interrupt_during_a_loan_reaches_the_script_after_the_write(stages):
    def interrupt(see, model):
        weight, copy_far = model.blocks[0].up.weight, _native.copy_far

        def once(*arguments):
            _native.copy_far = copy_far
            os.kill(os.getpid(), signal.SIGINT)
            copy_far(*arguments)

        if not is_far(weight):
            return weight.data.mul_(2)
        _native.copy_far = once
        with pytest.raises(KeyboardInterrupt):
            weight.data.mul_(2)
            ctypes.CDLL(None).usleep(1000)
            see("not interrupted")

    compare(stages, training(interrupt))


@pytest.mark.parametrize("takes_address", [False, True])
def test_a_signal_handler_may_write_at_any_point_of_a_loan(stages, takes_address):
    def read(see, model):
        weight, copy_far = model.blocks[0].up.weight.data, _native.copy_far
        piece_count = -(-weight.nbytes // lender.PIECE_BYTES)
        # The last piece to come in, in one step, and the last to be compared in the other.
        copies_left = piece_count * see.notes.setdefault("rounds", [1, 2]).pop()

        def handle(*_):
            weight.add_(1)
            if takes_address:
                weight.data_ptr()

        def counting(*arguments):
            nonlocal copies_left
            copy_far(*arguments)
            copies_left -= 1
            if copies_left == 0:
                signal.raise_signal(signal.SIGUSR1)

        old = signal.signal(signal.SIGUSR1, handle)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_native, "copy_far", counting)
            weight.sum()
        if copies_left > 0:  # There was no loan.
            handle()
        signal.signal(signal.SIGUSR1, old)

    compare(stages, training(read))


def test_weights_go_to_pageable_memory_where_pinning_is_refused(tmp_path):
    def script(see):
        mock_gpu.fail("cuMemHostRegister", mock_gpu.OUT_OF_MEMORY, times=-1)
        training(writes)(see)

    stages = Stages(tmp_path)
    stages.record(script, steps=1)
    stages.generate("min")
    planned = compare(stages, script)
    assert planned.stats["releases_refused"] == 0
    assert "refused to pin" in planned.messages
    assert planned.stats["disk_bytes"] == 0


@pytest.mark.parametrize(
    "stray",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: [p.data_ptr() for p in model.parameters()],
    ],
    ids=["clipping", "addresses"],
)
def test_a_full_card_survives_a_line_that_wants_every_weight_at_once(stages, tmp_path, stray):
    def script(see, strays=True):
        model = Net(32, 512)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        train(
            lambda *_: None,
            model,
            optimizer,
            lambda step: batch(step, 2),
            lambda step: strays and step == 1 and stray(model),
            steps=4,
        )

    timed = Stages(stages.folder / tmp_path.name, values=0, bool=1)
    timed.folder.mkdir()
    timed.record(lambda see: script(see, False), steps=1)
    limit = timed.generate("min", *ON_DISK)["limit_bytes"]
    assert timed.run(script, gpu={"gib": (limit + 2 * MIB) / 2**30}).stats["lent_bytes"] > 64 * MIB
