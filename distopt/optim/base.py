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

from distopt.optim import state_bits
from distopt.optim.checks import (
    Group,
    Shapes,
    check_fusable,
    check_number,
    check_path,
    check_state_bits,
)
from distopt.optim.kernels import loop
from distopt.optim.kernels.choice import kernels_for, require_some_compiler
from distopt.optim.kernels.interface import Batch, Kernels
from distopt.optim.shard import FusedStepArgs

State = dict[str, Any]

# These say how a step is computed and its state is stored, so a checkpoint doesn't change them.
_PATH_OPTIONS = ("foreach", "fused", "capturable", "differentiable", "state_bits")
# Older versions of torch didn't save these.
_LATER_OPTIONS = ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")
_GRADIENT, _LAYOUT, _DEVICE, _DTYPE = map(attrgetter, ("grad", "layout", "device", "dtype"))


@dataclass(frozen=True)
class TensorGroup:
    """Parameters that one kernel call can step: alike in group, device, dtype and step count.

    Attributes:
        step_count: The steps they have taken, or None with no state. SGD counts only in 8 bits.
        rows: Their places among all the parameters that have a gradient.
        states: Each one's entry in ``optimizer.state``, or a new dict.
        columns: The tensors under each of the state's keys. Empty if they have none.
    """

    group: Group
    kernels: Kernels
    step_count: float | None
    rows: Sequence[int]
    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    copies: Sequence[Tensor] | None
    corrections: Sequence[Tensor] | None
    states: Sequence[State]
    columns: Sequence[list[Tensor]]


@dataclass(frozen=True)
class _Uncast:
    """Keeps a tensor from torch's load, which casts all state to its parameter's dtype."""

    tensor: Tensor


