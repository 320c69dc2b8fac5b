"""Which ranks train copies of a model, and which hold its parts, as an ``mpu`` tells it."""

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from distopt.comm import world
from distopt.comm.choice import resolve_group
from distopt.comm.environment import DEFAULT_PORT

# Where a model is also cut into stages, only the first two tell a copy from another layer.
_TENSOR_RANKS = ("get_tensor_model_parallel_rank", "get_slice_parallel_rank")


@dataclass(frozen=True)
class Groups:
    """This rank's two groups.

    Attributes:
        data: The ranks that hold the same weights. None in a process without any group.
        model: The ranks that hold one model between them. None if each holds all of it.
        has_copies: Whether another of those counts the parameters that aren't split.
    """

    data: "dist.ProcessGroup | None"
    model: "dist.ProcessGroup | None" = None
    has_copies: bool = False

    @property
    def data_size(self) -> int:
        return 1 if self.data is None else self.data.size()

    @property
    def model_size(self) -> int:
        return 1 if self.model is None else self.model.size()

    def is_copy(self, param: Tensor) -> bool:
        """Megatron marks the parameters that are split, and DeepSpeed goes by the same marks."""
        marks = (
            getattr(param, mark, False) for mark in ("model_parallel", "tensor_model_parallel")
        )
        return self.has_copies and not any(marks)


def join_job(port: int) -> None:
    """``distopt.init()``, where ``port`` stands in for a ``MASTER_PORT`` that isn't set."""
    if port != DEFAULT_PORT:
        os.environ.setdefault("MASTER_PORT", str(port))
    world.init()


def find_groups(mpu: Any) -> Groups:
    """Sends nothing."""
    if mpu is None:
        return Groups(resolve_group(None))
    data, model = (_group(mpu, f"get_{kind}_parallel_group") for kind in ("data", "model"))
    ranks = [dist.get_process_group_ranks(group) for group in (data, model)]
    if len(set(ranks[0]) & set(ranks[1])) > 1 or data.size() * model.size() != world.world_size():
        raise ValueError(
            f"mpu gives rank {world.rank()} the data-parallel group {ranks[0]} and the "
            f"model-parallel group {ranks[1]}. They must be a row and a column of a grid of all "
            f"{world.world_size()} ranks."
        )
    if model.size() == 1:
        return Groups(data)
    tensor_rank = next((getattr(mpu, n) for n in _TENSOR_RANKS if hasattr(mpu, n)), model.rank)
    return Groups(data, model, has_copies=tensor_rank() != 0)


def _group(mpu: Any, method: str) -> "dist.ProcessGroup":
    if not callable(getattr(mpu, method, None)):
        raise TypeError(
            f"mpu has no {method}(). Pass an object with get_data_parallel_group() and "
            "get_model_parallel_group(), such as Megatron's mpu."
        )
    group = getattr(mpu, method)()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"mpu.{method}() gave {group!r}. Return the group that this rank is in.")
    return group
