"""LAMB: Adam's direction, with a step whose length is set for each tensor."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt.optim.base import ShardableOptimizer, TensorGroup, rate_for
from distopt.optim.checks import Group, check_moments, check_number
from distopt.optim.kernels.interface import Batch, LambRule
from distopt.optim.kernels.rows import join_rows, take_rows

_DEFAULT_BOUNDS = {"paper": (0.0, math.inf), "deepspeed": (0.01, 10.0)}


class Lamb(ShardableOptimizer):
    """LAMB (You et al., 2019), for large batches. Each tensor moves by ``lr`` times its own norm.

    With :class:`Adam`'s moments m and v, at step t, and for each tensor::

        u = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        c = clamp(norm(w) / norm(u), min_coeff, max_coeff)    # 1 if either norm is 0
        w -= lr * c * u

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate. A tensor on a GPU is never read by the host.
        betas: How slowly m and v forget.
        eps: Keeps the divisor above 0.
        weight_decay: See u above.
        min_coeff: The least c. By default there is none, or 0.01 for ``"deepspeed"``.
        max_coeff: The greatest c. By default there is none, or 10 for ``"deepspeed"``.
        bias_correction: ``False`` leaves out both ``1 - beta**t``.
        variant: ``"deepspeed"`` builds u from the uncorrected m and v, and multiplies the step by
            ``sqrt(1 - beta2**t) / (1 - beta1**t)`` instead.
        maximize: Climb the gradient.
        foreach: ``False`` steps one tensor at a time. The default is foreach, on every device.
        fused: ``True`` steps in two passes over memory. It needs numba on the CPU, Triton on CUDA.

    Example:
        >>> import torch, distopt
        >>> weight = torch.nn.Parameter(torch.tensor([30.0, 40.0]))
        >>> optimizer = distopt.Lamb([weight], lr=0.1, weight_decay=0)
        >>> weight.grad = torch.tensor([0.5, 0.0])
        >>> optimizer.step()
        >>> weight.data
        tensor([25., 40.])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        min_coeff: float | None = None,
        max_coeff: float | None = None,
        bias_correction: bool = True,
        variant: Literal["paper", "deepspeed"] = "paper",
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "min_coeff": min_coeff,
            "max_coeff": max_coeff,
            "bias_correction": bias_correction,
            "variant": variant,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_moments(group)
        if group["variant"] not in _DEFAULT_BOUNDS:
            raise ValueError(f"variant must be 'paper' or 'deepspeed', not {group['variant']!r}.")
        least, greatest = _bounds(group)
        check_number("min_coeff", least)
        if not least <= greatest:
            raise ValueError(f"max_coeff must be at least min_coeff, {least}, and is {greatest}.")

    def _state_names(self, group: Group) -> Sequence[str]:
        return ("exp_avg", "exp_avg_sq")

    def _update(self, work: Sequence[tuple[TensorGroup, Batch]]) -> None:
        rules = [_rule(tensors.group, self._count_step(tensors)) for tensors, _ in work]
        parts = [
            (tensors.rows, tensors.kernels.lamb_moments(batch, rule))
            for (tensors, batch), (rule, _) in zip(work, rules, strict=True)
        ]
        for (tensors, batch), (rule, correction), sums in zip(
            work, rules, self._over_shards(parts), strict=True
        ):
            weight_norms, direction_norms = sums.sqrt().unbind(1)
            ratios = (weight_norms / direction_norms).clamp(*_bounds(tensors.group))
            ratios = torch.where((weight_norms == 0) | (direction_norms == 0), 1.0, ratios)
            sizes = ratios * correction * rate_for(tensors.group, batch.weights[0])
            tensors.kernels.lamb_apply(batch, rule, sizes)

    def _over_shards(self, parts: Sequence[tuple[Sequence[int], Tensor]]) -> list[Tensor]:
        """The sums of whole tensors, from those of this rank's pieces, in one collective."""
        if self._fused_args.sum_over_shards is None:
            return [sums for _, sums in parts]
        device = parts[0][1].device if parts else torch.device("cpu")
        table = join_rows(parts, (sum(len(rows) for rows, _ in parts), 2), device)
        table = self._fused_args.sum_over_shards(table)
        return [take_rows(table, rows).to(sums.device) for rows, sums in parts]


def _bounds(group: Group) -> tuple[float, float]:
    least, greatest = _DEFAULT_BOUNDS[group["variant"]]
    return (
        least if group["min_coeff"] is None else group["min_coeff"],
        greatest if group["max_coeff"] is None else group["max_coeff"],
    )


def _rule(group: Group, step: float) -> tuple[LambRule, float]:
    """The rule for u, and the part of the bias correction that stays outside it."""
    beta1, beta2 = map(float, group["betas"])
    first, second, outside = 1.0, 1.0, 1.0
    if group["bias_correction"] and group["variant"] == "paper":
        first, second = 1 - beta1**step, 1 - beta2**step
    elif group["bias_correction"]:
        outside = math.sqrt(1 - beta2**step) / (1 - beta1**step)
    eps, decay = float(group["eps"]), float(group["weight_decay"])
    return LambRule(beta1, beta2, eps, decay, first, second, bool(group["maximize"])), outside
