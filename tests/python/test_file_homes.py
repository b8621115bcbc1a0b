"""Frozen weights whose homes are the files that they were loaded from."""

import contextlib
import ctypes
import fcntl
import importlib.util
import io
import os
import resource
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import DEVICE, MIB, TRANSFERS_ONLY, Stages, assert_on_plan, placed
from models import batch, train
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.any_device

LAYERS, WIDTH = 12, 768
FROZEN_BYTES = LAYERS * WIDTH * WIDTH * 4
LITTLE_HOST = (*TRANSFERS_ONLY, "--host-limit", "1MiB")
FIRST_STRAY_STEP = 4  # A recording has ended by then.
HEADER_BYTES = 24  # So that no weight starts on a page, nor where the CPU's allocator would put it.


class Adapted(nn.Module):
    """A frozen base with a small adapter beside each layer."""

    def __init__(self, weights):
        super().__init__()
        self.base = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in weights)
        for layer, weight in zip(self.base, weights, strict=True):
            layer.weight = nn.Parameter(placed(weight), requires_grad=False)
        self.embed = nn.Embedding(256, 8)
        self.lift = nn.Linear(8, WIDTH)
        self.adapters = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)) for _ in weights)

    def forward(self, tokens):
        x = self.lift(self.embed(tokens))
        for layer, adapter in zip(self.base, self.adapters, strict=True):
            x = F.gelu(layer(x) + adapter(x))
        return x.square().mean()


def through_numpy(path):
    warnings.simplefilter("ignore")  # The array is not writable.
    mapped = np.memmap(path, np.float32, "r", HEADER_BYTES, (LAYERS, WIDTH, WIDTH))
    return [torch.from_numpy(part) for part in mapped]


def through_torch(path):
    return torch.load(path, mmap=True)


def through_safetensors(path):
    loaded = importlib.import_module("safetensors.torch").load_file(path, device=DEVICE)
    return [loaded[name] for name in sorted(loaded)]


def write_files(folder):
    def script(_):
        weights = [torch.randn(WIDTH, WIDTH) / 20 for _ in range(LAYERS)]
        (folder / through_numpy.__name__).write_bytes(bytes(HEADER_BYTES) + torch.stack(weights).numpy().tobytes())
        torch.save(weights, folder / through_torch.__name__)
        if importlib.util.find_spec("safetensors"):
            named = {f"{n:02}": weight for n, weight in enumerate(weights)}
            importlib.import_module("safetensors.torch").save_file(named, folder / through_safetensors.__name__)

    Stages(folder).execute(script)


def training(folder, load=through_torch, between=None):
    """Each run gets a file of its own. `between` is called once, with the model and that file."""

    def script(see):
        def after(step):
            if between is not None and step == FIRST_STRAY_STEP:
                between(see, model, path)

        path = folder / "weights"
        path.unlink(missing_ok=True)
        shutil.copy(folder / load.__name__, path)
        model = placed(Adapted(load(str(path))))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        train(see, model, optimizer, lambda step: batch(step, 8), after=after, steps=6)

    return script


@pytest.fixture(scope="module")
def stages(folder):
    write_files(folder)
    stages = Stages(folder)
    stages.record(training(folder))
    stages.generate("min", *LITTLE_HOST)
    return stages


def compare(stages, **habit):
    script = training(stages.folder, **habit)
    planned = stages.run(script)
    assert planned.seen == stages.execute(script).seen
    return planned


@pytest.mark.parametrize("load", [through_torch, through_numpy, through_safetensors])
def test_frozen_weights_need_no_second_copy(stages, load):
    if not (stages.folder / load.__name__).exists():
        pytest.skip("needs safetensors")
    planned = compare(stages, load=load)
    assert_on_plan(planned)
    assert stages.query("SELECT count(*) FROM in_files") == [(LAYERS,)]
    assert planned.stats["file_bytes"] > FROZEN_BYTES / 2
    assert planned.stats["disk_bytes"] + planned.stats["host_bytes"] < 2 * MIB
    assert planned.peak <= planned.stats["limit_bytes"]


def overwrite(see, model, path):
    with open(path, "r+b") as file:
        for at in range(MIB, FROZEN_BYTES, MIB):
            file.seek(at)
            file.write(b"\x01")
    os.utime(path, ns=(0, 0))


def cut(see, model, path):
    os.truncate(path, MIB)


def save_over(see, model, path):
    torch.save([layer.weight for layer in model.base], path)
    see(torch.load(path))


