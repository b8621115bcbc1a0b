"""Which rank of a data-parallel job this process is."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch


class Rank(NamedTuple):
    number: int
    world_size: int

    def speaks_for_node(self) -> bool:
        return variable("LOCAL_RANK", self.number) == 0


def variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def add_to_job_counter(name: str, amount: int) -> int:
    """Returns the sum over all ranks. It is in the process group's store, and so is no collective."""
    return int(torch.distributed.distributed_c10d._get_default_store().add(f"offplan/{name}", amount))


def current() -> Rank | None:
    """None in a job of one process."""
    if has_process_group():
        rank = Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    else:
        rank = Rank(variable("RANK", -1), variable("WORLD_SIZE", 1))
    return rank if rank.world_size > 1 and 0 <= rank.number < rank.world_size else None
