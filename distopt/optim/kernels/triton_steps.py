"""The Triton kernels of the optimizers. Each reads and writes an element at most once.

``DTYPE`` is that of the weights, ``BESIDE`` that of their 16-bit copies or their corrections, or
None, ``GRAD`` that of the gradients, and ``STATE`` that of the first state. The arithmetic is fp32,
with correctly rounded roots and quotients.

Triton compiles again for a new ``tl.constexpr``, for an integer that is 1 or a multiple of 16, and
for a pointer with a new alignment. So whatever may change between steps is a float, or is named
in ``do_not_specialize``.
"""

import triton
import triton.language as tl

from distopt.optim.kernels.triton_blocks import (
    as_stored,
    find_block,
    inside,
    load,
    pointers,
    store,
    sum_of_squares,
)
from distopt.optim.kernels.triton_formats import (
    corrections_of,
    decode,
    dither,
    encode,
    join,
    scales_of,
)

# The operands' rows in the table. Each state has two: its values, and the scales of codes. The row
# of an operand that a batch lacks is there, but is never read.
WEIGHTS = tl.constexpr(0)
BESIDE_WEIGHTS = tl.constexpr(1)
GRADIENTS = tl.constexpr(2)
STATES = tl.constexpr(3)


@triton.jit
def times(number: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    """A number from the host, times a scalar on the device if there is one."""
    if scalar is not None:
        number = number * tl.load(scalar)
    return number


@triton.jit
def beside_masters(
    place: tl.tuple,
    OPERAND: tl.constexpr,
    DTYPE: tl.constexpr,
    OWN: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tensor:
    """Pointers to an operand of the dtype ``OWN``. If that is narrower, so are its vectors."""
    ALIGNMENT: tl.constexpr = 8 if OWN.primitive_bitwidth < DTYPE.primitive_bitwidth else 16
    return pointers(place, OPERAND, OWN, BLOCK, VECTORS, ALIGNMENT)


@triton.jit
def load_weights(
    place: tl.tuple,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tensor:
    """The weights with their corrections, or the copies wherever someone has edited those."""
    mask = inside(place, BLOCK, VECTORS)
    w = load(pointers(place, WEIGHTS, DTYPE, BLOCK, VECTORS), mask)
    if BESIDE is not None:
        at = beside_masters(place, BESIDE_WEIGHTS, DTYPE, BESIDE, BLOCK, VECTORS)
        if tl.int8 == BESIDE:
            w = join(w, tl.load(at, mask, other=0))
        else:
            copy = load(at, mask)
            w = tl.where(as_stored(w, BESIDE) == copy, w, copy)
    return w


@triton.jit
def store_weights(
    place: tl.tuple,
    w: tl.tensor,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    mask = inside(place, BLOCK, VECTORS)
    store(pointers(place, WEIGHTS, DTYPE, BLOCK, VECTORS), w, mask)
    if BESIDE is not None:
        at = beside_masters(place, BESIDE_WEIGHTS, DTYPE, BESIDE, BLOCK, VECTORS)
        if tl.int8 == BESIDE:
            tl.store(at, corrections_of(w), mask)
        else:
            store(at, w, mask)


@triton.jit
def load_gradients(
    place: tl.tuple,
    DTYPE: tl.constexpr,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tensor:
    at = beside_masters(place, GRADIENTS, DTYPE, GRAD, BLOCK, VECTORS)
    return load(at, inside(place, BLOCK, VECTORS))


@triton.jit
def load_state(
    place: tl.tuple,
    NUMBER: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tensor:
    """State 0 is a first moment, and the others are second ones."""
    ROW: tl.constexpr = STATES + 2 * NUMBER
    mask = inside(place, BLOCK, VECTORS)
    if tl.int8 == STATE:
        CODE: tl.constexpr = tl.uint8 if NUMBER else tl.int8
        at = pointers(place, ROW, CODE, BLOCK, VECTORS, 8)
        values = decode(at, mask, scales_of(place, ROW + 1, CODE, BLOCK), BLOCK)
    else:
        values = load(pointers(place, ROW, STATE, BLOCK, VECTORS), mask)
    return values


@triton.jit
def store_state(
    place: tl.tuple,
    NUMBER: tl.constexpr,
    values: tl.tensor,
    offset: tl.tensor,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    ROW: tl.constexpr = STATES + 2 * NUMBER
    mask = inside(place, BLOCK, VECTORS)
    if tl.int8 == STATE:
        CODE: tl.constexpr = tl.uint8 if NUMBER else tl.int8
        at = pointers(place, ROW, CODE, BLOCK, VECTORS, 8)
        encode(at, mask, scales_of(place, ROW + 1, CODE, BLOCK), values, offset, BLOCK)
    else:
        store(pointers(place, ROW, STATE, BLOCK, VECTORS), values, mask)


@triton.jit
def decayed(x: tl.tensor, w: tl.tensor, weight_decay: tl.tensor) -> tl.tensor:
    # With no decay, an infinite weight must not turn into NaN.
    return tl.where(weight_decay != 0, x + weight_decay * w, x)


@triton.jit(do_not_specialize=["count", "lr_scalar", "factor"])
def adam(
    table: tl.tensor,
    count: tl.tensor,
    lr: float,
    lr_scalar: tl.tensor,
    sign: float,
    factor: tl.tensor,
    beta1: float,
    rest1: float,  # 1 - beta1, from the host: in fp32 the difference would lose most of its digits
    beta2: float,
    rest2: float,
    eps: float,
    gradient_decay: float,
    weight_decay: float,
    inverse_correction1: float,
    inverse_root_correction2: float,
    first_dither: float,
    AMSGRAD: tl.constexpr,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, place, vectors = find_block(table, count, BLOCK)
    rate = times(lr, lr_scalar)
    scale = times(sign, factor)
    for VECTORS in tl.static_range(2):
        if vectors == VECTORS:
            offset = dither(first_dither)
            g = scale * load_gradients(place, DTYPE, GRAD, BLOCK, VECTORS)
            w = load_weights(place, DTYPE, BESIDE, BLOCK, VECTORS)
            g = decayed(g, w, gradient_decay)
            m = beta1 * load_state(place, 0, STATE, BLOCK, VECTORS) + rest1 * g
            v = beta2 * load_state(place, 1, STATE, BLOCK, VECTORS) + rest2 * g * g
            largest = v
            if AMSGRAD:
                before = load_state(place, 2, STATE, BLOCK, VECTORS)
                largest = tl.where((v > before) | (v != v), v, before)  # a NaN wins, as in torch
                store_state(place, 2, largest, offset, STATE, BLOCK, VECTORS)
            direction = tl.div_rn(m, tl.sqrt_rn(largest) * inverse_root_correction2 + eps)
            w = w * (1 - rate * weight_decay) - rate * inverse_correction1 * direction
            store_state(place, 0, m, offset, STATE, BLOCK, VECTORS)
            store_state(place, 1, v, offset, STATE, BLOCK, VECTORS)
            store_weights(place, w, DTYPE, BESIDE, BLOCK, VECTORS)


@triton.jit(do_not_specialize=["count", "lr_scalar", "factor"])
def sgd(
    table: tl.tensor,
    count: tl.tensor,
    lr: float,
    lr_scalar: tl.tensor,
    sign: float,
    factor: tl.tensor,
    momentum: float,
    undamped: float,
    weight_decay: float,
    first_dither: float,
    BUFFER: tl.constexpr,
    FIRST: tl.constexpr,
    NESTEROV: tl.constexpr,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, place, vectors = find_block(table, count, BLOCK)
    rate = times(lr, lr_scalar)
    scale = times(sign, factor)
    for VECTORS in tl.static_range(2):
        if vectors == VECTORS:
            g = scale * load_gradients(place, DTYPE, GRAD, BLOCK, VECTORS)
            w = load_weights(place, DTYPE, BESIDE, BLOCK, VECTORS)
            g = decayed(g, w, weight_decay)
            if BUFFER:
                buffer = g
                if not FIRST:
                    buffer = momentum * load_state(place, 0, STATE, BLOCK, VECTORS) + undamped * g
                store_state(place, 0, buffer, dither(first_dither), STATE, BLOCK, VECTORS)
                g = g + momentum * buffer if NESTEROV else buffer
            store_weights(place, w - rate * g, DTYPE, BESIDE, BLOCK, VECTORS)


@triton.jit
def lamb_direction(w: tl.tensor, m: tl.tensor, v: tl.tensor, terms: tl.tuple) -> tl.tensor:
    eps, weight_decay, inverse_correction1, inverse_root_correction2 = terms
    u = tl.div_rn(m * inverse_correction1, tl.sqrt_rn(v) * inverse_root_correction2 + eps)
    return decayed(u, w, weight_decay)


@triton.jit(do_not_specialize=["count", "factor"])
def lamb_moments(
    table: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,  # float64 (blocks, 2)
    sign: float,
    factor: tl.tensor,
    beta1: float,
    rest1: float,
    beta2: float,
    rest2: float,
    eps: float,
    weight_decay: float,
    inverse_correction1: float,
    inverse_root_correction2: float,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, place, vectors = find_block(table, count, BLOCK)
    scale = times(sign, factor)
    row = sums + 2 * tl.program_id(0).to(tl.int64)
    for VECTORS in tl.static_range(2):
        if vectors == VECTORS:
            g = scale * load_gradients(place, DTYPE, GRAD, BLOCK, VECTORS)
            w = load_weights(place, DTYPE, BESIDE, BLOCK, VECTORS)
            m = beta1 * load_state(place, 0, STATE, BLOCK, VECTORS) + rest1 * g
            v = beta2 * load_state(place, 1, STATE, BLOCK, VECTORS) + rest2 * g * g
            store_state(place, 0, m, None, STATE, BLOCK, VECTORS)
            store_state(place, 1, v, None, STATE, BLOCK, VECTORS)
            # The norm must be that of the very direction that `lamb_apply` will find.
            u = lamb_direction(
                w,
                as_stored(m, STATE),
                as_stored(v, STATE),
                (eps, weight_decay, inverse_correction1, inverse_root_correction2),
            )
            tl.store(row, sum_of_squares(w))
            u = tl.where(inside(place, BLOCK, VECTORS), u, 0)  # 0 / 0 if eps is 0
            tl.store(row + 1, sum_of_squares(u))


@triton.jit(do_not_specialize=["count", "step_sizes"])
def lamb_apply(
    table: tl.tensor,
    count: tl.tensor,
    step_sizes: tl.tensor,  # float64 (count,)
    eps: float,
    weight_decay: float,
    inverse_correction1: float,
    inverse_root_correction2: float,
    DTYPE: tl.constexpr,
    BESIDE: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, place, vectors = find_block(table, count, BLOCK)
    size = tl.load(step_sizes + index).to(tl.float32)
    for VECTORS in tl.static_range(2):
        if vectors == VECTORS:
            m = load_state(place, 0, STATE, BLOCK, VECTORS)
            v = load_state(place, 1, STATE, BLOCK, VECTORS)
            w = load_weights(place, DTYPE, BESIDE, BLOCK, VECTORS)
            u = lamb_direction(
                w, m, v, (eps, weight_decay, inverse_correction1, inverse_root_correction2)
            )
            store_weights(place, w - size * u, DTYPE, BESIDE, BLOCK, VECTORS)
