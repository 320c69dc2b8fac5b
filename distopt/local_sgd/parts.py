"""Where the true value of each parameter lies: in the parameter, or in ZeRO's masters.

A rank of a ZeRO subgroup holds one shard. It averages that with the ranks that have its place in
the other subgroups, and then all-gathers it within its own, as a step does.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.zero import ShardView

Params = Iterable[Tensor] | Iterable[dict[str, Any]]


class Place(NamedTuple):
    """Which shard a rank holds, and the first rank of those that hold the others."""

    shard: int
    first_rank: int


class Part:
    """Whole parameters, which no ZeroOptimizer wraps."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = params

    def open(self, phase: str) -> None:
        """Bring the values up to date."""

    def value(self, param: Tensor) -> Tensor:
        """This rank's part of a parameter, to read and write in place."""
        return param.detach()

    def write(self) -> None:
        """Let the model see what was written."""

    def place(self) -> Place:
        return Place(0, dist.get_rank() if dist.is_initialized() else 0)

    def describe(self, param: Tensor) -> str:
        return f"{tuple(param.shape)} {param.dtype}"


class ShardedPart(Part):
    """Parameters of one ZeroOptimizer. ``open`` and ``write`` are collective over its ranks."""

    def __init__(self, params: Sequence[Tensor], view: ShardView) -> None:
        super().__init__(params)
        self._view = view
        self._values: dict[Tensor, Tensor] = {}

    def open(self, phase: str) -> None:
        self._view.catch_up(phase, collective=True, to_write=True)
        self._values.clear()

    def value(self, param: Tensor) -> Tensor:
        # Without a master, ZeRO has never stepped it.
        if not self._view.has_master(param):
            return torch.empty(0)
        if param not in self._values:
            self._values[param] = self._view.piece(param)
        return self._values[param]

    def write(self) -> None:
        while self._values:
            self._view.set_piece(*self._values.popitem())
        self._view.write(set(map(id, self.params)), "weights")

    def place(self) -> Place:
        comm = self._view.comm
        if comm.size == 1:
            return super().place()
        return Place(comm.rank, dist.get_process_group_ranks(comm.group)[0])

    def describe(self, param: Tensor) -> str:
        return self._view.describe(param)


def find_parts(params: Sequence[Tensor]) -> list[Part]:
    """In the order of their first parameters, which is the same on every rank."""
    found = ShardView.by_wrapper(params)
    return [Part(held) if view is None else ShardedPart(held, view) for view, held in found]


def list_parameters(params: Params) -> list[Tensor]:
    """From parameters or from an optimizer's groups. A tied weight comes once."""
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise _wrong_params(f"is a {type(params).__name__}")
    found: dict[int, Tensor] = {}
    for entry in params:
        held = entry["params"] if isinstance(entry, dict) else [entry]
        for param in [held] if isinstance(held, Tensor) else held:
            if not isinstance(param, Tensor):
                raise _wrong_params(f"holds a {type(param).__name__}")
            found[id(param)] = param
    if not found:
        raise ValueError(
            "params is empty, so nothing would be averaged. A generator is used up after one "
            "pass: call model.parameters() anew each time."
        )
    return list(found.values())


def is_trained(param: Tensor) -> bool:
    """An optimizer steps whatever has a gradient, such as a master copy that requires none."""
    return param.requires_grad or param.grad is not None


def _wrong_params(what: str) -> TypeError:
    return TypeError(f"params {what}. Pass model.parameters() or optimizer.param_groups.")
