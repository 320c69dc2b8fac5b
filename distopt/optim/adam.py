"""Adam and AdamW."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt.optim.base import ShardableOptimizer, TensorGroup, rate_for
from distopt.optim.checks import Group, check_moments
from distopt.optim.kernels.formats import first_dither
from distopt.optim.kernels.interface import AdamRule, Batch
from distopt.optim.state_bits import bits_option


class Adam(ShardableOptimizer):
    """``torch.optim.Adam``, with bounded temporaries and an optional fused kernel.

    The arguments, groups and state dict are torch's. With gradient g, at step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate. A tensor on a GPU is never read by the host.
        betas: How slowly m and v forget.
        eps: Keeps the divisor above 0.
        weight_decay: ``weight_decay * w`` is added to g.
        amsgrad: Divide by the largest v so far.
        foreach: ``False`` steps one tensor at a time. The default is foreach, on every device.
        maximize: Climb the gradient.
        capturable: Refused if true.
        differentiable: Refused if true.
        fused: ``True`` steps in one pass over memory. It needs numba on the CPU, Triton on CUDA.
        decoupled_weight_decay: Decay as :class:`AdamW` does.
        state_bits: 8 keeps each element of the state in one byte, with a scale for every 32.

    Example:
        >>> import torch, distopt
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = distopt.Adam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([5.0, -0.01])
        >>> optimizer.step()
        >>> weight.data
        tensor([0.9000, 1.1000])
    """

    _state_bits = (32, 8)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_bits: int = 32,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults | bits_option(state_bits))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_moments(group)

    def _state_names(self, group: Group) -> Sequence[str]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]

    def _update(self, work: Sequence[tuple[TensorGroup, Batch]]) -> None:
        for tensors, batch in work:
            group = tensors.group
            rule = AdamRule(
                lr=rate_for(group, batch.weights[0]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=float(group["eps"]),
                weight_decay=float(group["weight_decay"]),
                step=self._count_step(tensors),
                decoupled=bool(group["decoupled_weight_decay"]),
                amsgrad=bool(group["amsgrad"]),
                maximize=bool(group["maximize"]),
                dither=first_dither(tensors.step_count or 0),
            )
            tensors.kernels.adam(batch, rule)


class AdamW(Adam):
    """``torch.optim.AdamW``: :class:`Adam` whose decay is ``w *= 1 - lr * weight_decay``.

    Example:
        >>> import torch, distopt
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = distopt.AdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.grad = torch.tensor([5.0, 0.0])
        >>> optimizer.step()
        >>> weight.data
        tensor([0.8500, 0.9500])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 32,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            state_bits=state_bits,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
