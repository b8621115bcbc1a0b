"""A PyTorch that lacks something which offplan patches or reads is refused, and only by the scripts that need it."""

import importlib

import pytest
import torch
from harness import execute
from models import Net, train
from offplan._torch import parallel, patches
from torch import nn


def record(stages, prepare, script, **options):
    """`prepare` comes before offplan attaches itself."""
    settings = {"mode": "record", "output": str(stages.profile), "steps": 1, "command": "", "spill_dir": None}

    def whole(see):
        prepare()
        importlib.import_module("offplan._session.launch").start(settings, lambda _: None)
        script(see)

    return execute(whole, **options)


def join_alone():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def rename_a_method_of_fsdp():
    group = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group").FSDPParamGroup
    del group.finalize_backward


def test_the_whole_table_fits_this_version():
    def script(_see):
        importlib.import_module(parallel.FUNCTIONAL_MODULE)
        parts = {place.part for place in patches.TABLE} - ({patches.GPU} if not torch.version.cuda else set())
        assert all(patches._check(part) for part in parts - {patches.TRANSFORMERS, patches.TRITON})

    execute(script)


def test_a_changed_part_fails_only_the_script_that_uses_it(stages):
    def sharded(see):
        join_alone()
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        train(see, torch.distributed.fsdp.fully_shard(Net(1), mesh=mesh))

    record(stages, rename_a_method_of_fsdp, lambda see: train(see, Net(1)))
    assert stages.profile.exists()
    error = record(stages, rename_a_method_of_fsdp, sharded, fails=True).error
    assert "does not support FSDP2" in error and "FSDPParamGroup.finalize_backward" in error


def test_nothing_is_patched_if_a_part_is_not_whole():
    def script(_see):
        call, own = nn.Module.__call__, patches.Patches()
        del torch.utils.dlpack.to_dlpack
        with pytest.raises(RuntimeError, match=r"has no torch\.utils\.dlpack\.to_dlpack"):
            own.apply({patches.CALL_MODULE: own.around(None, None)})
        assert nn.Module.__call__ is call

    execute(script)


def test_an_attribute_that_is_only_read_is_checked_too(monkeypatch):
    monkeypatch.setitem(patches.READS, patches.DDP, {"torch.nn.parallel.distributed": "_renamed_parameters"})
    with pytest.raises(RuntimeError, match="has no _renamed_parameters"):
        patches.Patches().apply({patches.REPLICATE: lambda original: original})


def test_every_method_that_starts_a_collective_is_patched():
    patched = set(parallel.collectives())
    for group in {group for group, _ in patched}:
        starting = {name for name in vars(group) if "Work\n" in (getattr(group, name).__doc__ or "")}
        assert len(starting) > 10
        assert {(group, name) for name in starting - {parallel.END_BATCH}} <= patched
