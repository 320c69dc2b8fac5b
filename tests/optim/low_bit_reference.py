"""What codes and corrections stand for, in float64, with nothing from the library."""

import numpy as np
import torch


def by_element(scales, count):
    return scales.cpu().double().repeat_interleave(32)[:count]


def value_of(codes, scales, *, signed):
    """Of flat codes. They may be fractions."""
    scale, codes = by_element(scales, len(codes)), codes.cpu().double()
    if signed:
        z = codes / 127
        return scale * z / (2 - z.abs())
    return (scale * codes / 255) ** 2


def decode(codes, scales):
    return value_of(codes, scales, signed=codes.dtype == torch.int8)


def assert_encodes(codes, scales, exact, *, nearest=False):
    """The scales are the groups' largest sizes, and each code is a neighbour of its value."""
    signed = codes.dtype == torch.int8
    sizes = exact.abs() if signed else exact.sqrt()
    largest = torch.stack([group.max() for group in sizes.split(32)])
    found, slack = scales.cpu().double(), 1e-5 * largest + 1e-6
    assert scales.dtype == (torch.bfloat16 if signed else torch.float32)
    assert (found >= largest - slack).all()
    assert (found <= largest * (1 + 2**-7 * signed) + slack).all()
    reach = 0.501 if nearest else 1.001
    low, high = (codes.cpu().double() + step for step in (-reach, reach))
    low = low if signed else torch.where(codes.cpu() <= 1, 0, low)
    assert (value_of(low, scales, signed=signed) <= exact + 1e-6).all()
    assert (value_of(high, scales, signed=signed) >= exact - 1e-6).all()
    assert signed or (codes.cpu()[exact > 1e-30] > 0).all()


def master_of(weights, corrections):
    bits = weights.cpu().float().numpy().view(np.int32).astype(np.int64)
    counts = (weights.isfinite() & (weights != 0)).cpu().numpy()
    bits = bits + 256 * corrections.cpu().numpy().astype(np.int64) * counts
    return torch.from_numpy(bits.astype(np.int32).view(np.float32)).double()
