"""What only reads a tensor leaves its mark, twins part in order, and replays stay on the thread at hand."""

import threading

import mock_gpu
import mock_triton
import pytest
import torch
import torch.nn.functional as F
from harness import Stages, execute
from models import Net, batch, train
from offplan import _native, _torch
from offplan._memory import reads
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.cuda


def marked(*tensors):
    for tensor in tensors:
        _torch.watch(tensor.untyped_storage())
    return tensors


def marks(tensors):
    return [_torch.is_watched(_torch.storage_key(tensor)) for tensor in tensors]


def test_a_mark_keeps_the_address_and_the_device():
    def script(_):
        (tensor,) = marked(torch.ones(1 << 14, device="cuda"))
        key, copied = _torch.storage_key(tensor), mock_gpu.stats()["on_device_bytes"]
        address = _native.peek(key)[0]
        assert marks([tensor]) == [True] and tensor.untyped_storage().device == tensor.device
        tensor.add_(1)
        assert _native.peek(key)[:2] == (address, address) and mock_gpu.stats()["on_device_bytes"] == copied

    execute(script)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_attention_leaves_the_marks_of_its_inputs(backend):
    def script(see, spared=True):
        if spared:
            reads.spare_marks()
        inputs = [torch.randn(2, 2, 64, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
        with sdpa_kernel(backend):
            (output,) = marked(F.scaled_dot_product_attention(*marked(*inputs), is_causal=True, dropout_p=0.1))
        gradients = torch.autograd.grad(output, inputs, torch.ones_like(output))
        see.notes["marks"] = marks([*inputs, output])
        see(output, gradients)

    ours, plain = execute(script), execute(lambda see: script(see, spared=False))
    assert ours.seen == plain.seen
    assert ours.notes["marks"] == [True] * 4
    assert backend != SDPBackend.FLASH_ATTENTION or not any(plain.notes["marks"][:3])


def test_aliases_keep_what_tensors_have_in_common():
    def script(_):
        whole, other = torch.ones(4, 64, device="cuda"), torch.ones(64, device="cuda")
        (row,) = marked(whole[1])
        first, second, third, same = reads.unmarked([whole, whole, row, other])
        assert first is second and same is other and third.untyped_storage() is first.untyped_storage()
        assert third.data_ptr() == first.data_ptr() + 256 and marks([whole, first]) == [True, False]

    execute(script)


def test_state_that_autograd_has_saved_stays_on_the_gpu(folder):
    def script(see):
        model = Net().cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(6):
            importance = optimizer.state[model.head.weight].get("exp_avg_sq")
            penalty = 0 if importance is None else (importance.detach() * model.head.weight**2).sum()
            (model(batch(step).cuda()) + penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
        see(model, optimizer)

    stages = Stages(folder)
    stages.record(script)
    stages.generate("min", "--host-limit", "2MiB")
    planned = stages.run(script)
    assert planned.stats["disk_bytes"] > 0
    assert planned.seen == stages.execute(script).seen


def test_a_twin_is_parted_on_the_stream_of_the_write():
    def script(_):
        _native.part_twins_in_order()
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.full((1 << 16,), 2.0, device="cuda")
            twin = _torch.twin(tensor.untyped_storage())
            tensor.add_(1)
            assert (tensor.mean(), _torch.view(twin, like=tensor).mean()) == (3, 2)

    execute(script)


def test_replays_start_no_thread_and_leave_autograds_order_alone(folder):
    def script(see):
        model = Net().cuda()
        numbers = []
        model.embed.weight.register_hook(lambda _: numbers.append(_torch.forward_node()))
        train(see, model, data=lambda step: batch(step).cuda())
        see(numbers, [thread.name for thread in threading.enumerate() if "Dummy" not in thread.name])

    stages = Stages(folder)
    stages.record(script)
    planned = stages.recompute(script)
    assert planned.stats["recomputed_bytes"] > 0
    assert planned.seen == stages.execute(script).seen


def test_triton_clears_only_the_marks_of_what_it_may_write(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def script(see):
        import triton_kernels as kernels

        reads.spare_marks()
        mock_triton.compile_only()
        for name, (kernel, extra) in kernels.CASES.items():
            tensors = marked(*(torch.ones(256, device="cuda") for _ in range(3)))
            kernel[(1,)](tensors[0], tensors[1], c=tensors[2], **extra)
            see.notes[name] = marks(tensors)
        shared, other = marked(torch.ones(512, device="cuda"), torch.ones(256, device="cuda"))
        kernels.add[(1,)](shared[:256], other, shared[256:], SIZE=256)
        see.notes["shared"] = marks([shared, other])

    assert execute(script).notes == {
        "by descriptors": [True, False, True],
        "hooked": [False, False, False],
        "add": [True, True, False],
        "loop": [True, True, False],
        "written in a loop": [False, True, True],
        "atomic": [True, False, True],
        "either": [True, False, False],
        "as a number": [False, True, False],
        "shared": [False, True],
    }
