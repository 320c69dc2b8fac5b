"""The CPU's fused loops. Each function here returns the source of one, for numba to compile.

Its arguments become constants, so the compiled loop has no branches, and is vectorised.

Every loop takes ``(pieces, numbers, counter, sums)``. A row of ``pieces`` holds a length, and then
an address for each column of tensors, as named below. One that a batch lacks is 0. Threads take
rows by ``counter`` until none is left, and write to the same rows of ``sums``.

With 8-bit state a loop takes a group at a time, and its variables are vectors.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.extending import register_jitable

from distopt.optim.kernels.cpu_intrinsics import (
    FP32,
    INT8,
    UINT8,
    add_square,
    dither,
    load,
    load_state,
    load_weight,
    place_at,
    rounded,
    store_state,
    store_weight,
    take_next,
)
from distopt.optim.kernels.cpu_vectors import fma, larger, sqrt
from distopt.optim.kernels.formats import GROUP

Loop = Callable[[Any, Any, int, Any], None]

# Beside the weights are their copies or their corrections. There is room for three states.
LENGTH, WEIGHTS, BESIDE, GRADIENTS, STATES, SCALES, COLUMNS = 0, 1, 2, 3, 4, 7, 10

# LAMB sums so many elements at a time, in a loop apart: float64 would halve its vectors' length.
_RUN = 256


def adam(
    kind: int, beside_kind: int, grad_kind: int, mean_kind: int, amsgrad: bool, decays_grad: bool
) -> Loop:
    width, square_kind = (GROUP, UINT8) if mean_kind == INT8 else (1, mean_kind)

    def loop(pieces: Any, numbers: Any, counter: int, sums: Any) -> None:
        factor, beta1, rest1, beta2, rest2, eps, unbias2, decay, keep, size, first_dither = numbers
        offset = dither(first_dither)
        for row in _rows(counter, len(pieces)):
            length, weights, beside, gradients = _operands(pieces, row)
            means, mean_scales = _state(pieces, row, 0)
            squares, square_scales = _state(pieces, row, 1)
            largest, largest_scales = _state(pieces, row, 2)
            for n in range((length + width - 1) // width):
                i = place_at(width, n * width, length)
                w = load_weight(kind, beside_kind, weights, beside, i)
                g = load(grad_kind, gradients, i) * factor
                if decays_grad:
                    g = g + decay * w
                m = fma(beta1, load_state(mean_kind, means, mean_scales, i), rest1 * g)
                v = fma(rest2 * g, g, beta2 * load_state(square_kind, squares, square_scales, i))
                divisor = v
                if amsgrad:
                    divisor = larger(load_state(square_kind, largest, largest_scales, i), v)
                    store_state(square_kind, largest, largest_scales, i, divisor, offset)
                w = fma(keep, w, -size * m / fma(sqrt(divisor), unbias2, eps))
                store_state(mean_kind, means, mean_scales, i, m, offset)
                store_state(square_kind, squares, square_scales, i, v, offset)
                store_weight(kind, beside_kind, weights, beside, i, w)

    return loop


def sgd(
    kind: int,
    beside_kind: int,
    grad_kind: int,
    buffer_kind: int,
    decays: bool,
    first: bool,
    nesterov: bool,
) -> Loop:
    width, buffered = GROUP if buffer_kind == INT8 else 1, bool(buffer_kind)

    def loop(pieces: Any, numbers: Any, counter: int, sums: Any) -> None:
        factor, decay, momentum, undamped, lr, first_dither = numbers
        offset = dither(first_dither)
        for row in _rows(counter, len(pieces)):
            length, weights, beside, gradients = _operands(pieces, row)
            buffers, scales = _state(pieces, row, 0)
            for n in range((length + width - 1) // width):
                i = place_at(width, n * width, length)
                w = load_weight(kind, beside_kind, weights, beside, i)
                g = load(grad_kind, gradients, i) * factor
                if decays:
                    g = g + decay * w
                if buffered:
                    b = g
                    if not first:
                        b = momentum * load_state(buffer_kind, buffers, scales, i) + undamped * g
                    store_state(buffer_kind, buffers, scales, i, b, offset)
                    g = g + momentum * b if nesterov else b
                store_weight(kind, beside_kind, weights, beside, i, w - lr * g)

    return loop


def lamb_moments(kind: int, beside_kind: int, grad_kind: int, state_kind: int) -> Loop:
    def loop(pieces: Any, numbers: Any, counter: int, sums: Any) -> None:
        factor, beta1, rest1, beta2, rest2, eps, unbias1, unbias2, decay = numbers
        run = np.empty(2 * _RUN, np.float32)
        for row in _rows(counter, len(pieces)):
            length, weights, beside, gradients = _operands(pieces, row)
            means, squares = pieces[row, STATES], pieces[row, STATES + 1]
            of_weights = of_directions = 0.0
            for start in range(0, length, _RUN):
                count = min(_RUN, length - start)
                for j in range(count):
                    i = start + j
                    w = load_weight(kind, beside_kind, weights, beside, i)
                    g = load(grad_kind, gradients, i) * factor
                    m = fma(beta1, load(state_kind, means, i), rest1 * g)
                    v = fma(rest2 * g, g, beta2 * load(state_kind, squares, i))
                    store_state(state_kind, means, 0, i, m, 0)
                    store_state(state_kind, squares, 0, i, v, 0)
                    # The norm must be that of the direction which lamb_apply will find.
                    m, v = rounded(state_kind, m), rounded(state_kind, v)
                    run[j] = w
                    run[_RUN + j] = fma(decay, w, m * unbias1 / fma(sqrt(v), unbias2, eps))
                for j in range(count):
                    of_weights = add_square(of_weights, run[j])
                    of_directions = add_square(of_directions, run[_RUN + j])
            sums[row, 0] = of_weights
            sums[row, 1] = of_directions

    return loop


def lamb_apply(kind: int, beside_kind: int, grad_kind: int, state_kind: int) -> Loop:
    """It reads no gradient, and takes each piece's step size from ``sums``."""

    def loop(pieces: Any, numbers: Any, counter: int, sums: Any) -> None:
        eps, unbias1, unbias2, decay = numbers
        for row in _rows(counter, len(pieces)):
            length, weights, beside, _ = _operands(pieces, row)
            means, squares = pieces[row, STATES], pieces[row, STATES + 1]
            size = rounded(FP32, sums[row, 0])
            for i in range(length):
                w = load_weight(kind, beside_kind, weights, beside, i)
                m, v = load(state_kind, means, i), load(state_kind, squares, i)
                w = fma(-size, fma(decay, w, m * unbias1 / fma(sqrt(v), unbias2, eps)), w)
                store_weight(kind, beside_kind, weights, beside, i, w)

    return loop


def sums_of_squares(kind: int) -> Loop:
    def loop(pieces: Any, numbers: Any, counter: int, sums: Any) -> None:
        for row in _rows(counter, len(pieces)):
            values, total = pieces[row, WEIGHTS], 0.0
            for i in range(pieces[row, LENGTH]):
                total = add_square(total, load(kind, values, i))
            sums[row, 0] = total

    return loop


@register_jitable
def _operands(pieces: Any, row: int) -> tuple[int, int, int, int]:
    return pieces[row, LENGTH], pieces[row, WEIGHTS], pieces[row, BESIDE], pieces[row, GRADIENTS]


@register_jitable
def _state(pieces: Any, row: int, number: int) -> tuple[int, int]:
    return pieces[row, STATES + number], pieces[row, SCALES + number]


@register_jitable
def _rows(counter: int, count: int) -> Iterator[int]:
    row = take_next(counter)
    while row < count:
        yield row
        row = take_next(counter)
