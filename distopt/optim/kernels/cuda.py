"""The fused kernels for a GPU: launchers for the Triton code, with the functions of ``Kernels``.

A call is one small copy and one launch, or two for sums, however many tensors it takes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from distopt.optim.kernels import triton_steps, triton_sums
from distopt.optim.kernels.interface import AdamRule, Batch, LambRule, SgdRule
from distopt.optim.kernels.triton_table import Operand, Table

# Elements for one program.
STEP_BLOCK = 1024
# With only one operand, a program needs more elements to keep as many bytes in flight.
SUM_BLOCK = 4096
# How many blocks' sums a program adds at a time.
SUM_TILE = 1024

_STORED_AS = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
    torch.int8: tl.int8,
}


def adam(batch: Batch, rule: AdamRule) -> None:
    if not batch.weights:
        return
    table = _table(batch)
    table.launch(
        triton_steps.adam,
        (table.blocks,),
        **_rate(rule.lr),
        **_gradient_terms(batch, rule.maximize),
        **_averages(rule),
        **_corrections(1 - rule.beta1**rule.step, 1 - rule.beta2**rule.step),
        eps=float(rule.eps),
        gradient_decay=0.0 if rule.decoupled else float(rule.weight_decay),
        weight_decay=float(rule.weight_decay) if rule.decoupled else 0.0,
        first_dither=float(rule.dither),
        AMSGRAD=bool(rule.amsgrad),
        **_format(batch),
    )


def sgd(batch: Batch, rule: SgdRule) -> None:
    if not batch.weights:
        return
    table = _table(batch)
    table.launch(
        triton_steps.sgd,
        (table.blocks,),
        **_rate(rule.lr),
        **_gradient_terms(batch, rule.maximize),
        momentum=float(rule.momentum),
        undamped=float(1 - rule.dampening),
        weight_decay=float(rule.weight_decay),
        first_dither=float(rule.dither),
        BUFFER=bool(batch.states),
        FIRST=bool(batch.states and rule.first),
        NESTEROV=bool(rule.nesterov),
        **_format(batch),
    )


def lamb_moments(batch: Batch, rule: LambRule) -> Tensor:
    if not batch.weights:
        return torch.zeros(0, 2, dtype=torch.float64)
    table = _table(batch)
    return _sums(
        table,
        triton_steps.lamb_moments,
        width=2,
        **_gradient_terms(batch, rule.maximize),
        **_averages(rule),
        **_lamb_terms(rule),
        **_format(batch),
    )


def lamb_apply(batch: Batch, rule: LambRule, step_sizes: Tensor) -> None:
    if not batch.weights:
        return
    table = _table(batch)
    table.launch(
        triton_steps.lamb_apply,
        (table.blocks,),
        step_sizes=step_sizes.contiguous(),
        **_lamb_terms(rule),
        **_format(batch),
    )


def sums_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0, dtype=torch.float64)
    dtype = _stored_as(tensors[0].dtype)
    packed = [tensor.contiguous() for tensor in tensors]
    table = Table([(packed, 16)], SUM_BLOCK)
    return _sums(table, triton_sums.squares_by_block, width=1, DTYPE=dtype).view(-1)


def _table(batch: Batch) -> Table:
    def operand(tensors: Sequence[Tensor] | None) -> Operand:
        is_narrower = tensors and tensors[0].itemsize < batch.weights[0].itemsize
        return tensors, 8 if is_narrower else 16

    beside = next(iter(batch.beside_weights()), None)
    operands = list(map(operand, (batch.weights, beside, batch.gradients)))
    for states, scales in itertools.zip_longest(batch.states, batch.scales):
        operands += [operand(states), (scales, 1)]
    return Table(operands, STEP_BLOCK)


def _sums(table: Table, kernel: Any, *, width: int, **arguments: Any) -> Tensor:
    """Run a kernel that leaves ``width`` sums for each block, and add those up by tensor."""
    sums = torch.empty(table.blocks, width, dtype=torch.float64, device=table.device)
    totals = torch.empty(table.count, width, dtype=torch.float64, device=table.device)
    if not table.blocks:
        return totals.zero_()
    table.launch(kernel, (table.blocks,), sums=sums, **arguments)
    table.launch(
        triton_sums.add_up_blocks,
        (table.count, width),
        sums=sums,
        totals=totals,
        WIDTH=width,
        TILE=SUM_TILE,
    )
    return totals


def _stored_as(dtype: torch.dtype) -> Any:
    if dtype not in _STORED_AS:
        raise TypeError(
            f"The fused kernels take float32, bfloat16 and float16, not {dtype}. "
            "Leave out fused=True."
        )
    return _STORED_AS[dtype]


def _format(batch: Batch) -> dict[str, Any]:
    dtype = batch.weights[0].dtype
    optional = {"BESIDE": batch.beside_weights(), "STATE": batch.states}
    return {
        "DTYPE": _stored_as(dtype),
        "GRAD": _stored_as(batch.gradients[0].dtype),
        **{name: _stored_as(some[0][0].dtype) if some else None for name, some in optional.items()},
        # One vector of 16 bytes for each of a warp's 32 threads. With two, Adam may spill on a T4.
        "num_warps": STEP_BLOCK * dtype.itemsize // (16 * 32),
        # Left to itself, NVIDIA's assembler may spill a register to fit one more block.
        **({} if torch.version.hip else {"maxnreg": 128}),
    }


def _rate(lr: float | Tensor) -> dict[str, Any]:
    if isinstance(lr, Tensor):
        return {"lr": 1.0, "lr_scalar": lr}
    return {"lr": float(lr), "lr_scalar": None}


def _gradient_terms(batch: Batch, maximize: bool) -> dict[str, Any]:
    return {"sign": -1.0 if maximize else 1.0, "factor": batch.gradient_factor}


def _averages(rule: AdamRule | LambRule) -> dict[str, float]:
    beta1, beta2 = float(rule.beta1), float(rule.beta2)
    return {"beta1": beta1, "rest1": 1 - beta1, "beta2": beta2, "rest2": 1 - beta2}


def _corrections(correction1: float, correction2: float) -> dict[str, float]:
    return {
        "inverse_correction1": 1 / float(correction1),
        "inverse_root_correction2": 1 / math.sqrt(correction2),
    }


def _lamb_terms(rule: LambRule) -> dict[str, float]:
    corrections = _corrections(rule.correction1, rule.correction2)
    return {"eps": float(rule.eps), "weight_decay": float(rule.weight_decay), **corrections}
