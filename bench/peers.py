"""Ways to train a model: plainly, and with each peer set up as its documentation advises.

Each function takes the model and its size, and returns a Trainer.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sizes import Size
from torch import Tensor, nn

LEARNING_RATE = 1e-4
LARGEST_BUCKET = 200_000_000  # In elements: DeepSpeed's size for small cards. The default's buckets take several GB.


class Trainer(NamedTuple):
    forward: Callable[..., Tensor]
    learn: Callable[[Tensor], None]  # Takes the loss.
    optimizer: Any


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_optimizer(forward: Callable[..., Tensor], optimizer: torch.optim.Optimizer) -> Trainer:
    def learn(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(forward, learn, optimizer)


def plain(model: nn.Module, size: Size) -> Trainer:
    parameters = trained_parameters(model)
    if size.model == "resnet":
        return with_optimizer(model, torch.optim.SGD(parameters, lr=LEARNING_RATE, momentum=0.9))
    fused = size.precision != "float32" or parameters[0].is_cuda
    return with_optimizer(model, torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=fused or None))


def save_on_cpu(model: nn.Module, size: Size) -> Trainer:
    def forward(*batch: Tensor) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return model(*batch)

    return plain(model, size)._replace(forward=forward)


def join_group_of_one() -> None:
    """An in-memory store needs no launcher and no port."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def fsdp2(model: nn.Module, size: Size) -> Trainer:
    """Each block is a unit, and then the root. The update runs on the CPU, where the fused kernel is the fastest."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    join_group_of_one()
    for module in (*model.blocks, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=torch.cuda.is_available()))
    return with_optimizer(model, torch.optim.AdamW(trained_parameters(model), lr=LEARNING_RATE, fused=True))


def torchao(model: nn.Module, size: Size) -> Trainer:
    from torchao.optim import CPUOffloadOptimizer

    options = {"offload_gradients": True, "fused": True, "lr": LEARNING_RATE}
    return with_optimizer(model, CPUOffloadOptimizer(trained_parameters(model), torch.optim.AdamW, **options))


def deepspeed_precision(size: Size) -> dict[str, bool]:
    """Like the others, it keeps a bfloat16 model's state in bfloat16 and looks for no overflow.

    With AVX2 alone its AdamW has vector code only for float32, so there it keeps its float32 master weights and state.
    """
    if size.precision != "bfloat16":
        return {"enabled": False}
    narrow = torch.backends.cpu.get_cpu_capability() != "AVX2"
    return {
        "enabled": True,
        "bf16_master_weights_and_grads": narrow,
        "bf16_optimizer_states": narrow,
        "check_grad_overflow": False,
    }


def deepspeed(model: nn.Module, size: Size) -> Trainer:
    """ZeRO-Offload with DeepSpeed's own CPU AdamW, which it compiles on first use."""
    import deepspeed

    join_group_of_one()
    parameters = trained_parameters(model)
    # It allocates two whole buckets, however few gradients there are.
    bucket = min(LARGEST_BUCKET, sum(parameter.numel() for parameter in parameters))
    config = {
        "train_micro_batch_size_per_gpu": size.batch,
        "bf16": deepspeed_precision(size),
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}},
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "contiguous_gradients": True,
            "overlap_comm": True,
            "reduce_bucket_size": bucket,
        },
    }
    engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=parameters, config=config)

    def learn(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return Trainer(engine, learn, optimizer)


@contextlib.contextmanager
def prepared(name: str | None, model: nn.Module, size: Size) -> Iterator[Trainer]:
    trainer = PEERS[name](model, size) if name else plain(model, size)
    if name and torch.cuda.is_initialized():  # A peer's user would not have built the model on the GPU first.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        yield trainer
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


PEERS = {peer.__name__: peer for peer in (save_on_cpu, fsdp2, torchao, deepspeed)}
