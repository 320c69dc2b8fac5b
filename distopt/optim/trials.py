"""Learning how an unknown optimizer behaves, from a copy that steps a few small tensors.

A trial can show a habit, but not rule it out. One that fails to run shows nothing.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distopt.comm.summaries import comparable
from distopt.optim.kernels.formats import GROUP
from distopt.optim.state_bits import SCALE_KEYS
from distopt.optim.wrapper import State, call_on, parameters_of, run_step, settings_of

#: The size of a trial's tensors, in each dimension.
SIDE = 4
# Optimizers that quantise their state leave smaller tensors alone.
_LARGE_SIDE = 64
_STEPS = 4
# By name, because for a scalar parameter the shape wouldn't tell.
_ONE_A_TENSOR = {"step", "mu_product", "eta", "mu"}

_T = TypeVar("_T")


class _CommunicatesError(Exception):
    pass


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise _CommunicatesError
        return func(*args, **(kwargs or {}))


class _Outcome(NamedTuple):
    weights: Tensor
    settings: object
    state: State


def is_elementwise(key: object, value: object) -> bool:
    """Whether an entry of an elementwise optimizer's state is cut along with its parameter."""
    return isinstance(value, Tensor) and key not in _ONE_A_TENSOR


class Trials:
    """Of one optimizer, which is left untouched.

    Args:
        others: Large objects that it may refer to, and that a trial must not copy.
    """

    def __init__(self, optimizer: Optimizer, others: Iterable[object]) -> None:
        self._optimizer, self._name = optimizer, type(optimizer).__name__
        self._keep = {id(other): other for other in others}

    def check_can_be_divided(self) -> None:
        """Raise unless each tensor can be stepped apart from the rest."""
        calm, again, loud = (self._attempt(partial(_beside, size)) for size in (1e-3, 1e-3, 1e3))
        if isinstance(calm, _CommunicatesError):
            raise TypeError(
                f"{self._name} can't be sharded: its step communicates by itself, and the ranks "
                "would pass it different tensors. Use its form for one device, or ZeroOptimizer "
                "with stage=0."
            )
        if isinstance(calm, Exception) or isinstance(again, Exception):
            return
        if isinstance(loud, Exception):
            return
        if torch.equal(calm.weights, again.weights) and not torch.equal(calm.weights, loud.weights):
            raise TypeError(
                f"{self._name} can't be sharded: in a trial on two small tensors, its update of "
                "one depended on the other, as with a global norm. Each rank would see only its "
                "own tensors, and compute something else. Turn that feature off, or use "
                "ZeroOptimizer with stage=0. To clip by the global norm, pass it max_grad_norm=."
            )
        if repr(calm.settings) == repr(again.settings) != repr(loud.settings):
            raise TypeError(
                f"{self._name} can't be sharded: in a trial, its step set values in its groups "
                "from all the tensors, as one does that estimates its own learning rate. Each rank "
                "would see only its own tensors, and compute something else. Use ZeroOptimizer "
                "with stage=0."
            )

    def check_can_be_resumed(self) -> None:
        """Raise unless its state and its groups can be saved, and are all that it has to save."""
        held = [v for k, v in vars(self._optimizer).items() if k not in ("state", "param_groups")]
        if any(isinstance(each, Optimizer) for each in tree_leaves(held)):
            raise TypeError(
                f"{self._name} can't be wrapped: part of its state is in another optimizer that "
                "it holds, and couldn't be saved. Wrap the inner one by itself, or "
                "several as a list."
            )
        whole = self._attempt(_large)
        if isinstance(whole, Exception):
            return
        for leaf in tree_leaves(list(whole.state.values())):
            if isinstance(leaf, Tensor) and type(leaf) not in (Tensor, nn.Parameter):
                raise TypeError(
                    f"{self._name} can't be wrapped: it keeps state in a {type(leaf).__name__}, "
                    "which couldn't be saved. For state in 8 bits, use "
                    "distopt.AdamW(..., state_bits=8)."
                )
        if type(self._optimizer).state_dict is Optimizer.state_dict:
            return
        again, resumed = self._attempt(_large), self._attempt(partial(_large, resume=self._twin))
        if _are_equal(whole, again) and not _are_equal(whole, resumed):
            raise TypeError(
                f"{self._name} can't be wrapped: its state_dict() can't run on shards, and in a "
                "trial its state and its groups were not enough to resume from. Keep all that a "
                "step changes in self.state or in the groups."
            )

    def check_is_elementwise(self) -> None:
        """Raise unless stepping flat slices, one call for each, is stepping the whole."""
        whole, sliced = (self._attempt(partial(_in_slices, count)) for count in (0, 2))
        if isinstance(whole, Exception):
            return
        if isinstance(sliced, Exception):
            cause = f"failed on flat slices of a matrix ({sliced})"
        elif not torch.allclose(whole.weights, sliced.weights, rtol=1e-5, atol=1e-7):
            cause = "stepped two flat slices of a matrix, in two calls, otherwise than the whole"
        elif odd := [
            key
            for param, state in whole.state.items()
            for key, value in (state.items() if torch.is_tensor(param) else [(param, state)])
            if not _can_be_cut(param, key, value)
        ]:
            cause = f"kept the state {odd[0]!r}, which has no parameter's shape"
        else:
            return
        raise TypeError(
            f"{self._name} was passed to register_elementwise, and in a trial it {cause}. Don't "
            "register it: each tensor is then stepped whole."
        )

    def needs_every_gradient(self) -> bool:
        """Whether its ``step`` or its ``eval`` fails on an empty tensor that has no gradient."""
        fails = (isinstance(self._attempt(partial(_beside, size)), Exception) for size in (None, 1))
        return next(fails) and not next(fails)

    def _attempt(self, trial: Callable[[Optimizer], _T]) -> _T | Exception:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng(devices=[]),
                torch.device("cpu"),
                torch.compiler.set_stance("force_eager"),
            ):
                twin = self._twin()
                torch.default_generator.manual_seed(0)
                return trial(twin)
        except Exception as error:
            return error

    def _twin(self) -> Optimizer:
        optimizer = self._optimizer
        memo: dict[int, Any] = {**self._keep, id(optimizer.state): defaultdict(dict)}
        twin = memo[id(optimizer)] = object.__new__(type(optimizer))
        hooks: dict[str, Any] = {key: {} for key in vars(optimizer) if key.endswith("_hooks")}
        # Methods that a scheduler or an earlier wrapper has patched belong to the original.
        patched = {key for key in vars(optimizer) if callable(getattr(type(optimizer), key, None))}
        plain = {k: value for k, value in vars(optimizer).items() if k not in {*hooks, *patched}}
        vars(twin).update(copy.deepcopy(plain, memo), **hooks)
        for group in twin.param_groups:
            # A warm-up may have left the learning rate at zero.
            group["lr"] = group["lr"] if group.get("lr") else 1e-2
        return twin


