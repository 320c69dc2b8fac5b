"""The updates as ``torch._foreach`` calls, a chunk at a time. Any strides, dtype and device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from distopt.optim.kernels import formats
from distopt.optim.kernels.chunks import Columns, chunks
from distopt.optim.kernels.interface import AdamRule, Batch, LambRule, SgdRule
from distopt.optim.kernels.layout import columns_of, map_columns


def adam(batch: Batch, rule: AdamRule) -> None:
    for _, weights, states, gradients in _each(batch, rule.maximize, rule.dither):
        means, squares = states[:2]
        if rule.weight_decay and rule.decoupled:
            torch._foreach_mul_(weights, 1 - rule.lr * rule.weight_decay)
        elif rule.weight_decay:
            gradients[:] = torch._foreach_add(gradients, weights, alpha=rule.weight_decay)
        _update_moments(means, squares, gradients, rule)
        if rule.amsgrad:
            torch._foreach_maximum_(states[2], squares)
            squares = states[2]
        divisors = _divisors(squares, 1 - rule.beta2**rule.step, rule.eps)
        size = -rule.lr / (1 - rule.beta1**rule.step)
        if isinstance(size, Tensor):
            torch._foreach_addcdiv_(weights, torch._foreach_mul(means, size), divisors)
        else:
            torch._foreach_addcdiv_(weights, means, divisors, size)
        del divisors


def sgd(batch: Batch, rule: SgdRule) -> None:
    for _, weights, states, directions in _each(batch, rule.maximize, rule.dither):
        if rule.weight_decay:
            directions[:] = torch._foreach_add(directions, weights, alpha=rule.weight_decay)
        if rule.momentum:
            (buffers,) = states
            if rule.first:
                torch._foreach_copy_(buffers, directions)
            else:
                torch._foreach_mul_(buffers, rule.momentum)
                torch._foreach_add_(buffers, directions, alpha=1 - rule.dampening)
            if rule.nesterov:
                directions[:] = torch._foreach_add(directions, buffers, alpha=rule.momentum)
            else:
                directions[:] = buffers
        if isinstance(rule.lr, Tensor):
            torch._foreach_sub_(weights, torch._foreach_mul(directions, rule.lr))
        else:
            torch._foreach_add_(weights, directions, alpha=-rule.lr)


def lamb_moments(batch: Batch, rule: LambRule) -> Tensor:
    stored = batch.states[0][0]
    sums = torch.zeros(len(batch.weights), 2, dtype=torch.float64, device=stored.device)
    for rows, weights, (means, squares), gradients in _each(batch, rule.maximize):
        _update_moments(means, squares, gradients, rule)
        if stored.dtype != weights[0].dtype:
            # The norm must be that of the direction which lamb_apply will find.
            for moments in (means, squares):
                torch._foreach_copy_(moments, _converted(moments, stored.dtype))
        sums[rows, 0] += _sums_of_squares(weights)
        sums[rows, 1] += _sums_of_squares(_lamb_directions(weights, means, squares, rule))
    return sums


def lamb_apply(batch: Batch, rule: LambRule, step_sizes: Tensor) -> None:
    for rows, weights, (means, squares), _ in _each(
        replace(batch, gradients=(), gradient_factor=None)
    ):
        sizes = step_sizes[rows].to(weights[0].dtype).unbind()
        torch._foreach_addcmul_(weights, _lamb_directions(weights, means, squares, rule), sizes, -1)


def sums_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device if tensors else None
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    for rows, (parts,) in chunks([tensors]):
        sums[rows] += _sums_of_squares(parts)
    return sums


def _sums_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    # In fp32 the squares may overflow, and a long sum comes out low.
    dtype = torch.promote_types(tensors[0].dtype, torch.float64)
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype)).square_()


def _update_moments(
    means: list[Tensor], squares: list[Tensor], gradients: list[Tensor], rule: AdamRule | LambRule
) -> None:
    """Empties the list of gradients, so that temporary ones are freed."""
    torch._foreach_lerp_(means, gradients, 1 - rule.beta1)
    torch._foreach_mul_(squares, rule.beta2)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - rule.beta2)
    gradients.clear()


def _divisors(squares: list[Tensor], correction: float, eps: float) -> list[Tensor]:
    divisors = list(torch._foreach_sqrt(squares))
    torch._foreach_div_(divisors, correction**0.5)
    torch._foreach_add_(divisors, eps)
    return divisors


def _lamb_directions(
    weights: list[Tensor], means: list[Tensor], squares: list[Tensor], rule: LambRule
) -> list[Tensor]:
    divisors = _divisors(squares, rule.correction2, rule.eps)
    directions = list(torch._foreach_mul(weights, rule.weight_decay))
    torch._foreach_addcdiv_(directions, means, divisors, 1 / rule.correction1)
    return directions


def _each(
    batch: Batch, negate: bool = False, dither: float = 0.0
) -> Iterator[tuple[slice, list[Tensor], Columns, list[Tensor]]]:
    """Each chunk's rows, weights, states and gradients, in fp32 or wider.

    What the caller changes in the weights and states is stored. The lists are emptied before the
    next chunk is made, so one chunk's temporaries exist at a time.
    """
    dtype = torch.promote_types(batch.weights[0].dtype, torch.float32)
    groups_done: Counter[int] = Counter()
    with _flat_if_coded(batch) as batch:
        for rows, (stored, *columns) in chunks([each for each in columns_of(batch) if each]):
            gradients = _converted(columns.pop(0), dtype) if batch.gradients else []
            beside = columns.pop() if batch.beside_weights() else []
            if batch.gradient_factor is not None:
                factor = -batch.gradient_factor if negate else batch.gradient_factor
                gradients[:] = torch._foreach_mul(gradients, factor)
            elif negate:
                gradients[:] = torch._foreach_neg(gradients)
            with _weights(batch, stored, beside, dtype) as weights:
                if batch.scales:
                    scales = _next_scales(batch, rows, stored, groups_done)
                    opened = _decoded(columns, scales, dither)
                else:
                    opened = _widened(columns, dtype)
                with opened as states:
                    yield rows, weights, states, gradients
                    gradients.clear()
            for column in (weights, *states):
                column.clear()


@contextmanager
def _weights(
    batch: Batch, stored: list[Tensor], beside: list[Tensor], dtype: torch.dtype
) -> Iterator[list[Tensor]]:
    if batch.corrections is not None:
        yield (masters := list(map(formats.join, stored, beside)))
        halves = zip(*map(formats.split, masters), strict=True)
        for column, results in zip((stored, beside), halves, strict=True):
            torch._foreach_copy_(column, results)
        return
    with _widened([stored], dtype) as (weights,):
        for weight, copy in zip(weights, beside, strict=False):
            torch.where(weight.to(copy.dtype) == copy, weight, copy, out=weight)
        yield weights
    if beside:
        torch._foreach_copy_(beside, weights)


@contextmanager
def _widened(columns: Columns, dtype: torch.dtype) -> Iterator[Columns]:
    yield (wide := [_converted(column, dtype) for column in columns])
    for column, results in zip(columns, wide, strict=True):
        if results is not column:
            torch._foreach_copy_(column, results)


@contextmanager
def _decoded(codes: Columns, scales: Columns, dither: float) -> Iterator[Columns]:
    offset = formats.dither(dither, codes[0][0].device)
    wide = [
        formats.decode(formats.grouped(column, column[0].dtype), torch.cat(its_scales))
        for column, its_scales in zip(codes, scales, strict=True)
    ]
    yield list(map(formats.ungrouped, wide, codes))
    for column, its_scales, values in zip(codes, scales, wide, strict=True):
        new_codes, new_scales = formats.encode(values, column[0].dtype, offset)
        torch._foreach_copy_(column, formats.ungrouped(new_codes, column))
        torch._foreach_copy_(its_scales, new_scales.split(list(map(len, its_scales))))


def _next_scales(batch: Batch, rows: slice, parts: list[Tensor], done: Counter[int]) -> Columns:
    """Those of a chunk. A long row comes in several, and ``done`` keeps the place in it."""
    ranges = {}
    for row, part in enumerate(parts, rows.start):
        ranges[row] = slice(done[row], done[row] + formats.count_groups(len(part)))
        done[row] = ranges[row].stop
    return [[kind[row][each] for row, each in ranges.items()] for kind in batch.scales]


@contextmanager
def _flat_if_coded(batch: Batch) -> Iterator[Batch]:
    """In the order of the codes' addresses. Only a tensor that lies otherwise is copied."""
    if not batch.scales:
        yield batch
        return
    orders = [formats.address_order(codes.stride()) for codes in batch.states[0]]
    ordered = map_columns(replace(batch, scales=()), lambda c: list(map(Tensor.permute, c, orders)))
    flat = map_columns(ordered, lambda column: [tensor.reshape(-1) for tensor in column])
    yield replace(flat, scales=batch.scales)
    for targets, results in zip(columns_of(ordered), columns_of(flat), strict=True):
        for target, result in zip(targets, results, strict=True):
            if target.data_ptr() != result.data_ptr() and targets is not ordered.gradients:
                target.copy_(result.view(target.shape))


def _converted(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if tensors[0].dtype == dtype:
        return tensors
    converted = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(converted, tensors)
    return converted
