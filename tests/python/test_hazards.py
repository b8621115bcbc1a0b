"""Scripts that reach past the hooks: through threads, forks, raw addresses, signals and patches of their own."""

import contextlib
import ctypes
import faulthandler
import functools
import multiprocessing
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import offplan
import pytest
import torch
from harness import assert_on_plan, digest, execute
from models import Net, batch, train
from offplan import _native, _torch
from sleeping import asleep
from torch import nn

pytestmark = pytest.mark.forced

LATE = 4  # The first step that the recording does not see.
WIDE = functools.partial(Net, 2, 384)  # Its smallest limit has no room for its weights.


def has_recipe(stages, name):
    return (name,) in stages.query("SELECT name FROM buffers JOIN recipes ON recipes.buffer = buffers.id")


def moves_weights(run):
    return run.stats["fetched_bytes"]["parameter"] > 4 * sum(weight.nbytes for weight in WIDE().parameters())


def beside_each_pass(see, model, start):
    """`start` begins some work, and returns what waits for it. The work overlaps forward and backward only."""
    waits = []
    train(
        see,
        model,
        data=lambda step: waits.append(start()) or batch(step, 32),
        before=lambda _: see(waits.pop()()),
        steps=6,
    )


@contextlib.contextmanager
def repeating(work):
    """Gives the set of what the work has returned on its thread, which is complete after the block."""
    stop, results = threading.Event(), set()

    def repeat():
        while not (results and stop.is_set()):
            results.add(work())

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


@pytest.mark.any_device
def test_threads_read_the_weights_while_they_move(stages):
    def script(see):
        model, pool = Net(1, 768), ThreadPoolExecutor(1)

        def start():
            copies, stack = pool.map(torch.clone, [*model.state_dict().values()] * 2), contextlib.ExitStack()
            maxima = stack.enter_context(repeating(lambda: tuple((p * 1).max().item() for p in model.parameters())))
            return lambda: (list(copies), stack.close(), sorted(maxima))

        beside_each_pass(see, model, start)

    assert_on_plan(stages.compare(script, timed_steps=1))


def test_a_thread_that_stays_inside_pytorch_keeps_the_weights_in_place_and_holds_nothing_up(stages):
    def script(see):
        model, inside, go = WIDE(), threading.Event(), threading.Event()

        def wait(_gradient):
            inside.set()
            go.wait()

        def linger():
            leaf = torch.ones(1, requires_grad=True)
            leaf.register_hook(wait)
            (leaf * 2).backward()

        def between(step):
            if step == LATE:
                threading.Thread(target=linger).start()
                inside.wait()
            if step in (LATE, LATE + 1):
                see.notes[step] = [_native.peek(_torch.storage_key(p))[0] for p in model.parameters()]
            if step == LATE + 1:
                go.set()

        train(see, model, after=between)

    run = stages.compare(script, timed_steps=1)
    assert run.notes[LATE] == run.notes[LATE + 1] and run.stats["releases_refused"]


