"""Learning how an unknown optimizer behaves, from a copy that steps a few small tensors.

A trial can show a habit, but not rule it out. One that fails to run shows nothing.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from distopt.optim.wrapper import call_on, run_step

#: The size of a trial's tensors, in each dimension.
SIDE = 4
_STEPS = 4


class _CommunicatesError(Exception):
    pass


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise _CommunicatesError
        return func(*args, **(kwargs or {}))


def check_can_be_divided(optimizer: Optimizer, others: Iterable[object]) -> None:
    """Raise unless each tensor can be stepped apart from the rest.

    Args:
        optimizer: It is left untouched.
        others: Large objects that it may refer to, and that a trial must not copy.
    """
    name, attempt = type(optimizer).__name__, _attempts(optimizer, others)
    calm, again, loud = map(attempt, (1e-3, 1e-3, 1e3))
    if isinstance(calm, _CommunicatesError):
        raise TypeError(
            f"{name} can't be sharded: its step communicates by itself, and the ranks would pass "
            "it different tensors. Use its form for one device, or ZeroOptimizer with stage=0."
        )
    if not (isinstance(calm, Tensor) and isinstance(again, Tensor) and isinstance(loud, Tensor)):
        return
    if torch.equal(calm, again) and not torch.equal(calm, loud):
        raise TypeError(
            f"{name} can't be sharded: in a trial on two small tensors, its update of one depended "
            "on the other, as with a global norm. Each rank would see only its own tensors, and "
            "compute something else. Turn that feature off, or use ZeroOptimizer with stage=0. To "
            "clip by the global norm, pass it max_grad_norm=."
        )


def needs_every_gradient(optimizer: Optimizer, others: Iterable[object]) -> bool:
    """Whether its ``step`` or its ``eval`` fails on an empty tensor that has no gradient."""
    attempt = _attempts(optimizer, others)
    return not isinstance(attempt(None), Tensor) and isinstance(attempt(1.0), Tensor)


def _attempts(
    optimizer: Optimizer, others: Iterable[object]
) -> Callable[[float | None], Tensor | Exception]:
    return partial(_attempt, optimizer, {id(other): other for other in others})


def _attempt(
    optimizer: Optimizer, keep: dict[int, object], neighbour_size: float | None
) -> Tensor | Exception:
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            warnings.simplefilter("ignore")
            return _trial(_copy_of(optimizer, keep), neighbour_size)
    except Exception as error:
        return error


def _copy_of(optimizer: Optimizer, keep: dict[int, object]) -> Optimizer:
    memo: dict[int, Any] = {**keep, id(optimizer.state): defaultdict(dict)}
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    hooks: dict[str, Any] = {key: {} for key in vars(optimizer) if key.endswith("_hooks")}
    # Methods that a scheduler or an earlier wrapper has patched belong to the original.
    patched = {key for key in vars(optimizer) if callable(getattr(type(optimizer), key, None))}
    plain = {key: value for key, value in vars(optimizer).items() if key not in {*hooks, *patched}}
    vars(twin).update(copy.deepcopy(plain, memo), **hooks)
    return twin


def _trial(twin: Optimizer, neighbour_size: float | None) -> Tensor:
    """Step two tensors a group, and return the first of each. With None the second is empty."""
    torch.default_generator.manual_seed(0)
    groups: list[list[Tensor]] = []
    for group in twin.param_groups:
        dims = group["params"][0].dim() if group["params"] else 2
        watched, neighbour = torch.randn([SIDE] * dims), torch.empty([0] * max(dims, 1))
        if neighbour_size is not None:
            neighbour = torch.randn_like(watched) * neighbour_size
        groups.append([nn.Parameter(watched), nn.Parameter(neighbour)])
        # A warm-up may have left the learning rate at zero.
        group["lr"] = group.get("lr") or 1e-2
    state: dict[Any, Any] = {}
    for step in range(_STEPS):
        for watched, neighbour in groups:
            watched.grad, neighbour.grad = torch.randn_like(watched) * 0.1 + 0.1, None
            if neighbour_size is not None:
                neighbour.grad = (torch.randn_like(neighbour) + 1) * neighbour_size * (step + 1)
        with _NoCollectives():
            state = run_step(twin, groups, state.items())
    if neighbour_size is None and hasattr(twin, "eval"):
        call_on(twin, groups, state.items(), twin.eval)
    return torch.cat([watched.detach().flatten() for watched, _ in groups])
