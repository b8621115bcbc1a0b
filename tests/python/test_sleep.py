"""offplan.sleep and offplan.wake with no plan."""

import copy
import gc
import io
import os
import threading
import time

import offplan
import pytest
import torch
from harness import DEVICE, MIB, digest, execute, status_bytes
from models import Net, batch, train
from sleeping import asleep, built, cached_spill_bytes, groups, spill_bytes, step
from torch import nn

pytestmark = pytest.mark.any_device


def test_training_between_sleeps_is_exact():
    def script(see, sleep=offplan.sleep, wake=offplan.wake):
        model, optimizer = built(tied=True)

        def nap(number):
            sleep(model, optimizer, wait=number % 2 == 0)
            with torch.no_grad():
                see(model(batch(number)), model)
            wake(model, optimizer, wait=number % 3 == 0)

        nap(0)
        train(see, model, optimizer, before=nap, after=nap, steps=4)
        assert model.head.weight is model.embed.weight

    def ignore(*_, **__):
        pass

    assert execute(script).seen == execute(lambda see: script(see, ignore, ignore)).seen


@pytest.mark.cpu_only
def test_memory_and_page_cache_are_returned():
    def script(_):
        step(*(first := built()))
        offplan.sleep(*first)  # What that imports and starts stays.
        model, optimizer = built(width=768)
        step(model, optimizer)
        size = sum(tensor.nbytes for group in groups(model, optimizer) for tensor in group)
        for _ in range(2):  # The second time the blocks are the heap's.
            awake = status_bytes("VmRSS")
            move = offplan.sleep(model, optimizer)
            assert move.left_bytes < 0.02 * size < 0.98 * size < move.copied_bytes <= size
            assert awake - status_bytes("VmRSS") - cached_spill_bytes() > 0.98 * size - 4 * MIB
            offplan.wake(model, optimizer)
            step(model, optimizer)
        offplan.sleep(model, optimizer)
        digest(model)
        for _ in range(100):  # Pages that the kernel is still reading ahead cannot be dropped yet.
            offplan.sleep(model, optimizer)
            if cached_spill_bytes() == 0:
                return
            time.sleep(0.05)
        pytest.fail("pages of the spill file stay in the page cache")

    execute(script)


def test_each_part_is_selectable():
    def script(_):
        model, optimizer = built()
        step(model, optimizer)
        names = ("weights", "gradients", "state")
        for index, name in enumerate(names):
            only = {other: other == name for other in names}
            offplan.sleep(model, optimizer, **only)
            assert list(map(asleep, groups(model, optimizer))) == list(only.values())
            offplan.sleep(model, optimizer)
            offplan.wake(model, optimizer, **only)
            assert list(map(asleep, groups(model, optimizer))) == [other != index for other in range(3)]
            offplan.wake(model, optimizer)
        offplan.sleep(optimizer=optimizer)
        assert list(map(asleep, groups(model, optimizer))) == [False, False, True]

    execute(script)


def test_calls_repeat_reuse_the_arena_and_skip_what_is_unchanged():
    def script(_):
        model, optimizer = built()
        assert offplan.wake(model, optimizer).copied_bytes == 0
        model.embed.requires_grad_(False)
        step(model, optimizer)
        first, arena = offplan.sleep(model, optimizer).copied_bytes, spill_bytes()
        assert offplan.sleep(model, optimizer).copied_bytes == 0
        assert offplan.wake(model, optimizer).copied_bytes == first
        assert offplan.wake(model, optimizer).copied_bytes == 0
        model.head.weight.data[3, 3] = 1
        assert offplan.sleep(model, optimizer).copied_bytes == model.head.weight.nbytes
        for _ in range(3):
            offplan.wake(model, optimizer)
            step(model, optimizer)
            assert offplan.sleep(model, optimizer).copied_bytes == first - model.embed.weight.nbytes
        del model, optimizer
        gc.collect()
        offplan.sleep(*(another := built()))
        assert asleep(another[0].parameters())
        assert spill_bytes() == arena

    execute(script)


def test_no_write_is_lost():
    def script(_):
        model, optimizer = built()
        step(model, optimizer)
        tensors = [tensor for group in groups(model, optimizer) for tensor in group]
        aliases, expected = [tensor.detach()[1:] for tensor in tensors], [tensor.detach().clone() for tensor in tensors]

        def write():
            for alias, reference in zip(aliases, expected, strict=True):
                alias.data.add_(1), reference[1:].add_(1)

        for call in (offplan.sleep, offplan.wake, offplan.sleep, offplan.wake):
            move = call(model, optimizer, wait=False)
            write()
            move.wait()
            assert asleep(tensors) == (call is offplan.sleep)
            assert all(map(torch.equal, tensors, expected))
            write()

    execute(script, gpu={"overtaking": 1})


