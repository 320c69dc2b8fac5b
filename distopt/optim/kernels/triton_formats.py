"""``formats`` in Triton: a block's 8-bit codes, and its 24-bit masters."""

import triton
import triton.language as tl

from distopt.optim.kernels import formats
from distopt.optim.kernels.triton_blocks import as_stored, load, store

GROUP = tl.constexpr(formats.GROUP)
LEAST_SCALE = tl.constexpr(formats.LEAST_SCALE)
DITHER_AN_ELEMENT = tl.constexpr(formats.DITHER_AN_ELEMENT)


@triton.jit
def dither(first: tl.tensor) -> tl.tensor:
    total = first + tl.arange(0, GROUP).to(tl.float32)[None, :] * DITHER_AN_ELEMENT
    return total - tl.floor(total)


@triton.jit
def scales_of(
    place: tl.tuple, OPERAND: tl.constexpr, CODE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the block's scales, as a column, and which of them exist."""
    addresses, count, start, length = place
    SCALE: tl.constexpr = tl.uint16 if tl.int8 == CODE else tl.float32
    first = tl.load(addresses + OPERAND * count).to(tl.pointer_type(SCALE)) + start // GROUP
    groups = tl.arange(0, BLOCK // GROUP)[:, None]
    return first + groups, groups * GROUP < length


@triton.jit
def decode(at: tl.tensor, mask: tl.tensor, scales_at: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    codes = tl.reshape(load(at, mask), [BLOCK // GROUP, GROUP])
    scales = load(scales_at[0], scales_at[1])
    if at.dtype.element_ty == tl.int8:
        values = tl.div_rn(codes, 254 - tl.abs(codes)) * scales
    else:
        roots = codes * (scales * (1 / 255))
        values = roots * roots
    return tl.reshape(values, [BLOCK])


@triton.jit
def encode(
    at: tl.tensor,
    mask: tl.tensor,
    scales_at: tl.tuple,
    values: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    SIGNED: tl.constexpr = at.dtype.element_ty == tl.int8
    groups = tl.reshape(tl.where(mask, values, 0), [BLOCK // GROUP, GROUP])
    sizes = groups if SIGNED else tl.sqrt_rn(groups)
    # Without their signs, numbers are in the order of their bits, where a NaN comes last.
    bits = tl.maximum(tl.abs(sizes), LEAST_SCALE, tl.PropagateNan.ALL).to(tl.int32, bitcast=True)
    largest = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
    if SIGNED:
        largest = (tl.minimum(largest, 0x7FC00000) + 0xFFFF) >> 16 << 16
    scales = largest.to(tl.float32, bitcast=True)
    if SIGNED:
        codes = tl.floor(tl.div_rn(254 * groups, tl.abs(groups) + scales) + offset)
        codes = tl.clamp(tl.where(codes == codes, codes, 0), -127, 127)
    else:
        codes = tl.floor(sizes * tl.div_rn(255.0, scales) + offset)
        codes = tl.clamp(tl.where(codes == codes, codes, 0), (sizes > 0).to(tl.float32), 255)
    store(scales_at[0], scales, scales_at[1])
    tl.store(at, tl.reshape(codes, [BLOCK]).to(tl.int32).to(at.dtype.element_ty), mask)


@triton.jit
def join(weights: tl.tensor, corrections: tl.tensor) -> tl.tensor:
    bits = weights.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    bits += tl.where((size != 0) & (size < 0x7F800000), corrections.to(tl.int32) * 256, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def corrections_of(masters: tl.tensor) -> tl.tensor:
    weights = as_stored(masters, tl.uint16)
    rest = masters.to(tl.int32, bitcast=True) - weights.to(tl.int32, bitcast=True)
    return tl.minimum(tl.maximum((rest + 128) >> 8, -127), 127).to(tl.int8)
