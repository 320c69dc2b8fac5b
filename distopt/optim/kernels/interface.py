"""What every set of kernels takes and does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The tensors of one call. Position i of every list belongs to one parameter.

    All are on one device, and each list has one dtype. The arithmetic is in fp32 or wider. For a
    fused kernel, no tensor is empty, and those of one parameter are dense and lie in memory in one
    order, so it needs only their addresses and lengths.

    Attributes:
        gradients: Only read.
        states: One list for each kind of state, in the order that the rule gives.
        copies: The 16-bit weights of a model whose fp32 masters are ``weights``. An element that
            isn't its master, rounded, has been edited, and is used in the master's place. The
            step writes both.
        gradient_factor: An fp32 scalar on the same device, which multiplies each gradient as it
            is read.
        scales: If the states are 8-bit codes, one list for each kind. See ``formats``.
        corrections: With these, bf16 ``weights`` are masters of 24 bits, and have no ``copies``.
    """

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    states: Sequence[Sequence[Tensor]]
    copies: Sequence[Tensor] | None = None
    gradient_factor: Tensor | None = None
    scales: Sequence[Sequence[Tensor]] = ()
    corrections: Sequence[Tensor] | None = None

    def beside_weights(self) -> list[Sequence[Tensor]]:
        """The copies or the corrections, if there are any."""
        return [each for each in (self.copies, self.corrections) if each is not None]


@dataclass(frozen=True)
class AdamRule:
    """As in torch. The states are the two moments and, with ``amsgrad``, the largest second one.

    Attributes:
        lr: A tensor is an fp32 scalar on the batch's device. The host never reads one on a GPU.
        step: Counted from 1.
        decoupled: Whether the decay shrinks the weight, as in AdamW, or joins the gradient.
        dither: For 8-bit state: ``formats.first_dither``.
    """

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    step: float
    decoupled: bool
    amsgrad: bool
    maximize: bool
    dither: float = 0.0


@dataclass(frozen=True)
class SgdRule:
    """As in torch. With momentum there is one state, the buffer, and else none.

    Attributes:
        first: The buffer holds nothing yet, and takes the gradient without dampening.
        dither: As in ``AdamRule``.
    """

    lr: float | Tensor
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool
    first: bool
    dither: float = 0.0


@dataclass(frozen=True)
class LambRule:
    """The states are Adam's moments m and v. Each weight w moves along

    ``u = m / correction1 / (sqrt(v / correction2) + eps) + weight_decay * w``.
    """

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    correction1: float
    correction2: float
    maximize: bool


class Kernels(Protocol):
    """A module with these functions. On a GPU they run on the current stream, and don't wait."""

    def adam(self, batch: Batch, rule: AdamRule) -> None: ...

    def sgd(self, batch: Batch, rule: SgdRule) -> None: ...

    def lamb_moments(self, batch: Batch, rule: LambRule) -> Tensor:
        """Update m and v. Return each parameter's sums of w² and of u², as float64 (n, 2)."""

    def lamb_apply(self, batch: Batch, rule: LambRule, step_sizes: Tensor) -> None:
        """``w -= step_sizes[i] * u``. The sizes are float64 (n,), on the batch's device."""

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Float64 (n,), of tensors with one device and dtype. Not finite if an element isn't."""
