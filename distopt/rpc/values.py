"""Copy and compare what an optimizer keeps: a group's options, and its state."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

Options = dict[str, Any]

_SCALARS = frozenset({bool, int, float, str, type(None)})


def copied(value: Any) -> Any:
    """A copy that later steps leave alone. Tensors go to the CPU, which needs no device map."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (list, tuple):
        return kind(map(copied, value))
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value.copy() if isinstance(value, numpy.ndarray) else value


def same(one: Any, other: Any) -> bool:
    """``==``, but also for tensors and arrays, at any depth."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and not changes(one, other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, numpy.ndarray) or isinstance(other, numpy.ndarray):
        return numpy.array_equal(one, other)
    return isinstance(one, Tensor) == isinstance(other, Tensor) and bool(one == other)


def options_of(group: Mapping[str, Any]) -> Options:
    """A copy of all that a group holds beside its parameters."""
    return {
        key: value if type(value) in _SCALARS else copied(value)  # each step comes here
        for key, value in group.items()
        if key != "params"
    }


def changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of ``after`` that are new or different."""
    return {
        key: value
        for key, value in after.items()
        if key not in before or not (before[key] is value or same(before[key], value))
    }
