"""From torch's arguments to a plain optimizer, and from its groups to slots. Nothing is sent."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.zero.checks import check_membership, check_tensors
from distopt.zero.options import Options
from distopt.zero.slots import Slot, survey
from distopt.zero.stepping.wrapped import parameters_of

OPTIONS = Options(stage=1)


def build_optimizer(
    params: Iterable[Any], optimizer_class: Callable[..., Optimizer], defaults: Mapping[str, Any]
) -> Optimizer:
    if isinstance(params, Tensor | set | frozenset) or not isinstance(params, Iterable):
        raise TypeError(
            f"params is a {type(params).__name__}. Pass tensors or group dicts in an order that "
            "every rank shares, such as model.parameters() or a list."
        )
    members = list(params)
    if not members:
        raise ValueError(
            "params is an empty parameter list. If it is a generator, something has used it up: "
            "call model.parameters() again."
        )
    is_group = [isinstance(member, dict) for member in members]
    if any(is_group) and not all(is_group):
        raise TypeError("params mixes group dicts with other things. Put every tensor in a group.")
    if all(is_group) and not all("params" in group for group in members):
        raise ValueError("A group in params lacks the key 'params'. List its tensors there.")

    optimizer = optimizer_class(members, **defaults) if callable(optimizer_class) else None
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer_class is {optimizer_class!r:.80}. Pass a subclass of "
            "torch.optim.Optimizer, such as torch.optim.AdamW, and its options as keywords."
        )
    return optimizer


def check_one_type(optimizer: Optimizer) -> None:
    kinds = {f"{param.dtype} on {param.device.type}" for param in parameters_of(optimizer)}
    if not kinds:
        raise ValueError("Every group in params is empty. Pass at least one tensor.")
    if len(kinds) > 1:
        raise ValueError(
            f"The parameters must have the same dense type, and are {' and '.join(sorted(kinds))}. "
            "Build one ZeroRedundancyOptimizer for each, or use ZeroOptimizer, which takes a mix."
        )


def named_parameters(optimizer: Optimizer) -> Iterator[tuple[str, nn.Parameter]]:
    for number, group in enumerate(optimizer.param_groups):
        names = group.get("param_names", ())
        for position, param in enumerate(group["params"]):
            given = f" ({names[position]})" if position < len(names) else ""
            yield f"parameter {position} of group {number}{given}", param


def survey_groups(optimizer: Optimizer) -> list[Slot]:
    """A slot for each parameter as it is now, in the groups' order. Raises if one can't be cut."""
    # The core reads a module. This one holds plain tensors too, under names with dots.
    holder = nn.Module()
    for name, param in named_parameters(optimizer):
        _check_dense(name, param)
        holder._parameters[name] = param
    check_membership(holder, [optimizer])
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(
            "SparseAdam can't be sharded beside DDP, where the shards of a gradient are dense. "
            "Use ZeroOptimizer."
        )
    slots = survey(holder, dtype=None)
    check_tensors(slots, OPTIONS)
    return slots


def _check_dense(name: str, param: Tensor) -> None:
    if nn.parameter.is_lazy(param) or param.is_meta:
        raise ValueError(
            f"{name} has no values: it is lazy, or on the meta device. Fill the model first."
        )
    if type(param.data) is not Tensor or param.layout != torch.strided or param.is_quantized:
        raise ValueError(
            f"{name} is a {type(param.data).__name__} with the layout {param.layout}, and only "
            "plain dense tensors can be sharded. Give it to an optimizer of its own."
        )
