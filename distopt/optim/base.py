"""What our optimizers share: from groups and state to batches for the kernels."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.optim.checks import Group, Shapes, check_fusable, check_number, check_path
from distopt.optim.kernels import loop
from distopt.optim.kernels.choice import kernels_for, require_some_compiler
from distopt.optim.kernels.interface import Batch, Kernels
from distopt.optim.shard import FusedStepArgs

State = dict[str, Any]

# These say how a step is computed, not what it computes, so a checkpoint doesn't change them.
_PATH_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# Older versions of torch didn't save these.
_LATER_OPTIONS = ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")
_GRADIENT, _LAYOUT, _DEVICE, _DTYPE = map(attrgetter, ("grad", "layout", "device", "dtype"))


@dataclass(frozen=True)
class TensorGroup:
    """Parameters that one kernel call can step: alike in group, device, dtype and step count.

    Attributes:
        step_count: The steps they have taken. None if they have no state. SGD's is at most 1.
        rows: Their places among all the parameters that have a gradient.
        states: Each one's entry in ``optimizer.state``, or a new dict.
        columns: The tensors of each kind of state. Empty if they have none.
    """

    group: Group
    kernels: Kernels
    step_count: float | None
    rows: Sequence[int]
    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    copies: Sequence[Tensor] | None
    states: Sequence[State]
    columns: Sequence[list[Tensor]]


class ShardableOptimizer(Optimizer, ABC):
    """An optimizer with three paths, each of which honours ``FusedStepArgs``.

    Nothing is remembered by a tensor's identity: ZeRO brings other pieces to each call.
    """

    _fused_args = FusedStepArgs()

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options = {**self.defaults, **param_group}
            self._check_group(options)
            if options["fused"]:
                require_some_compiler()
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict ends here, with the groups that it is replacing still in place.
        for old, new in zip(getattr(self, "param_groups", ()), state["param_groups"], strict=False):
            new.update({key: old[key] for key in _PATH_OPTIONS if key in old})
            new.update({key: False for key in _LATER_OPTIONS if key in old and key not in new})
            if missing := sorted((self.defaults.keys() & old.keys()) - new.keys()):
                raise ValueError(
                    f"This state dict is another optimizer's: it lacks {', '.join(missing)}. Load "
                    f"one that was saved by a {type(self).__name__}."
                )
        super().__setstate__(state)
        for group in self.param_groups:
            for param in group["params"]:
                _place_loaded_state(self.state.get(param, {}), param, group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch._disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient.

        Args:
            closure: Computes the loss and the gradients first. Its result is returned.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            tensor_groups: list[TensorGroup] = []
            count = 0
            for group in self.param_groups:
                self._check_group(group)
                found = self._tensor_groups(group, count)
                count += sum(len(tensors.rows) for tensors in found)
                tensor_groups += found
            # Nothing has changed so far, and nothing is refused from here on.
            self._update([(tensors, self._batch(tensors)) for tensors in tensor_groups])
        return loss

    @abstractmethod
    def _state_names(self, group: Group) -> Sequence[str]:
        """The elementwise states, in the order that the kernels take them."""

    @abstractmethod
    def _update(self, work: Sequence[tuple[TensorGroup, Batch]]) -> None: ...

    def _check_group(self, group: Group) -> None:
        check_path(type(self).__name__, group)
        check_number("lr", group["lr"])
        check_number("weight_decay", group["weight_decay"])

    def _check_sparse(self, group: Group) -> None:
        raise RuntimeError(
            f"{type(self).__name__} doesn't take sparse gradients. Use torch.optim.SparseAdam, or "
            "make the embedding with sparse=False."
        )

    def _step_count(self, state: State) -> float | None:
        step = state["step"]
        if not (isinstance(step, Tensor) and step.is_cpu):
            step = state["step"] = _on_host(step)
        return step.item()

    def _new_state(self, tensors: TensorGroup, weight: Tensor, gradient: Tensor) -> State:
        moments = {name: torch.zeros_like(weight) for name in self._state_names(tensors.group)}
        return {"step": _on_host(0), **moments}

    def _count_step(self, tensors: TensorGroup) -> float:
        """Add 1 to the tensors' step counts, and return the result."""
        torch._foreach_add_([state["step"] for state in tensors.states], _on_host(1), alpha=1)
        return (tensors.step_count or 0) + 1

    def _tensor_groups(self, group: Group, row: int) -> list[TensorGroup]:
        # Column by column, since a loop in Python would take longer than stepping small tensors.
        weights = [param for param in group["params"] if param.grad is not None]
        gradients = list(map(_GRADIENT, weights))
        states = [self.state.get(param, {}) for param in weights]
        copies = list(map(self._fused_args.copies.get, map(id, weights)))
        traits: tuple[list[Any], ...] = (
            [self._step_count(state) if state else None for state in states],
            list(map(_LAYOUT, gradients)),
            list(map(_DEVICE, weights)),
            list(map(_DTYPE, weights)),
            [None if copy is None else copy.dtype for copy in copies],
        )
        columns = (range(row, row + len(weights)), weights, gradients, copies, states)
        if weights and all(each.count(each[0]) == len(each) for each in traits):
            return [self._tensor_group(group, traits[0][0], traits[1][0], *columns)]
        members = defaultdict(list)
        for key, member in zip(zip(*traits, strict=True), zip(*columns, strict=True), strict=True):
            members[key].append(member)
        return [
            self._tensor_group(group, key[0], key[1], *zip(*rows, strict=True))
            for key, rows in members.items()
        ]

    def _tensor_group(
        self, group: Group, step_count: float | None, layout: torch.layout, *members: Sequence[Any]
    ) -> TensorGroup:
        rows, weights, gradients, copies, states = members
        first, shapes = weights[0], Shapes(weights)
        if layout != torch.strided:
            self._check_sparse(group)
        if group["fused"]:
            check_fusable(weights, gradients)
            kernels = kernels_for(first.device, fused=True)
        elif layout != torch.strided or group["foreach"] not in (None, True):
            kernels = loop
        else:
            kernels = kernels_for(first.device, fused=False)
        has_copies = copies[0] is not None
        if not self._fused_args.are_cut_alike:
            shapes.check("gradient", gradients, first.dtype)
            if has_copies:
                shapes.check("16-bit copy", copies, copies[0].dtype)
        columns = []
        for name in () if step_count is None else self._state_names(group):
            try:
                columns.append(list(map(itemgetter(name), states)))
            except KeyError:
                raise ValueError(
                    f"A parameter that has been stepped lacks the state {name!r}. Load only the "
                    "state of the same optimizer, and don't turn amsgrad on during a run."
                ) from None
            shapes.check(f"state {name!r}", columns[-1], first.dtype)
        used_copies = copies if has_copies else None
        return TensorGroup(
            group, kernels, step_count, rows, weights, gradients, used_copies, states, columns
        )

    def _batch(self, tensors: TensorGroup) -> Batch:
        """Creates the state that is missing."""
        weights, gradients, columns = tensors.weights, tensors.gradients, tensors.columns
        if tensors.step_count is None and (names := self._state_names(tensors.group)):
            for weight, gradient, state in zip(weights, gradients, tensors.states, strict=True):
                state.update(self._new_state(tensors, weight, gradient))
                self.state[weight] = state
            columns = [[state[name] for state in tensors.states] for name in names]
        if weights[0].is_complex() and not gradients[0].is_sparse:
            gradients = [gradient.resolve_conj() for gradient in gradients]
            weights, gradients, *columns = (
                list(map(torch.view_as_real, column)) for column in (weights, gradients, *columns)
            )
        factor = self._fused_args.gradient_factor
        if factor is not None:
            factor = _beside(factor, weights[0])
        return Batch(weights, gradients, columns, tensors.copies, factor)


def rate_for(group: Group, weight: Tensor) -> float | Tensor:
    """The learning rate as a number, unless reading it would make the host wait for a GPU."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and not (lr.is_cpu or weight.is_cpu):
        return _beside(lr, weight)
    return float(lr)


def _beside(scalar: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    # A copy to the host must have arrived before it is read.
    return scalar.reshape(()).to(weight.device, dtype, non_blocking=not weight.is_cpu)


def _on_host(step: float | Tensor) -> Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")


def _place_loaded_state(state: State, param: Tensor, group: Group) -> None:
    """Put loaded state where, and how, a first step would have made it."""
    for key, value in state.items():
        if key == "step":
            state[key] = _on_host(value)
        elif group["fused"] and isinstance(value, Tensor) and value.shape == param.shape:
            value = state[key] = value.to_dense()
            if value.stride() != param.stride():
                state[key] = torch.empty_like(param, device=value.device).copy_(value)
