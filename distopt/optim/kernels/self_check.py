"""Trials of a fused kernel against foreach, on small tensors like those it is about to get.

Each raises if the results differ. None draws a random number, or reads the user's tensors.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from distopt.optim.kernels import foreach, formats
from distopt.optim.kernels.interface import AdamRule, Batch, Kernels, LambRule, SgdRule

# Shorter than a vector, with a tail, and longer than a kernel's block.
_LENGTHS = (1, 37, 1024, 70_001)


def check_adam(kernels: Kernels, like: Batch, rule: AdamRule) -> None:
    # The options are the user's. The numbers are large, so that every term shows in 16 bits.
    rule = replace(rule, beta1=0.6, beta2=0.7, eps=0.2, step=2.0, lr=_rate(rule.lr))
    rule = replace(rule, weight_decay=0.4 if rule.weight_decay else 0.0)
    found, expected = _sample(like), _sample(like)
    kernels.adam(found, rule)
    foreach.adam(expected, rule)
    _compare_batches(found, expected)


def check_sgd(kernels: Kernels, like: Batch, rule: SgdRule) -> None:
    rule = replace(
        rule,
        lr=_rate(rule.lr),
        momentum=0.6 if rule.momentum else 0.0,
        dampening=0.3 if rule.dampening else 0.0,
        weight_decay=0.4 if rule.weight_decay else 0.0,
    )
    found, expected = _sample(like), _sample(like)
    kernels.sgd(found, rule)
    foreach.sgd(expected, rule)
    _compare_batches(found, expected)


def check_lamb(kernels: Kernels, like: Batch, rule: LambRule) -> None:
    rule = LambRule(0.6, 0.7, 0.2, 0.4 if rule.weight_decay else 0.0, 0.64, 0.51, rule.maximize)
    found, expected = _sample(like), _sample(like)
    weight = like.weights[0]
    sums = kernels.lamb_moments(found, rule), foreach.lamb_moments(expected, rule)
    _compare(*sums, _tolerance(like.states[0][0].dtype))
    sizes = torch.linspace(0.2, 0.5, len(_LENGTHS), dtype=torch.float64, device=weight.device)
    kernels.lamb_apply(found, rule, sizes)
    foreach.lamb_apply(expected, rule, sizes)
    _compare_batches(found, expected)


def check_sums_of_squares(kernels: Kernels, like: Tensor) -> None:
    tensors = _column(like, 1) + _column(like, 2)
    tensors[1][-1] = torch.inf
    tensors[2][5] = torch.nan
    found, expected = kernels.sums_of_squares(tensors), foreach.sums_of_squares(tensors)
    _compare(found.nan_to_num(-1.0, -1.0), expected.nan_to_num(-1.0, -1.0), 1e-5)


def _rate(like: float | Tensor) -> float | Tensor:
    return torch.full_like(like, 0.5) if isinstance(like, Tensor) else 0.5


def _column(like: Tensor, seed: int) -> list[Tensor]:
    """Values from -1 to 1, in no simple pattern."""
    angles = (torch.arange(n, dtype=torch.float32, device=like.device) + 1 for n in _LENGTHS)
    return [torch.sin(angle * seed).to(like.dtype) for angle in angles]


def _sample(like: Batch) -> Batch:
    weights, gradients = _column(like.weights[0], 1), _column(like.gradients[0], 2)
    wide = like.weights[0].new_empty(0, dtype=torch.float32)
    states = [_column(wide if like.scales else k[0], n) for n, k in enumerate(like.states, 3)]
    states[1:] = [[state.abs() for state in kind] for kind in states[1:]]
    scales = []
    for kind, model in zip(states, like.states if like.scales else (), strict=False):
        groups, its_scales = formats.encode(formats.grouped(kind, wide.dtype), model[0].dtype)
        kind[:] = formats.ungrouped(groups, kind)
        scales.append(its_scales.split(list(map(formats.count_groups, _LENGTHS))))
    copies = corrections = factor = None
    if like.copies is not None:
        copies = [weight.to(like.copies[0].dtype, copy=True) for weight in weights]
        for copy in copies:
            copy[3::7] = 0.75
    if like.corrections is not None:
        corrections = [formats.split(master)[1] for master in _column(wide, 1)]
        for weight in weights:
            weight[3::7] = 0
    if like.gradient_factor is not None:
        factor = torch.full_like(like.gradient_factor, 0.6)
    return Batch(weights, gradients, states, copies, factor, scales, corrections)


def _compare_batches(found: Batch, expected: Batch) -> None:
    for (ours, tolerance), (theirs, _) in zip(_results(found), _results(expected), strict=True):
        _compare(ours, theirs, tolerance)
    if found.copies is not None:
        # A copy that isn't exactly its master, rounded, would count as an edit at the next step.
        copies = torch.cat(list(found.copies))
        _compare(copies, torch.cat(list(found.weights)).to(copies.dtype), 0.0)


def _results(batch: Batch) -> Iterator[tuple[Tensor, float]]:
    """Each column's values, with how far they may be off."""
    weights = torch.cat(list(batch.weights))
    if batch.corrections is not None:
        yield formats.join(weights, torch.cat(list(batch.corrections))), 2.0**-14
    for column in (batch.weights, batch.gradients, *(() if batch.scales else batch.states)):
        yield torch.cat(list(column)), _tolerance(column[0].dtype)
    for codes, scales in zip(batch.states, batch.scales, strict=False):
        values = formats.decode(formats.grouped(codes, codes[0].dtype), torch.cat(list(scales)))
        # A last bit may tip one code over, but not many.
        yield values, 2.0**-5
        yield values.abs().mean(), 1e-4


def _tolerance(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _compare(found: Tensor, expected: Tensor, tolerance: float) -> None:
    close = torch.isclose(found.double(), expected.double(), rtol=tolerance, atol=tolerance)
    if not close.all():
        raise ArithmeticError(f"{int((~close).sum())} of {close.numel()} values differ")