def test_an_unfinished_move_can_be_undone():
    def script(_):
        model, optimizer = built()
        before, sleep = digest(model), offplan.sleep(model, optimizer, wait=False)
        assert "under way" in repr(sleep)
        offplan.wake(model, optimizer)
        sleep.wait()
        assert not asleep(model.parameters()) and sleep.left_bytes < 0.02 * sleep.copied_bytes
        offplan.sleep(model)
        wake = offplan.wake(model, wait=False)
        offplan.sleep(model)
        wake.wait()
        assert asleep(model.parameters()) and digest(model) == before

    execute(script)


def test_a_pass_and_an_update_end_a_wake_that_nobody_waits_for():
    def script(_):
        model, optimizer = built()
        step(model, optimizer)
        offplan.sleep(model, optimizer)
        offplan.wake(model, optimizer, wait=False)
        nn.Identity()(None)
        assert asleep(model.parameters())
        model(batch(0)).backward()
        assert list(map(asleep, groups(model, optimizer))) == [False, False, True]
        optimizer.step()
        assert not asleep(groups(model, optimizer)[2])
        assert not nn.modules.module._global_forward_pre_hooks

    execute(script)


def test_what_a_script_does_to_a_sleeping_model():
    def script(see, sleep=offplan.sleep, wake=offplan.wake):
        model, optimizer = built()
        model.register_buffer("table", torch.randn(4096, device=DEVICE))
        step(model, optimizer)
        sleep(model, optimizer)
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        see(copy.deepcopy(model))
        step(model, optimizer)
        model.blocks[0].up.weight.data = model.blocks[0].up.weight.data * 2
        model.blocks[1].up.weight.share_memory_()
        model.table.resize_(8192)[4096:] = 1
        see(model, optimizer)
        file.seek(0)
        optimizer.load_state_dict(torch.load(file)[1])
        for call in (wake, sleep, wake):
            call(model, optimizer)
        train(see, model, optimizer, steps=1)

    run = execute(script)
    assert run.seen == execute(lambda see: script(see, *[lambda *_: None] * 2)).seen
    assert ("cannot sleep: they are in memory that is shared" in run.messages) == (DEVICE == "cpu")


@pytest.mark.cpu_only
def test_an_export_holds_its_tensor_in_place():
    def script(_):
        model, _ = built()
        first, second, third = (block.up.weight for block in model.blocks)
        early = first.detach().numpy()
        second.detach().numpy()
        assert offplan.sleep(model).left_bytes >= first.nbytes
        assert [asleep([weight]) for weight in (first, second, third)] == [False, True, True]
        late = torch.from_dlpack(third.detach())
        assert offplan.wake(model).left_bytes == third.nbytes
        early[0, 0] = late[0, 0] = 7
        del early, late
        assert offplan.wake(model).left_bytes == 0
        assert first[0, 0] == third[0, 0] == 7 and not asleep([third])
        offplan.sleep(model)
        assert asleep(model.parameters())

    execute(script)


@pytest.mark.cpu_only
def test_weights_from_a_file_sparse_gradients_and_busy_threads(tmp_path):
    def script(_):
        torch.save(Net().state_dict(), tmp_path / "net.pt")
        model = Net()
        model.load_state_dict(torch.load(tmp_path / "net.pt", mmap=True), assign=True)
        model.embed.sparse = True
        model(batch(0)).backward()
        weights, before = model.state_dict(), digest([model, model.embed.weight.grad])
        (lock := threading.Lock()).acquire()
        threading.Thread(target=lambda: lock.acquire(), daemon=True).start()
        for call in (offplan.sleep, offplan.wake):
            call(model)
            assert asleep([*weights.values(), model.embed.weight.grad._values()]) == (call is offplan.sleep)
            assert digest([model, model.embed.weight.grad]) == before

    execute(script)


@pytest.mark.cpu_only
def test_a_forked_child_can_sleep_too():
    def script(_):
        model, _ = built()
        before = digest(model)
        offplan.sleep(model)
        offplan.wake(model)
        if (pid := os.fork()) == 0:
            model.head.weight.data.zero_()
            os._exit(offplan.sleep(model).copied_bytes == 0)
        assert os.waitpid(pid, 0)[1] == 0
        offplan.sleep(model)
        assert digest(model) == before

    execute(script)


@pytest.mark.cpu_only
def test_wrong_calls_are_named_and_change_nothing(stages):
    def script(_):
        model, optimizer = built()
        before = digest(model)
        with pytest.raises(TypeError, match="in that order"):
            offplan.sleep(optimizer, model)
        with pytest.raises(TypeError, match="need a model"):
            offplan.wake()
        with pytest.raises(offplan.Error, match="missing"):
            offplan.sleep(model, spill_dir=stages.folder / "missing")
        offplan.sleep(model, spill_dir=stages.folder)
        with pytest.raises(offplan.Error, match="wake it first"):
            offplan.sleep(model, spill_dir="/var/tmp")
        assert asleep(model.parameters()) and digest(model) == before
        assert offplan.sleep(Net().to("meta")).copied_bytes == offplan.sleep(nn.LazyLinear(4)).copied_bytes == 0

    execute(script)
