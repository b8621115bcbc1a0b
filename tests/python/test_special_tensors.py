"""Compiled code, tensor subclasses, sparse tensors and CUDA graphs: what can move does, and the rest is named."""

import io

import pytest
import torch
import torch._inductor.compile_fx  # Once, instead of in every run.
import torch.nn.functional as F
from harness import assert_on_plan, execute
from models import Net, train
from offplan import _torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing


@pytest.mark.parametrize("how", ["whole", "wrapped blocks", "blocks in place", "function"])
def test_compiled_code_stays_compiled_and_compiles_once(stages, how):
    def script(see):
        counts = see.notes["counts"] = {"compiled": 0, "ran": 0}

        def backend(graph, inputs):
            counts["compiled"] += 1
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

            def run(*args):
                counts["ran"] += 1
                return compiled(*args)

            return run

        model = Net(width=256)
        if how == "whole":
            model = torch.compile(model, backend=backend, fullgraph=True)
        elif how == "wrapped blocks":
            model.blocks = nn.ModuleList(torch.compile(block, backend=backend) for block in model.blocks)
        elif how == "blocks in place":
            for block in model.blocks:
                block.compile(backend=backend)
        else:
            model.body = torch.compile(model.body, backend=backend)
        train(see, model, before=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        see(counts)

    run = stages.compare(script)
    assert_on_plan(run)
    assert run.notes["counts"] == {"compiled": 1, "ran": 21 if "blocks" in how else 7}
    if "blocks" in how:
        assert all(run.stats["stored_bytes"][kind] for kind in ("parameter", "gradient", "state"))
        # The smallest limit is set by the clipping, and may leave room for every activation.
        stages.generate("1000%", "--policy", "activations", "--set", "min_size=64KiB")
        forced = stages.run(script)
        assert forced.seen == run.seen and forced.stats["stored_bytes"]["activation"] > 0
        assert_on_plan(forced)


class Quantised(torch.Tensor):
    """A wrapper subclass in the manner of torchao's."""

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype)

    def __init__(self, values, scale):
        self.values_, self.scale = values, scale

    def __tensor_flatten__(self):
        return ["values_", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantised(inner["values_"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return return_and_correct_aliasing(func, args, {}, type(args[0])(args[0].values_, args[0].scale))
        return func(*(a.values_ * a.scale if isinstance(a, cls) else a for a in args), **(kwargs or {}))


class Tagged(nn.Parameter):
    """A subclass with a storage of its own, in the manner of bitsandbytes'."""


class Frozen(nn.Module):
    def __init__(self, weight, product=F.linear):
        super().__init__()
        self.weight, self.product = weight, product

    def forward(self, x):
        return x + self.product(x, self.weight)


def test_subclasses_move_and_sparse_weights_are_named(stages):
    def script(see):
        model = Net(width=512, layers=1)
        quantised = Quantised(torch.randint(-9, 9, (512, 512), dtype=torch.int8), torch.tensor(0.01))
        model.blocks.append(Frozen(nn.Parameter(quantised, False), lambda x, weight: x @ (weight * 1)))
        model.blocks.append(Frozen(Tagged(torch.randn(512, 512) / 30)))
        model.blocks.append(Frozen(nn.Parameter(torch.eye(512).to_sparse(), False), lambda x, w: (w @ x.t()).t()))
        optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
        train(lambda value, *_: see(model.head if isinstance(value, nn.Module) else value), model, optimizer)

    run = stages.compare(script)
    moved = [line for line in stages.plan.read_text().splitlines() if '"kind": "parameter"' in line and "tier" in line]
    for name in ("blocks.1.weight/values_", "blocks.2.weight"):
        assert any(f'"{name}"' in line for line in moved)
    assert list(run.stats["left_in_place_bytes"]) == ["sparse"]
    assert "parameters stay in place: they are sparse" in run.messages


def test_after_a_graph_capture_only_activations_move(stages, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: None)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda _: None)

    def script(see):
        model, addresses = Net(width=256), set()

        def capture(step):
            if step == 4:
                torch.cuda.CUDAGraph.capture_begin(None)
                model(torch.arange(8))
                torch.cuda.CUDAGraph.capture_end(None)
            if step >= 4:
                addresses.add(tuple(p.data_ptr() for p in model.parameters()))

        train(see, model, before=capture, after=lambda step: capture(step) if step > 4 else None)
        see(len(addresses))

    assert "captures a CUDA graph" in stages.compare(script).messages


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_modules(stages):
    def script(see):
        model, file = Net(width=256), io.BytesIO()
        torch.jit.save(torch.jit.trace(model.blocks[0], torch.ones(4, 256)), file)
        model.blocks[0] = torch.jit.load(io.BytesIO(file.getvalue()))
        train(see, model)

    stages.compare(script)


def test_a_compiled_function_transform(stages):
    def script(see):
        slope = torch.compile(torch.func.grad(lambda x: x.sin().sum()), backend="eager")
        train(see, Net(), after=lambda step: step >= 4 and see(slope(torch.ones(3))))

    stages.compare(script)


RESIZES = {
    "storage": lambda tensor: tensor.untyped_storage().resize_(8000),
    "tensor": lambda tensor: tensor.resize_(2000),
    "out": lambda tensor: torch.ones(2000, out=tensor.resize_(0)),
    "set": lambda tensor: torch.empty(0).set_(tensor.untyped_storage(), 0, (2000,), (1,)),
}


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("watch_again", [False, True])
def test_a_watched_storage_can_be_resized_and_written(resize, watch_again):
    def script(see):
        _torch.probe()
        tensor = torch.ones(800)
        _torch.watch(tensor.untyped_storage())
        RESIZES[resize](tensor)
        if watch_again:
            _torch.watch(tensor.untyped_storage())
        see.notes["sum"] = tensor[:800].mul_(2).sum().item()
        see.notes["watched"] = _torch.is_watched(_torch.storage_key(tensor))

    assert execute(script).notes == {"sum": 1600, "watched": False}
