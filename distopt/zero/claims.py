"""Short descriptions of models and optimizers, for the ranks to compare."""

import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.comm.agreement import Topic
from distopt.comm.side_stream import HOST
from distopt.zero.bucket import checksum
from distopt.zero.slots import Slot

SETTINGS = Topic("their arguments", "Pass the same arguments on every rank.")
MODEL = Topic("their models", "Build the same model on every rank.")
HYPERPARAMETERS = Topic(
    "their hyperparameters",
    "Set them alike on every rank: step each scheduler on all ranks, and give ReduceLROnPlateau "
    "a metric that is averaged over ranks.",
)
STATE = Topic("their optimizer's state", "Load the same state on every rank.")


def describe_model(model: nn.Module) -> dict[str, str]:
    parameters = {
        name: f"{tuple(param.shape)}{'' if param.requires_grad else ', frozen'}"
        for name, param in model.named_parameters()
    }
    buffers = {name: f"{tuple(each.shape)} {each.dtype}" for name, each in model.named_buffers()}
    return parameters | buffers


def describe_layout(slots: Iterable[Slot]) -> dict[str, str]:
    """With the options and the model's description, this decides the layout."""
    return {
        slot.name: f"{slot.dtype} on {slot.device.type}, strides {slot.strides}, unit {slot.unit}"
        + (", sparse" if slot.row_length else "")
        for slot in slots
    }


def describe_groups(
    optimizers: Sequence[Optimizer], number_of: Mapping[int, int]
) -> dict[str, Any]:
    """``number_of`` numbers the model's parameters, by their ``id``."""
    description: dict[str, Any] = {}
    groups = ((optimizer, group) for optimizer in optimizers for group in optimizer.param_groups)
    for number, (optimizer, group) in enumerate(groups):
        members = [number_of.get(id(param)) for param in group["params"]]
        description[f"the optimizer of group {number}"] = type(optimizer).__name__
        description[f"the list of parameters in group {number}"] = (
            f"{len(members)} long, with the checksum {zlib.crc32(repr(members).encode())}"
        )
        for key in sorted(group.keys() - {"params", "param_names"}):
            description[f"{key} in group {number}"] = _plain(group[key])
    return description


def describe_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Reads every tensor, which waits for the device. ``state`` is keyed by the name to show."""
    summed = torch.utils._pytree.tree_map_only(Tensor, checksum, dict(state))
    return {name: _plain(value) for name, value in sorted(summed.items())}


def _plain(value: object) -> object:
    """A value whose ``repr`` is the same in every process that holds an equal one."""
    if isinstance(value, Tensor):
        # Reading a rate that is kept on a GPU would make the host wait at every step.
        return value.tolist() if value.device == HOST and value.numel() < 8 else "a tensor"
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    if isinstance(value, int | str | torch.dtype | None):
        return value
    return f"a {type(value).__name__}"
