"""What a generated script does besides training. An action gets the loop and its event, and runs without gradients."""

import copy
import ctypes
import gc
import inspect
import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import DEVICE, digest, placed
from models import batch
from networks import BLOCKS


class Mishap(Exception):
    """The script's own failure, which it catches."""


def over_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def at_address(tensor):
    """As an extension keeps one: nothing but a number leads to the memory."""
    memory = (ctypes.c_char * tensor.untyped_storage().nbytes()).from_address(tensor.untyped_storage().data_ptr())
    memory.owner = tensor.untyped_storage()
    values = torch.frombuffer(memory, dtype=tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


ALIASES = {
    "itself": lambda tensor: tensor,
    ".data": lambda tensor: tensor.data,
    "detach()": lambda tensor: tensor.detach(),
    "a slice": lambda tensor: tensor.data[1::2],
    "its storage": over_storage,
    "NumPy": lambda tensor: tensor.detach().numpy(),
    "DLPack": lambda tensor: torch.from_dlpack(tensor.detach()),
    "its address": at_address,
}
TARGETS = {
    "weights": lambda loop: list(loop.model.parameters()),
    "gradients": lambda loop: [p.grad for p in loop.model.parameters() if p.grad is not None],
    "state": lambda loop: [v for o in loop.optimizers for state in o.state.values() for v in state.values()],
    "activations": lambda loop: loop.activations,
}


def targets(loop, event):
    matrices = [tensor for tensor in TARGETS[event.target](loop) if tensor.dim() > 1]
    return matrices[event.number % event.stride :: event.stride]


def aliases(loop, event):
    """Those of an event that keeps them are made once, and outlive what they alias."""
    found = loop.kept.get(event) or [ALIASES[event.alias](tensor) for tensor in targets(loop, event)]
    if event.keeps:
        loop.kept[event] = found
    return found


def read(loop, event):
    loop.see([torch.as_tensor(alias) for alias in aliases(loop, event)])


def write(loop, event):
    for alias in aliases(loop, event):
        alias *= 0.9375


def replace(loop, event):
    for tensor in targets(loop, event):
        tensor.data = tensor.data * 0.9375


def grow_storages(loop, event):
    """Not beside a kept address, which that would leave dangling in a plain run too."""
    keeps_addresses = any(other.alias == "its address" for other in loop.scenario.events)
    for storage in (tensor.untyped_storage() for tensor in targets(loop, event)):
        if storage.resizable() and not keeps_addresses:
            storage.resize_(storage.nbytes() + 64)


def in_forked_child(loop, event):
    """The child reads at the end of the next step, and finds what was there at the fork. Its writes are its own."""
    (source, sink), (awaited, go) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(go)
            os.read(awaited, 1)
            found = digest(targets(loop, event))
            for tensor in targets(loop, event):
                tensor.data.zero_()
            os.write(sink, repr(found).encode())
        finally:
            os._exit(0)
    os.close(sink)
    os.close(awaited)

    def finish():
        os.write(go, b"!")
        os.close(go)
        with open(source) as answer:
            loop.see(answer.read(), os.waitpid(pid, 0)[1])

    loop.later.append((loop.step + 1, finish))


def read_on_a_thread(loop, event):
    """A pool copies frozen tensors, which move like any others, until the end of the step."""
    frozen = loop.kept.setdefault("frozen", placed(torch.nn.Linear(300, 300)).requires_grad_(False))
    loop.see(frozen(torch.ones(event.number + 1, 300, device=DEVICE)))
    pool = ThreadPoolExecutor(1)
    copies = pool.map(torch.sum, [frozen.weight, *frozen.state_dict().values()] * 200)
    loop.later.append((loop.step, lambda: (loop.see(torch.stack(list(copies))), pool.shutdown())))


def save_on_signals(loop, _event):
    """A timer's handler looks at the optimizers until the end of the step."""
    found = set()

    def look(*_):
        found.add(repr([[len(group["params"]) for group in o.state_dict()["param_groups"]] for o in optimizers]))

    def finish():
        signal.setitimer(signal.ITIMER_PROF, 0)
        loop.see(sorted(found))

    optimizers = loop.optimizers
    on_main_thread = threading.current_thread() is threading.main_thread()  # A GPU's backward pass is not.
    if on_main_thread and not any(other.action is add_a_block for other in loop.scenario.events):
        look()
        signal.signal(signal.SIGPROF, look)
        signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
        loop.later.append((loop.step, finish))


def patch_optimizer_class(loop, event):
    """Each call of the patch counts, and scales all gradients by their common norm."""
    if event in loop.kept or not loop.optimizers:
        return
    loop.kept[event] = calls = []
    kind = type(loop.optimizers[0])
    original = inspect.unwrap(kind.step)

    @torch.no_grad()
    def step(self, *args):
        calls.append(None)
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1 / len(calls))
        return original(self, *args)

    kind.step = step
    loop.optimizers = [kind([p for g in loop.optimizers[0].param_groups for p in g["params"]]), *loop.optimizers[1:]]


