"""The 8-bit state and the 24-bit masters, in plain torch. The fused kernels compute the same.

A state's elements form groups of 32, in the order of their addresses. Each element has a code of
one byte, and each group a scale.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

GROUP = 32
#: The dtype of the scales, by that of the codes. Signed codes stand for a first moment, and
#: unsigned ones for a second. That may move by 0.1% a step, which a bf16 scale couldn't follow.
SCALE_DTYPES = {torch.int8: torch.bfloat16, torch.uint8: torch.float32}
#: No scale is smaller, so a group of zeros divides by no zero.
LEAST_SCALE = 2.0**-100

#: The root of 2, whose multiples spread evenly between two integers. In 16 bits, sums are exact.
DITHER_AN_ELEMENT = 27145 / 2**16


def count_groups(elements: int) -> int:
    return -(-elements // GROUP)


def first_dither(step: float) -> float:
    """That of a group's first element. A regular sequence could beat in time with a moment."""
    digest = hashlib.blake2s(b"%d" % step, digest_size=2).digest()
    return int.from_bytes(digest, "little") / 2**16


def dither(first: float, device: torch.device) -> Tensor:
    """What to add to a group's codes before they are rounded down: from 0 to 1, new at each step.

    Rounded to the nearest, a moment that moves by less than half a code a step would never move.
    """
    places = torch.arange(GROUP, dtype=torch.float32, device=device)
    return (places * DITHER_AN_ELEMENT + first).frac()


def encode(
    groups: Tensor, dtype: torch.dtype, offset: float | Tensor = 0.5
) -> tuple[Tensor, Tensor]:
    """The codes and the scales for fp32 values, with one row for each group.

    ``offset`` is added to a code before it is rounded down. By default that rounds to the nearest.
    """
    if dtype == torch.int8:
        sizes = groups.abs()
        largest = sizes.amax(1, keepdim=True).clamp_(min=LEAST_SCALE)
        # Up to the next bf16 number, so that no element is beyond the scale. A NaN stays one.
        bits = largest.view(torch.int32).bitwise_and_(0x7FFFFFFF).clamp_(max=0x7FC00000)
        scales = bits.add_(0xFFFF).bitwise_and_(-0x10000).view(torch.float32)
        # The codes lie four times as close near zero as near the scale.
        codes = (254 * groups).div_(sizes.add_(scales)).add_(offset).floor_().clamp_(-127, 127)
    else:
        roots = groups.sqrt()
        scales = roots.amax(1, keepdim=True).clamp_(min=LEAST_SCALE)
        codes = (roots * (255 / scales)).add_(offset).floor_().clamp_(max=255)
        # At code 0 Adam would divide a quiet element's first moment by eps alone.
        torch.maximum(codes, roots.sign_(), out=codes)
    return codes.nan_to_num_(0).to(dtype), scales.view(-1).to(SCALE_DTYPES[dtype])


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    values, scales = codes.float(), scales.float()[:, None]
    if codes.dtype == torch.int8:
        return values.div_(values.abs().neg_().add_(254)).mul_(scales)
    return values.mul_(scales * (1 / 255)).square_()


def grouped(flats: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A copy of flat tensors, as rows of 32. Each starts a row, and zeros fill its last."""
    rows = sum(count_groups(len(flat)) for flat in flats)
    groups = torch.zeros(rows, GROUP, dtype=dtype, device=flats[0].device)
    torch._foreach_copy_(ungrouped(groups, flats), list(flats))
    return groups


def ungrouped(groups: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of the elements that ``grouped(like)`` has filled."""
    sizes = [size for each in like for size in (len(each), -len(each) % GROUP)]
    return list(groups.view(-1).split(sizes)[::2])


def address_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, from the slowest to the fastest."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def split(master: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 weights of fp32 masters, and int8 corrections that hold the next 8 bits."""
    weights = master.to(torch.bfloat16)
    rest = master.view(torch.int32) - weights.float().view(torch.int32)
    # At 128, half way to the next weight, the master could round to that one.
    corrections = rest.add_(128).bitwise_right_shift_(8).clamp_(-127, 127)
    return weights, corrections.to(torch.int8)


def join(weights: Tensor, corrections: Tensor) -> Tensor:
    """The fp32 masters. Each rounds to its weight, also if that has been edited since."""
    master = weights.float()
    has_neighbours = master.isfinite().logical_and_(master != 0)
    master.view(torch.int32).add_(corrections.int().mul_(has_neighbours), alpha=256)
    return master