def test_a_replayed_dropout_leaves_another_threads_numbers_alone(stages):
    def script(see):
        model, drawn = Net(3, dropout=0.1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(6):
            torch.manual_seed(step)
            loss = model(batch(step, 1024))
            twin = torch.Generator().set_state(torch.get_rng_state())
            with repeating(lambda: drawn.append(torch.rand(1).item())):
                loss.backward()
            see(drawn == [torch.rand(1, generator=twin).item() for _ in drawn])
            see(torch.equal(twin.get_state(), torch.get_rng_state()))
            drawn.clear()
            optimizer.step()
            optimizer.zero_grad()
        see(model)

    stages.record(script, steps=1)
    run = stages.recompute(script)
    assert run.seen == execute(script).seen
    assert run.stats["recomputed_bytes"] and has_recipe(stages, "blocks.0.drop#0")


def test_a_replay_flushes_denormals_as_the_first_call_did(stages):
    class Tiny(Net):
        def body(self, x):
            torch.set_flush_denormal(True)
            x = x + (x.tanh() * 1e-38).sin() * x * 1e37
            torch.set_flush_denormal(False)
            return super().body(x)

    def script(see):
        train(see, Tiny(1), steps=5)

    stages.record(script, steps=1)
    assert has_recipe(stages, "#1")
    assert stages.recompute(script).seen == execute(script).seen


@contextlib.contextmanager
def forked(see, read):
    """The child reads only once the block has ended."""
    fork = multiprocessing.get_context("fork")
    go, answers = fork.Event(), fork.SimpleQueue()
    child = fork.Process(target=lambda: (go.wait(), answers.put(digest(read()))), daemon=True)
    child.start()
    yield
    go.set()
    child.join()
    see(child.exitcode or answers.get())


def test_forked_children_see_the_weights_of_their_own_moments(stages):
    def script(see):
        model = WIDE()
        with contextlib.ExitStack() as children:

            def fork(step):
                for write in (False, False, True, False) if step == LATE else ():
                    children.enter_context(forked(see, lambda: (model, model(batch(0)))))
                    for weight in model.parameters() if write else ():
                        weight.data.mul_(0.5)

            train(see, model, after=fork)

    assert moves_weights(stages.compare(script, timed_steps=1))


def test_a_child_forked_during_a_sleep_sees_no_later_weights(folder):
    def script(see, sleep=lambda model: offplan.sleep(model, spill_dir=folder), wake=offplan.wake):
        model = Net(1)
        sleep(model)
        with forked(see, lambda: model):
            model.head.weight.data.zero_()
            wake(model)
            train(see, model, steps=1)
            sleep(model)

    assert execute(script).seen == execute(lambda see: script(see, id, id)).seen


def test_a_child_that_cannot_be_given_a_copy_dies_instead_of_reading_later_weights(folder):
    def script(see):
        faulthandler.disable()
        model = Net(1)
        offplan.sleep(model, spill_dir=folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, -1))
        with forked(see, lambda: model), forked(see, lambda: "no tensor"):
            pass

    run = execute(script)
    assert run.seen == [digest([repr("no tensor")]), digest([-signal.SIGSEGV])]
    assert "the forked child will die if it touches" in run.messages


@pytest.mark.parametrize("first_step", [0, LATE])
def test_kept_addresses_stay_valid_while_their_buffers_move(stages, first_step):
    def script(see):
        model, rows = WIDE(), []
        optimizer = torch.optim.AdamW(model.parameters())

        def extension(step):
            if step >= first_step and not rows and optimizer.state:
                tensors = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
                rows.extend((ctypes.c_float * 4).from_address(tensor.data_ptr()) for tensor in tensors)
            for row in rows:
                see(row[0], row[1])
                row[1] = 0.01 * step

        model.blocks[1].register_forward_hook(lambda *_: extension(-1 if not rows else first_step + 1))
        train(see, model, optimizer, before=extension, after=extension)

    run = stages.compare(script, timed_steps=1)
    assert_on_plan(run)
    assert moves_weights(run)


def test_an_address_that_is_taken_during_a_sleep_survives_the_wake(folder):
    def script(see, sleep=lambda model: offplan.sleep(model, spill_dir=folder), wake=offplan.wake):
        model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 900))  # The first is too small for the heap.
        sleep(model)
        rows = [(ctypes.c_float * 2).from_address(layer.weight.data_ptr()) for layer in model]
        for number, move in enumerate((wake, sleep, wake)):
            move(model)
            for row in rows:
                row[0] += number
            see(model, [row[1] for row in rows])

    assert execute(script).seen == execute(lambda see: script(see, id, id)).seen


@pytest.mark.cuda
@pytest.mark.any_version
def test_on_a_gpu_a_buffer_whose_address_is_kept_stays_in_place(stages):
    def script(see):
        model, addresses = WIDE(), set()

        def look(step):
            if step >= LATE:
                addresses.add(tuple(weight.data_ptr() for weight in model.parameters()))

        model.head.register_forward_hook(lambda *_: (addresses and look(LATE)) or None)
        train(see, model, after=look)
        see(len(addresses))

    assert "known to the script by their addresses" in stages.compare(script, timed_steps=1).messages


