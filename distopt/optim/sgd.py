"""Stochastic gradient descent, with momentum."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt.optim.base import ShardableOptimizer, State, TensorGroup, rate_for
from distopt.optim.checks import Group, check_number
from distopt.optim.kernels.formats import first_dither
from distopt.optim.kernels.interface import Batch, SgdRule
from distopt.optim.state_bits import CODES, bits_of, bits_option

_BUFFER = "momentum_buffer"


class SGD(ShardableOptimizer):
    """``torch.optim.SGD``, with bounded temporaries and an optional fused kernel.

    The arguments, groups and state dict are torch's. With gradient g::

        b = momentum * b + (1 - dampening) * g    # b = g at the first step
        w -= lr * b

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate. A tensor on a GPU is never read by the host.
        momentum: How slowly b forgets. At 0 there is no state.
        dampening: How much of g is kept out of b.
        weight_decay: ``weight_decay * w`` is added to g.
        nesterov: Move along ``g + momentum * b``.
        maximize: Climb the gradient.
        foreach: ``False`` steps one tensor at a time. The default is foreach, on every device.
        differentiable: Refused if true.
        fused: ``True`` steps in one pass over memory. It needs numba on the CPU, Triton on CUDA.
        state_bits: 8 keeps each element of the state in one byte, with a scale for every 32.

    Example:
        >>> import torch, distopt
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = distopt.SGD([weight], lr=0.1, momentum=0.5)
        >>> weight.grad = torch.tensor([1.0, -2.0])
        >>> optimizer.step()
        >>> optimizer.step()
        >>> weight.data
        tensor([0.7500, 1.5000])
    """

    _state_bits = (32, 8)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 32,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")
        super().__init__(params, defaults | bits_option(state_bits))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_number("momentum", group["momentum"])

    def _check_sparse(self, group: Group) -> None:
        if group["fused"] or group["weight_decay"] or bits_of(group) == 8:
            raise RuntimeError(
                "SGD takes sparse gradients only without fused=True and without weight decay, and "
                "in 32 bits. Put such parameters in a group with fused=False, weight_decay=0 and "
                "state_bits=32."
            )

    def _state_names(self, group: Group) -> Sequence[str]:
        return (_BUFFER,) if group["momentum"] else ()

    def _step_count(self, state: State) -> float | None:
        if CODES[_BUFFER] not in state:
            return None if state.get(_BUFFER) is None else 1
        # Only the dither needs a count, so a state that comes from 32 bits has none.
        state.setdefault("step", 1)
        return super()._step_count(state)

    def _new_state(self, tensors: TensorGroup, weight: Tensor, gradient: Tensor) -> State:
        if bits_of(tensors.group) == 8:
            return super()._new_state(tensors, weight, gradient)
        return self._zero_moments(tensors, gradient if gradient.is_sparse else weight)

    def _batch(self, tensors: TensorGroup) -> Batch:
        if tensors.gradients[0].layout == torch.strided:
            # Sparse gradients leave a sparse buffer, which can't take a dense one.
            for buffers in tensors.columns:
                for index in [i for i, buffer in enumerate(buffers) if buffer.is_sparse]:
                    buffers[index] = tensors.states[index][_BUFFER] = buffers[index].to_dense()
        return super()._batch(tensors)

    def _update(self, work: Sequence[tuple[TensorGroup, Batch]]) -> None:
        for tensors, batch in work:
            group = tensors.group
            rule = SgdRule(
                lr=rate_for(group, batch.weights[0]),
                momentum=float(group["momentum"]),
                dampening=float(group["dampening"]),
                weight_decay=float(group["weight_decay"]),
                nesterov=bool(group["nesterov"]),
                maximize=bool(group["maximize"]),
                first=tensors.step_count is None,
                dither=first_dither(tensors.step_count or 0),
            )
            if batch.scales:
                self._count_step(tensors)
            tensors.kernels.sgd(batch, rule)