class ShardableOptimizer(Optimizer, ABC):
    """An optimizer with three paths, each of which honours ``FusedStepArgs``.

    Nothing is remembered by a tensor's identity: ZeRO brings other pieces to each call.
    """

    _fused_args = FusedStepArgs()
    _state_bits: tuple[int, ...] = (32,)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options = {**self.defaults, **param_group}
            self._check_group(options)
            if options["fused"]:
                require_some_compiler()
        super().add_param_group(param_group)
        if state_bits.bits_of(group := self.param_groups[-1]) == 8:
            try:
                state_bits.check_codable([p for p in group["params"] if p.requires_grad])
            except TypeError:
                self.param_groups.pop()
                raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does. State is converted to the ``state_bits`` of this optimizer."""
        with self.register_load_state_dict_pre_hook(_in_own_bits):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict ends here, with the groups that it is replacing still in place.
        for old, new in zip(getattr(self, "param_groups", ()), state["param_groups"], strict=False):
            own = {key: old[key] for key in _PATH_OPTIONS if key in old}
            new.pop("state_bits", None)
            new.update(own)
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
        check_state_bits(type(self).__name__, group, self._state_bits)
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
        return {"step": _on_host(0), **self._zero_moments(tensors, weight)}

    def _zero_moments(self, tensors: TensorGroup, like: Tensor) -> State:
        names = self._state_names(tensors.group)
        if state_bits.bits_of(tensors.group) == 8:
            return {k: v for name in names for k, v in state_bits.zeros(name, like).items()}
        dtype = like.dtype if tensors.corrections is None else torch.float32
        return {name: torch.zeros_like(like, dtype=dtype) for name in names}

    def _state_keys(self, group: Group) -> Sequence[str]:
        """In 8 bits, those of the codes and then those of the scales."""
        names = self._state_names(group)
        if state_bits.bits_of(group) == 32:
            return names
        return [keys[name] for keys in (state_bits.CODES, state_bits.SCALES) for name in names]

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
        corrections = list(map(self._fused_args.corrections.get, map(id, weights)))
        traits: tuple[list[Any], ...] = (
            [self._step_count(state) if state else None for state in states],
            list(map(_LAYOUT, gradients)),
            list(map(_DEVICE, weights)),
            list(map(_DTYPE, weights)),
            list(map(_DTYPE, gradients)),
            [None if copy is None else copy.dtype for copy in copies],
            [correction is None for correction in corrections],
        )
        columns = (range(row, row + len(weights)), weights, gradients, copies, corrections, states)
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
        rows, weights, gradients, copies, corrections, states = members
        first, shapes, is_coded = weights[0], Shapes(weights), state_bits.bits_of(group) == 8
        has_copies, is_split = copies[0] is not None, corrections[0] is not None
        if layout != torch.strided:
            self._check_sparse(group)
        if is_coded and step_count is None:
            state_bits.check_codable(weights)
        if group["fused"]:
            check_fusable(weights, gradients)
            kernels = kernels_for(first.device, fused=True)
        elif layout == torch.strided and (group["foreach"] in (None, True) or is_coded or is_split):
            kernels = kernels_for(first.device, fused=False)
        else:
            kernels = loop
        if not self._fused_args.are_cut_alike:
            shapes.check("gradient", gradients, first.dtype)
            if has_copies:
                shapes.check("16-bit copy", copies, copies[0].dtype)
        columns, of_scales = [], shapes.of_groups() if is_coded else shapes
        for key in () if step_count is None else self._state_keys(group):
            try:
                columns.append(list(map(itemgetter(key), states)))
            except KeyError:
                raise ValueError(
                    f"A parameter that has been stepped lacks the state {key!r}. Load only the "
                    "state of the same optimizer, and don't turn amsgrad on or change state_bits "
                    "during a run."
                ) from None
            dtype = state_bits.DTYPES.get(key, torch.float32 if is_split else first.dtype)
            fitting = of_scales if key in state_bits.SCALE_KEYS else shapes
            fitting.check(f"state {key!r}", columns[-1], dtype)
        beside = copies if has_copies else None, corrections if is_split else None
        return TensorGroup(
            group, kernels, step_count, rows, weights, gradients, *beside, states, columns
        )

    def _batch(self, tensors: TensorGroup) -> Batch:
        """Creates the state that is missing."""
        weights, gradients, columns = tensors.weights, tensors.gradients, tensors.columns
        if tensors.step_count is None and (keys := self._state_keys(tensors.group)):
            for weight, gradient, state in zip(weights, gradients, tensors.states, strict=True):
                state.update(self._new_state(tensors, weight, gradient))
                self.state[weight] = state
            columns = [[state[key] for state in tensors.states] for key in keys]
        if weights[0].is_complex() and not gradients[0].is_sparse:
            gradients = [gradient.resolve_conj() for gradient in gradients]
            weights, gradients, *columns = (
                list(map(torch.view_as_real, column)) for column in (weights, gradients, *columns)
            )
        factor = self._fused_args.gradient_factor
        if factor is not None:
            factor = _beside(factor, weights[0])
        kinds = len(self._state_names(tensors.group))
        states, scales = columns[:kinds], columns[kinds:]
        return Batch(
            weights, gradients, states, tensors.copies, factor, scales, tensors.corrections
        )


def bits_for(optimizer: Optimizer, group: Group) -> int | None:
    """To which a loaded state is converted. None for an optimizer that we don't know."""
    if isinstance(optimizer, ShardableOptimizer):
        return state_bits.bits_of(group)
    return 32 if type(optimizer).__module__.startswith("torch.optim.") else None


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


def _in_own_bits(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """One parameter at a time, so that the device never holds the state in other bits."""
    states = dict(saved["state"])
    for group, source in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for param, number in zip(group["params"], source["params"], strict=False):
            if number in states:
                own = state_bits.converted(
                    states[number], state_bits.bits_of(group), param.stride()
                )
                coded = own.keys() & state_bits.DTYPES.keys()
                states[number] = own | {key: _Uncast(own[key].to(param.device)) for key in coded}
    return {**saved, "state": states}


def _place_loaded_state(state: State, param: Tensor, group: Group) -> None:
    """Put loaded state where, and how, a first step would have made it."""
    for key, value in state.items():
        if key == "step":
            state[key] = _on_host(value)
        elif key in state_bits.DTYPES:
            state[key] = value.tensor if isinstance(value, _Uncast) else value
        elif group["fused"] and isinstance(value, Tensor) and value.shape == param.shape:
            value = state[key] = value.to_dense()
            if value.stride() != param.stride():
                state[key] = torch.empty_like(param, device=value.device).copy_(value)