def clip_first(original):
    def patched(first, *args, **kwargs):
        groups = first.param_groups if isinstance(first, torch.optim.Optimizer) else [{"params": first}]
        nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], 1e-4)
        return original(first, *args, **kwargs)

    return patched


@pytest.mark.parametrize("place", ["torch.optim.AdamW.step", "torch.optim.adam.adam"])
def test_a_patch_of_a_built_in_optimizer_sees_all_parameters_at_once(stages, place):
    def script(see):
        owner, name = (torch.optim.AdamW, "step") if "AdamW" in place else (sys.modules["torch.optim.adam"], "adam")
        setattr(owner, name, clip_first(getattr(owner, name)))
        train(see, WIDE(), steps=5)

    stages.compare(script, timed_steps=1)


@pytest.mark.any_device
def test_a_signal_handler_finds_the_whole_optimizer_during_its_step(stages):
    def script(see):
        model, sizes = WIDE(), set()
        optimizer = torch.optim.AdamW(model.parameters())
        signal.signal(signal.SIGPROF, lambda *_: sizes.add(len(optimizer.state_dict()["param_groups"][0]["params"])))
        timer = functools.partial(signal.setitimer, signal.ITIMER_PROF)
        train(see, model, optimizer, before=lambda _: timer(0.001, 0.001), after=lambda _: timer(0), steps=5)
        see(sizes)

    stages.compare(script, timed_steps=1)


@pytest.mark.any_device
def test_new_data_of_a_saved_tensor_counts_for_the_nodes_that_read_it(stages):
    class Signs(Net):
        def body(self, x):
            rows, scale = x.tanh(), torch.full_like(x, 2.0)  # The first is saved as an output, and as an input.
            y = self.blocks[0].up(rows)[:, :128] * scale
            rows.data, scale.data = rows.data.sign(), scale.data + 1
            return y

    def script(see):
        train(see, Signs(1), steps=5)

    assert stages.compare(script, timed_steps=1).seen == stages.recompute(script).seen


@pytest.mark.any_device
def test_the_scripts_lazy_clones_keep_their_values(stages):
    def script(see):
        model, clones = WIDE(), []

        def clone(step):
            for weight in model.parameters() if step >= LATE else ():
                weight.data.mul_(0.9)
                clones.append(torch._lazy_clone(weight.detach()))

        # CUDA's list kernels would write through to the clones, in the plain run.
        train(see, model, torch.optim.AdamW(model.parameters(), foreach=False), before=clone, after=clone)
        see(clones)

    stages.gpu["overtaking"] = 1
    stages.compare(script, timed_steps=1)


def test_weights_that_numpy_has_read_go_on_moving(stages):
    def script(see):
        model = WIDE()
        weights = model.state_dict()
        train(see, model, after=lambda _: see([weight.numpy().sum() for weight in weights.values()]), steps=5)

    run = stages.compare(script, timed_steps=1)
    assert_on_plan(run)
    assert moves_weights(run)


def test_exported_weights_stay_valid_from_one_runtime_to_the_next(stages):
    def script(see, runtime=None):
        with runtime or offplan.load(stages.plan, spill_dir=stages.folder):
            model = WIDE()
            train(see, model, steps=3)
            assert runtime or asleep([model.blocks[1].up.weight])
            kept = model.blocks[1].up.weight.detach().numpy()
            see([weight.numpy().sum() for weight in model.state_dict().values()])
        kept = [kept, model.blocks[0].up.weight.detach().numpy()]
        with runtime or offplan.load(stages.plan, spill_dir=stages.folder):
            train(see, model, steps=2, after=lambda _: see([array.__imul__(2).sum() for array in kept]))

    stages.record(lambda see: train(see, WIDE()), steps=1)
    stages.generate()
    assert execute(script).seen == execute(lambda see: script(see, contextlib.nullcontext())).seen
