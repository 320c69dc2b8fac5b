"""Refusing optimizers whose update of one tensor depends on the others."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.zero.stepping.owners import OwnerStepper
from distopt.zero.stepping.stepper import run_step
from distopt.zero.stepping.wrapped import parameters_of, stepper_for

_REFUSED: dict[type[Optimizer], str] = {
    torch.optim.LBFGS: (
        "its step needs dot products over all parameters, which no one shard can give. Use an "
        "optimizer that updates each tensor by itself, such as AdamW or Muon."
    ),
}
_STEPS, _SIDE = 4, 4


def check_supported(optimizer: Optimizer, others: Iterable[object], *, sharded: bool) -> None:
    """Raise if sharding would change what the optimizer computes.

    Args:
        optimizer: It is left untouched.
        others: Large objects that it may refer to, and that a trial must not copy.
        sharded: Whether its work is to be divided.
    """
    name = type(optimizer).__name__
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            raise TypeError(f"{name} can't be sharded: {reason}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError(f"{name} can't be sharded with differentiable=True. Turn that off.")
    if stepper_for(optimizer) is not OwnerStepper:
        return
    if (table := _table_by_parameter(optimizer)) is not None:
        raise TypeError(
            f"{name} can't be wrapped: its {table!r} looks parameters up by identity, and a step "
            "sees stand-ins for them. Keep such settings in its groups or in its state."
        )
    if sharded and _couples_tensors(optimizer, others):
        raise TypeError(
            f"{name} can't be sharded: in a trial on two small tensors, its update of one depended "
            "on the other, as with a global norm. Each rank would see only its own tensors, and "
            "compute something else. Turn that feature off, or use ZeroOptimizer with stage=0. To "
            "clip by the global norm, pass it max_grad_norm=."
        )


def _table_by_parameter(optimizer: Optimizer) -> str | None:
    """The name of an attribute or a group's entry that is keyed by parameters, or by their ids."""
    ids = {id(param) for param in parameters_of(optimizer)}
    for holder in (vars(optimizer), *optimizer.param_groups):
        for name, value in holder.items():
            if name == "state" or not isinstance(value, Set | Mapping | list | tuple):
                continue
            is_table = isinstance(value, Set | Mapping)
            if any(k in ids if type(k) is int else is_table and id(k) in ids for k in value):
                return name
    return None


def _couples_tensors(optimizer: Optimizer, others: Iterable[object]) -> bool:
    """A trial can show coupling, but not rule it out. One that fails to run shows nothing."""
    keep = {id(other): other for other in others}
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            warnings.simplefilter("ignore")
            calm, again, loud = (_trial(optimizer, keep, size) for size in (1e-3, 1e-3, 1e3))
    except Exception:
        return False
    return torch.equal(calm, again) and not torch.equal(calm, loud)


def _trial(optimizer: Optimizer, keep: dict[int, object], neighbour_size: float) -> Tensor:
    """Step a copy on two tensors a group, and return the first of each."""
    torch.default_generator.manual_seed(0)
    memo: dict[int, Any] = {**keep, id(optimizer.state): defaultdict(dict)}
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    hooks: dict[str, Any] = {key: {} for key in vars(optimizer) if key.endswith("_hooks")}
    # Methods that a scheduler or an earlier wrapper has patched belong to the original.
    left_out = {*hooks, *(key for key in vars(optimizer) if hasattr(Optimizer, key))}
    plain = {key: value for key, value in vars(optimizer).items() if key not in left_out}
    vars(twin).update(copy.deepcopy(plain, memo), **hooks)

    groups: list[list[Tensor]] = []
    for group in twin.param_groups:
        shape = [_SIDE] * (group["params"][0].dim() if group["params"] else 2)
        groups.append([nn.Parameter(torch.randn(shape) * size) for size in (1, neighbour_size)])
        # A warm-up may have left the rate at zero.
        group["lr"] = group.get("lr") or 1e-2
    state: dict[Any, Any] = {}
    for step in range(_STEPS):
        for watched, neighbour in groups:
            watched.grad = torch.randn_like(watched) * 0.1 + 0.1
            neighbour.grad = (torch.randn_like(neighbour) + 1) * neighbour_size * (step + 1)
        state = run_step(twin, groups, state.items())
    return torch.cat([watched.detach().flatten() for watched, _ in groups])