@pytest.mark.parametrize("change", [overwrite, cut, save_over])
def test_a_writer_waits_until_the_weights_have_left_the_file(stages, change):
    def undisturbed(see, model, path):
        change(see, model, shutil.copy(path, path.with_suffix(".other")))

    planned = stages.run(training(stages.folder, between=change))
    assert planned.seen == stages.execute(training(stages.folder, between=undisturbed)).seen
    assert planned.stats["file_bytes"] == 0


def end_leases(path):
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.samefile(path):
                fcntl.fcntl(int(link.name), fcntl.F_SETLEASE, fcntl.F_UNLCK)


def save_anew(see, model, path):
    torch.save(model.state_dict(), path)
    see(torch.load(path))


@pytest.mark.parametrize("change", [overwrite, save_anew])
def test_the_scripts_own_writes_need_no_lease(stages, change):
    def undisturbed(see, model, path):
        change(see, model, shutil.copy(path, path.with_suffix(".other")))

    planned = stages.run(training(stages.folder, between=lambda *call: (end_leases(call[2]), change(*call))))
    assert planned.seen == stages.execute(training(stages.folder, between=undisturbed)).seen


def test_a_file_is_left_alone_if_its_weights_have_nowhere_to_go(stages):
    def save_on_a_full_disk(see, model, path):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
        with pytest.raises(RuntimeError, match="only copy of some weights"):
            open(path, "wb").close()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    planned = stages.run(training(stages.folder, between=save_on_a_full_disk))
    assert planned.seen == stages.execute(training(stages.folder)).seen


def from_outside(path, change):
    subprocess.run(["dd", "if=/dev/urandom", f"of={path}", "bs=1M", "seek=1", "status=none", *change], check=True)


@pytest.mark.parametrize("change", [["count=20", "conv=notrunc"], ["count=0"]], ids=["overwritten", "cut"])
def test_another_process_waits_or_without_a_lease_causes_an_error_that_names_the_file(stages, change):
    planned = stages.run(training(stages.folder, between=lambda *call: from_outside(call[2], change)))
    assert planned.seen == stages.execute(training(stages.folder)).seen
    unannounced = training(stages.folder, between=lambda *call: (end_leases(call[2]), from_outside(call[2], change)))
    outcome = stages.run(unannounced, fails=True)
    assert "weights has changed since weights were loaded from it" in outcome.error
    assert len(outcome.seen) == FIRST_STRAY_STEP + 1


@pytest.mark.cpu_only
def test_a_child_reads_weights_that_have_left_their_file_since_the_last_fork(stages):
    def fork_twice(see, model, path):
        model.base[1].weight.data.mul_(2)
        for _ in range(2):
            if not (child := os.fork()):
                os._exit(int(sum(layer.weight[5, :9].sum() for layer in model.base) * 1000) % 100)
            see(os.waitpid(child, 0)[1])
            open(path, "r+b").close()

    compare(stages, between=fork_twice)


def test_a_file_that_is_replaced_gives_the_old_data(stages):
    def replace(see, model, path):
        path.with_suffix(".new").write_bytes(bytes(MIB))
        path.with_suffix(".new").replace(path)

    assert compare(stages, between=replace).stats["file_bytes"] > 0


def test_reads_and_writes_between_steps_are_exact_and_leave_the_file_alone(stages):
    def merge(see, model, path):
        before = path.read_bytes()
        torch.save(model.state_dict(), file := io.BytesIO())
        see(torch.load(io.BytesIO(file.getvalue())))
        for layer in model.base[::2]:
            layer.weight.data[5:9] += 0.25
        assert path.read_bytes() == before

    assert compare(stages, between=merge).stats["file_bytes"] <= FROZEN_BYTES / 2 + MIB


def test_a_weight_that_was_changed_after_loading_gets_a_home_of_its_own(stages):
    def changed(path):
        weights = [placed(weight) for weight in through_torch(path)]
        for weight in weights:
            weight[-1, -1] = 0.5
        return weights

    changed.__name__ = through_torch.__name__
    planned = compare(stages, load=changed)
    assert planned.stats["file_bytes"] == 0
    assert planned.stats["disk_bytes"] > FROZEN_BYTES / 2


@pytest.mark.cpu_only
def test_a_write_through_a_kept_address_reaches_a_weight_at_its_file(stages):
    def poke(see, model, path):
        for layer in model.base[:2]:
            ctypes.memset(layer.weight.data_ptr() + 4096, 0, 8192)

    compare(stages, between=poke)


@pytest.mark.cpu_only
def test_reading_and_merging_all_weights_keeps_the_limit(stages):
    def merge(see, model, path):
        for layer in model.base:
            see(layer.weight.sum())
        for layer in model.base:
            layer.weight.data.mul_(0.5)

    planned = compare(stages, between=merge)
    assert planned.peak <= planned.stats["limit_bytes"]
