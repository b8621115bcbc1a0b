"""Attaches a run to torch.distributed. A script neither pays for nor fails by a part that it does not use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from offplan import _native
from offplan._features.parallel import checkpoints
from offplan._features.parallel.collectives import Collectives
from offplan._features.parallel.replicas import Replicas
from offplan._features.parallel.shards import Shards
from offplan._step.features import Call, Feature
from offplan._step.run import Run
from offplan._torch import parallel, patches, ranks
from offplan._torch.imports import Imports


class Job(Feature):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.collectives, self.replicas, self.shards = Collectives(run), Replicas(run), Shards(run)
        self.faults: dict[str, _native.Error] = {}  # By the part that could not be attached.
        self.attach(patches.COLLECTIVES, self.collectives.attach)
        self.attach(patches.DDP, self.replicas.attach)
        self.imports = Imports(
            {
                parallel.FUNCTIONAL_MODULE: partial(
                    self.attach, patches.FUNCTIONAL, self.collectives.attach_functional
                ),
                parallel.FSDP_MODULE: partial(self.attach, patches.FSDP, self.shards.attach),
                parallel.CHECKPOINT_MODULE: partial(self.attach, patches.CHECKPOINTS, self.attach_checkpoints),
            }
        )

    def attach(self, part: str, attach: Callable[[], None]) -> None:
        try:
            attach()
        except _native.Error as error:
            self.faults[part] = error

    def attach_checkpoints(self) -> None:
        own = self.run.patches
        own.apply({patches.CREATE_STATE: own.instead(partial(checkpoints.create_state, self.run))})

    def is_used(self, part: str, model: nn.Module) -> bool:
        if part == patches.DDP:
            return any(isinstance(module, DistributedDataParallel) for module in model.modules())
        return any(map(parallel.is_sharded, model.modules())) if part == patches.FSDP else ranks.has_process_group()

    def before_call(self, call: Call) -> None:
        for part, error in self.faults.items():
            if self.is_used(part, call.module):
                raise error

    def on_step_end(self) -> None:
        self.collectives.after_step()

    def close(self) -> None:
        self.imports.close()
