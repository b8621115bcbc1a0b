"""Training scripts with NCCL's collectives, which have streams of their own. The mock imagines the other rank."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from gpu_scripts import STEPS, Training, random_batch
from offplan import _torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def join():
    """No launcher is there to merge the ranks' profiles, so this one records as if it were alone."""
    mock.patch("offplan._torch.ranks.current", lambda: None).start()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)


def accumulate_and_clip(see, training, before_pass=lambda last: None):
    model, optimizer = training.model, torch.optim.AdamW(training.model.parameters(), lr=1e-2)
    for _ in range(STEPS):
        for last in (False, True):
            before_pass(last)
            loss = model(random_batch()).square().mean()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        training.losses.append(loss.detach())
    with torch._C.DisableTorchFunction():  # Or it would count as the start of a further, unusual step.
        see(training.losses, [_torch.local(parameter.detach()) for parameter in model.parameters()])


def replicated(see, views=False):
    """With an H100's workspace for cuBLAS, a step takes more than DDP's set-up, and so sets the smallest limit."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16384:2"
    join()
    training = Training(see)
    training.model = DistributedDataParallel(training.model, gradient_as_bucket_view=views, bucket_cap_mb=0.3)
    accumulate_and_clip(see, training)


def replicated_with_views(see):
    replicated(see, views=True)


def sharded(see, reduces_every_pass=False):
    join()
    training, mesh = Training(see), dist.init_device_mesh("cuda", (2,))
    for part in (*training.model, training.model):
        fully_shard(part, mesh=mesh)
    accumulate_and_clip(
        see, training, lambda last: training.model.set_requires_gradient_sync(last or reduces_every_pass)
    )


def sharded_without_ordering(see):
    with mock.patch("offplan._torch.parallel.Group.reading_stream", lambda _: None):
        sharded(see)


def reduced_by_hand(see):
    join()
    training, works = Training(see), []

    def wait(*_):
        while works:
            works.pop().wait()

    for parameter in training.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: works.append(dist.all_reduce(p.grad, async_op=True)))
    training.optimizer.register_step_pre_hook(wait)
    training.run()


def reduced_without_claims(see):
    with mock.patch("offplan._features.parallel.collectives.Collectives.claim", lambda *_: None):
        reduced_by_hand(see)
