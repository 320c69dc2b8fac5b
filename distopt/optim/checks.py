"""What the optimizers refuse. Every check runs before a step changes anything."""

import copy
from collections.abc import Sequence
from operator import attrgetter, eq
from typing import Any

import torch
from torch import Tensor

from distopt.optim.kernels.formats import count_groups
from distopt.optim.kernels.fused import FUSED_DTYPES

Group = dict[str, Any]

_SHAPE, _DTYPE, _DEVICE = attrgetter("shape"), attrgetter("dtype"), attrgetter("device")


def check_path(name: str, group: Group) -> None:
    for option in ("capturable", "differentiable"):
        if group.get(option):
            raise ValueError(
                f"distopt.{name} can't honour {option}=True. Leave it out, or use an optimizer "
                "from torch.optim."
            )
    if group["fused"] and group["foreach"]:
        raise ValueError("fused=True and foreach=True name two different paths. Pass only one.")


def check_state_bits(name: str, group: Group, allowed: Sequence[int]) -> None:
    if (bits := group.get("state_bits", 32)) not in allowed or type(bits) is not int:
        raise ValueError(
            f"state_bits is {bits!r}. distopt.{name} takes {' or '.join(map(str, allowed))}."
        )


def check_number(name: str, value: float | Tensor, *, below: float | None = None) -> None:
    """A hyperparameter is at least 0. Only the learning rate may be on a GPU, unread."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"A tensor {name} must have one element, and has {value.numel()}.")
        if not value.is_cpu:
            if name == "lr":
                return
            raise ValueError(
                f"{name} is on {value.device}, and reading it would stall every step. Pass a float."
            )
    if not value >= 0 or (below is not None and not value < below):
        bounds = "at least 0" if below is None else f"at least 0 and below {below}"
        raise ValueError(f"{name} must be {bounds}, and is {value}.")


def check_moments(group: Group) -> None:
    if len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, and is {group['betas']}.")
    for index, beta in enumerate(group["betas"]):
        check_number(f"betas[{index}]", beta, below=1)
    check_number("eps", group["eps"])


def check_fusable(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    if weights[0].dtype not in FUSED_DTYPES:
        raise TypeError(
            f"fused=True takes float32, bfloat16 and float16, and a parameter is "
            f"{weights[0].dtype}. Put it in a group with fused=False."
        )
    kinds: set[Any] = {*map(type, weights), *map(type, gradients)}
    for kind in kinds:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"fused=True needs the address of a tensor's elements, which a {kind.__name__} "
                "doesn't have. Leave fused out."
            )


class Shapes:
    """Of weights with one device, for checking the tensors that go with them.

    A fused kernel would write outside a tensor that is too short.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._shapes = list(map(_SHAPE, weights))
        self._device = weights[0].device

    def of_groups(self) -> "Shapes":
        """For the scales of an 8-bit state."""
        scales = copy.copy(self)
        scales._shapes = [(count_groups(shape.numel()),) for shape in self._shapes]
        return scales

    def check(self, what: str, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        if (
            all(map(eq, map(_SHAPE, tensors), self._shapes))
            and set(map(_DTYPE, tensors)) == {dtype}
            and set(map(_DEVICE, tensors)) == {self._device}
        ):
            return
        for shape, tensor in zip(self._shapes, tensors, strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self._device):
                raise ValueError(
                    f"A parameter's {what} is {tuple(tensor.shape)} {tensor.dtype} on "
                    f"{tensor.device}, and should be {tuple(shape)} {dtype} on {self._device}. "
                    "Convert and move the model before the first step, and load only the state "
                    "of the same model."
                )
