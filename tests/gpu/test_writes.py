"""No write is lost on a GPU, whichever kernel makes it."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from harness import Stages, execute
from models import Net, batch, train
from offplan import _native, _torch
from offplan._memory import writes
from offplan._torch import operators
from torch import nn

pytestmark = pytest.mark.cuda

RELEASED = Path(__file__).parent / "version-1"
SIDE = 4
# What an argument is tried as, by its type. Shapes and modes are guesses, so most operators work with only some.
NUMBERS = {"int": 1, "SymInt": 1, "float": 0.5, "number": 1, "bool": False, "str": "none", "complex": 1}
FORMS = [
    (dtype, shape)
    for dtype in (torch.float32, torch.int64, torch.bool, torch.complex64)
    for shape in ((SIDE, SIDE), (SIDE,), (1,), (1, 1, SIDE, SIDE))
]
# Their kernels write through const pointers. The sweep must reach at least these.
BLIND = {"_foreach_add_", "_foreach_mul_", "_foreach_lerp_", "_foreach_zero_", "_fused_adam_", "_fused_sgd_"}


def value_for(argument, dtype, shape):
    kind = str(argument.type)
    if argument.name in ("train", "amsgrad"):  # Otherwise dropout does nothing, and Adam wants an empty list.
        return True
    if argument.has_default_value():
        return argument.default_value
    if kind.startswith("Optional"):
        return None
    if "Tensor" in kind:
        tensor = torch.ones(shape, dtype=dtype, device="cuda")
        return [tensor] if kind.startswith("List") else tensor
    return [NUMBERS[kind[5:-1]]] * (argument.N or 1) if kind.startswith("List") else NUMBERS[kind]


def keeps_mark(operator):
    """None if no guess at its arguments works."""
    arguments = operator._schema.arguments
    for dtype, shape in FORMS if "conj" not in operator.name() else FORMS[::-1]:  # A real number is its own conjugate.
        try:
            values = {argument.name: value_for(argument, dtype, shape) for argument in arguments}
            written = [values[argument.name] for argument in arguments if argument.is_write]
            written = [value[0] if isinstance(value, list) else value for value in written if value is not None]
            for tensor in written:
                _torch.watch(tensor.untyped_storage())
            positional = [values.pop(argument.name) for argument in arguments if not argument.kwarg_only]
            operator(*positional, **values)
        except (RuntimeError, KeyError, TypeError, ValueError, IndexError):
            continue
        return any(_torch.is_watched(_torch.storage_key(tensor)) and tensor.numel() for tensor in written)
    return None


def in_place_operators():
    """Other operators with a written argument resize it to the result, and some libraries that they call are absent."""
    for operator, _ in operators.mutating(None, built_in=True):
        name = operator.name().partition(".")[0]
        changes_values = torch.Tag.inplace_view not in operator.tags and name not in {
            *writes.BOOKKEEPING,
            "aten::requires_grad_",
        }
        if operator.namespace == "aten" and name.endswith("_") and changes_values:
            yield operator


def sweep(watched):
    def script(see):
        if watched:
            writes.watcher.start(on_gpu=True)
        verdicts = {operator.name(): keeps_mark(operator) for operator in in_place_operators()}
        see.notes["ran"] = [name for name, verdict in verdicts.items() if verdict is not None]
        see.notes["blind"] = [name for name, verdict in verdicts.items() if verdict]
        see.notes["count"] = len(verdicts)

    return execute(script, gpu={"values": 0, "bool": 1}).notes


def test_every_operator_that_changes_values_in_place_clears_the_mark():
    notes = sweep(watched=True)
    assert not notes["blind"], notes["blind"]
    assert len(notes["ran"]) > 0.8 * notes["count"] > 200


def test_the_sweep_finds_the_list_kernels_when_nothing_watches_them():
    assert {name[len("aten::") :].partition(".")[0] for name in sweep(watched=False)["blind"]} >= BLIND


def test_every_other_operator_with_a_written_argument_is_watched_or_iterated():
    def script(see):
        writes.watcher.start(on_gpu=True)
        unwatched = [op for op, _ in operators.mutating(None, True) if op.name() not in writes.watcher.watches]
        outs = [op for op in unwatched if op.namespace == "aten" and not op.name().partition(".")[0].endswith("_")]
        pointwise = [op for op in outs if torch.Tag.pointwise in op.tags]
        see.notes["blind"] = [op.name() for op in pointwise if keeps_mark(op)]
        rest = [op for op in outs if op not in pointwise and not operators.is_composite(op)]
        see.notes["rest"] = {op.name().partition(".")[0] for op in rest} - writes.ITERATED - writes.BOOKKEEPING
        see.notes["tried"] = len(pointwise)

    notes = execute(script, gpu={"values": 0, "bool": 1}).notes
    assert notes["tried"] > 100
    assert (notes["blind"], notes["rest"]) == ([], set())


def scale_unseen(tensor):
    """As a kernel that no schema describes, and that was given a const pointer."""
    address, _, size = _native.peek(_torch.storage_key(tensor))
    storage = torch.UntypedStorage(0, device="cuda")
    _native.repoint(_torch.key_of(storage), address, size)
    with torch._C._DisableTorchDispatch():
        _torch.view(storage, like=tensor).mul_(0.99)


def optimizing(make, before=None):
    def script(see):
        model = Net().cuda()
        train(see, model, make(model.parameters()), lambda step: batch(step).cuda(), before and before(model))

    return script


def clipping(model):
    return lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def averaging(model):
    def pull(_):
        with torch.no_grad():
            torch._foreach_lerp_([model.embed.weight], [model.head.weight], 0.1)

    return pull


def custom_operator(model):
    torch.library.custom_op(
        "offplan_test::scale", scale_unseen, mutates_args=["tensor"], schema="(Tensor(a!) tensor) -> ()"
    )
    return lambda step: step > 3 and torch.ops.offplan_test.scale(model.embed.weight.detach())


SCRIPTS = {
    "foreach": optimizing(torch.optim.AdamW),
    "fused": optimizing(lambda parameters: torch.optim.AdamW(parameters, fused=True)),
    "clipped": optimizing(lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9), clipping),
    "list kernel between steps": optimizing(torch.optim.AdamW, averaging),
    "custom operator that the recording missed": optimizing(torch.optim.AdamW, custom_operator),
}


@pytest.mark.any_version
@pytest.mark.parametrize("name", SCRIPTS)
def test_training_is_exact_and_writes_its_state_back(folder, name):
    unforeseen = "missed" in name  # Such a write may overtake a fetch, which is then made again.
    stats = Stages(folder, overtaking=int(unforeseen)).compare(SCRIPTS[name]).stats
    assert stats["stored_bytes"]["state"] >= stats["fetched_bytes"]["state"] > 0


class Decaying(nn.Linear):
    def forward(self, x):
        scale_unseen(self.weight)
        return super().forward(x)


def test_a_recording_learns_a_write_that_nothing_declares(folder):
    def script(see):
        model = Net()
        model.head = Decaying(128, 256, bias=False).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.cuda().blocks.parameters())
        train(see, model, optimizer, lambda step: batch(step).cuda())

    stages = Stages(folder)
    stages.compare(script)
    learnt = "SELECT count(*) FROM uses JOIN buffers ON id = buffer WHERE name = 'head.weight' AND writes"
    assert stages.query(learnt) == [(1,)]


@pytest.mark.any_version
def test_auto_learns_such_a_write_in_a_late_pass_of_a_weight_that_has_room(folder):
    def script(see):
        model = Net()
        model.head.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.blocks.parameters())
        for step, part in itertools.product(range(3), range(4)):
            hook = (lambda head, _: scale_unseen(head.weight)) if step and part == 3 else lambda *_: None
            with model.head.register_forward_pre_hook(hook):
                model(batch(step)).backward()
            if part == 3:
                optimizer.step()
        see(model)

    stages = Stages(folder)
    assert stages.auto(script, "10GiB", profile=str(stages.profile)).seen == stages.execute(script).seen
    learnt = "SELECT count(*) FROM uses JOIN buffers ON id = buffer WHERE name = 'head.weight' AND writes"
    assert stages.query(learnt) != [(0,)]


@pytest.mark.any_version
@pytest.mark.parametrize("plan_is", ["released", "made from the released profile"])
def test_files_that_lack_the_updates_stores_train_correctly(folder, plan_is):
    stages, script = Stages(folder), SCRIPTS["foreach"]
    shutil.copy(RELEASED / "net.db", stages.profile)
    shutil.copy(RELEASED / "net.plan", stages.plan)
    assert stages.query("SELECT sum(writes) FROM uses JOIN buffers ON id = buffer WHERE kind = 'state'") == [(0,)]
    if plan_is != "released":
        stages.generate()
    planned = stages.run(script)
    assert planned.seen == stages.execute(script).seen
    assert planned.stats["fetched_bytes"]["state"] > 0
