"""The fused ``Kernels`` for the CPU. Importing this loads numba."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.optim.kernels import cpu_loops
from distopt.optim.kernels.cpu_intrinsics import BF16, FP16, FP32, INT8, NONE
from distopt.optim.kernels.cpu_loops import BESIDE, GRADIENTS, SCALES, STATES, WEIGHTS
from distopt.optim.kernels.cpu_pieces import Pieces
from distopt.optim.kernels.interface import AdamRule, Batch, LambRule, SgdRule

_KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.int8: INT8}


def adam(batch: Batch, rule: AdamRule) -> None:
    lr = float(rule.lr)
    unbias2 = (1 - rule.beta2**rule.step) ** -0.5
    keep = 1 - lr * rule.weight_decay if rule.decoupled else 1
    terms = (rule.eps, unbias2, rule.weight_decay, keep, lr / (1 - rule.beta1**rule.step))
    _pieces(batch).run(
        cpu_loops.adam,
        (*_kinds(batch), rule.amsgrad, bool(rule.weight_decay) and not rule.decoupled),
        (_factor(batch, rule), *_betas(rule), *terms, rule.dither),
    )


def sgd(batch: Batch, rule: SgdRule) -> None:
    buffering = (rule.first, rule.nesterov) if rule.momentum else (False, False)
    lr = float(rule.lr)
    _pieces(batch).run(
        cpu_loops.sgd,
        (*_kinds(batch), bool(rule.weight_decay), *buffering),
        (
            _factor(batch, rule),
            rule.weight_decay,
            rule.momentum,
            1 - rule.dampening,
            lr,
            rule.dither,
        ),
    )


def lamb_moments(batch: Batch, rule: LambRule) -> Tensor:
    pieces = _pieces(batch)
    numbers = (_factor(batch, rule), *_betas(rule), *_direction(rule))
    pieces.run(cpu_loops.lamb_moments, _kinds(batch), numbers)
    return pieces.totals()


def lamb_apply(batch: Batch, rule: LambRule, step_sizes: Tensor) -> None:
    pieces = _pieces(batch)
    pieces.sums[:, 0] = step_sizes.numpy()[pieces.owners]
    pieces.run(cpu_loops.lamb_apply, _kinds(batch), _direction(rule))


def sums_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    pieces = Pieces({WEIGHTS: tensors})
    pieces.run(cpu_loops.sums_of_squares, (_KINDS[tensors[0].dtype],), ())
    return pieces.totals()[:, 0]


def _pieces(batch: Batch) -> Pieces:
    columns = {WEIGHTS: batch.weights, GRADIENTS: batch.gradients}
    lists = ((BESIDE, batch.beside_weights()), (STATES, batch.states), (SCALES, batch.scales))
    for first, some in lists:
        columns.update(enumerate(some, first))
    return Pieces(columns)


def _kinds(batch: Batch) -> tuple[int, ...]:
    """Of the weights, what is beside them, the gradients and the first state."""
    lists = ([batch.weights], batch.beside_weights(), [batch.gradients], batch.states)
    return tuple(_KINDS[some[0][0].dtype] if some else NONE for some in lists)


def _factor(batch: Batch, rule: AdamRule | SgdRule | LambRule) -> float:
    factor = 1.0 if batch.gradient_factor is None else batch.gradient_factor.item()
    return -factor if rule.maximize else factor


def _betas(rule: AdamRule | LambRule) -> tuple[float, ...]:
    # In fp32, 1 - 0.999 is wrong in the fifth digit.
    return rule.beta1, 1 - rule.beta1, rule.beta2, 1 - rule.beta2


def _direction(rule: LambRule) -> tuple[float, ...]:
    return rule.eps, 1 / rule.correction1, rule.correction2**-0.5, rule.weight_decay