def average(loop, event):
    if event not in loop.kept:
        loop.kept[event] = list(loop.model.parameters()), [weight.clone() for weight in loop.model.parameters()]
    weights, means = loop.kept[event]
    torch._foreach_lerp_(means, weights, 0.1)
    loop.see(means)


def evaluate(loop, event):
    with torch.inference_mode() if event.number % 2 else torch.no_grad():
        loop.see(loop.model.eval()(batch(event.number, 96)))
    loop.model.train()


def save_and_roll_back(loop, event):
    parts = [loop.model, *loop.optimizers]
    shape = [len(loop.model.blocks), *map(id, parts)]
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    earlier_shape, earlier = loop.kept.setdefault(event, (shape, file))
    if earlier_shape == shape:
        for part, state in zip(parts, torch.load(io.BytesIO(earlier.getvalue())), strict=True):
            part.load_state_dict(state)


def run_a_copy(loop, event):
    loop.see(copy.deepcopy(loop.model.blocks[0])(torch.ones(event.number + 2, loop.scenario.width, device=DEVICE)))


def freeze_or_thaw(loop, event):
    for parameter in loop.model.blocks[event.number % len(loop.model.blocks)].parameters():
        parameter.requires_grad_(not parameter.requires_grad)


def reorder_blocks(loop, _event):
    loop.model.route = [*loop.model.route[1:], loop.model.route[0]]


def skip_a_block(loop, _event):
    loop.model.route = loop.model.route[1:] or loop.model.route


def add_a_block(loop, event):
    block = placed(list(BLOCKS.values())[event.number % len(BLOCKS)](loop.scenario.width))
    loop.model.route = [*loop.model.route, (len(loop.model.blocks), "plainly")]
    loop.model.blocks.append(block)
    for optimizer in loop.optimizers[:1]:
        optimizer.add_param_group({"params": list(block.parameters())})


def change_length(loop, event):
    loop.length = (24, 96, 200, 400)[(event.number + loop.step) % 4]


def change_accumulation(loop, _event):
    loop.passes = loop.passes % 3 + 1


def change_optimizer(loop, _event):
    loop.optimizers = [torch.optim.RAdam(loop.model.parameters())]


def convert(loop, _event):
    loop.model.double().float()


def collect_garbage(*_):
    gc.collect(1)


def fail(*_):
    raise Mishap


ON_ALIASES = (read, write)
ON_TENSORS = (replace, grow_storages, in_forked_child)
AT_ANY_MOMENT = (*ON_ALIASES * 5, *ON_TENSORS, average, run_a_copy, fail, fail, collect_garbage)
AT_ANY_MOMENT += (read_on_a_thread, save_on_signals)
CPU_ONLY = (in_forked_child, "NumPy", "its address")  # None can reach a GPU's memory.
BETWEEN_STEPS = (
    *(evaluate, save_and_roll_back, freeze_or_thaw, reorder_blocks, skip_a_block, add_a_block),
    *(change_length, change_accumulation, change_optimizer, convert, patch_optimizer_class),
)