def _beside(neighbour_size: float | None, twin: Optimizer) -> _Outcome:
    """Step two tensors a group, and return the first of each. With None the second is empty."""
    groups: list[list[Tensor]] = []
    for group in twin.param_groups:
        dims = group["params"][0].dim() if group["params"] else 2
        watched, neighbour = torch.randn([SIDE] * dims), torch.empty([0] * max(dims, 1))
        if neighbour_size is not None:
            neighbour = torch.randn_like(watched) * neighbour_size
        groups.append([nn.Parameter(watched), nn.Parameter(neighbour)])
    state: State = {}
    for step in range(_STEPS):
        for watched, neighbour in groups:
            watched.grad, neighbour.grad = _gradient_like(watched), None
            if neighbour_size is not None:
                neighbour.grad = (torch.randn_like(neighbour) + 1) * neighbour_size * (step + 1)
        state = _step(twin, groups, state)
    if neighbour_size is None and hasattr(twin, "eval"):
        call_on(twin, groups, state.items(), twin.eval)
    return _outcome(twin, [watched for watched, _ in groups], state)


def _large(twin: Optimizer, resume: Callable[[], Optimizer] | None = None) -> _Outcome:
    """Step one tensor a group. Half way, the state and the groups go to a new optimizer."""
    largest = max(parameters_of(twin), key=Tensor.numel)
    groups: list[list[Tensor]] = []
    for group in twin.param_groups:
        dims = group["params"][0].dim() if group["params"] else 2
        shape = [SIDE] * dims
        if largest.numel() >= _LARGE_SIDE**2 and any(p is largest for p in group["params"]):
            extra = largest.dim() - 2
            shape = [_LARGE_SIDE**2] if extra < 0 else [_LARGE_SIDE] * 2 + [1] * extra
        groups.append([nn.Parameter(torch.randn(shape))])
    state: State = {}
    for step in range(_STEPS):
        if resume is not None and step == _STEPS // 2:
            before, twin = twin, resume()
            for old, new in zip(before.param_groups, twin.param_groups, strict=True):
                new.update(settings_of(old))
        for (param,) in groups:
            param.grad = _gradient_like(param)
        state = _step(twin, groups, state)
    return _outcome(twin, [param for (param,) in groups], state)


def _in_slices(count: int, twin: Optimizer) -> _Outcome:
    """Step one matrix a group: in so many slices, or with 0 whole."""

    def cut(matrix: Tensor) -> Sequence[Tensor]:
        return matrix.view(-1).chunk(count) if count else [matrix]

    for group in twin.param_groups:
        # At a small rate, any update would pass for any other.
        group["lr"] = group["lr"] * 0 + 0.1
    matrices = [torch.randn(SIDE, GROUP) for _ in twin.param_groups]
    slices = list(map(cut, matrices))
    state: State = {}
    for _ in range(_STEPS):
        for matrix, pieces in zip(matrices, slices, strict=True):
            for piece, gradient in zip(pieces, cut(_gradient_like(matrix)), strict=True):
                piece.grad = gradient
        for one_of_each in zip(*slices, strict=True):
            with torch.no_grad():
                state = _step(twin, [[piece] for piece in one_of_each], state)
    return _outcome(twin, matrices, state)


def _can_be_cut(param: object, key: object, value: object) -> bool:
    if not isinstance(param, Tensor):
        return False
    if not isinstance(value, Tensor):
        return not any(map(torch.is_tensor, tree_leaves(value)))
    return key in SCALE_KEYS or value.shape == (param.shape if is_elementwise(key, value) else ())


def _gradient_like(param: Tensor) -> Tensor:
    return torch.randn_like(param) * 0.1 + 0.1


def _step(twin: Optimizer, groups: Sequence[list[Tensor]], state: State) -> State:
    with _NoCollectives():
        return run_step(twin, groups, state.items())


def _outcome(twin: Optimizer, watched: Sequence[Tensor], state: State) -> _Outcome:
    weights = torch.cat([each.detach().flatten() for each in watched])
    return _Outcome(weights, comparable(list(map(settings_of, twin.param_groups))), state)


def _are_equal(first: _Outcome, second: _Outcome | Exception) -> bool:
    return not isinstance(second, Exception) and torch.equal(first.weights, second.weights)
