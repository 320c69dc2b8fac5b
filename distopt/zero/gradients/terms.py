"""This rank's terms of one bucket's gradient, in the tensors that autograd made for them."""

import bisect

import torch
from torch import Tensor

from distopt.zero.bucket import Bucket
from distopt.zero.slots import Slot

#: A gradient, and the factor that it is yet to be multiplied by.
Term = tuple[Tensor, float]


def fill(bucket: Bucket, terms: dict[Slot, Term], start: int, target: Tensor) -> None:
    """Write the bucket's elements from ``start`` on. A slot without a term is zero."""
    stop, slots = start + target.numel(), bucket.slots
    for position in range(bisect.bisect_right(slots, start, key=_end), len(slots)):
        slot = slots[position]
        span = slot.span
        if span.start >= stop:
            return
        if slot not in terms:
            target[max(span.start - start, 0) : span.stop - start].zero_()
        elif start <= span.start and span.stop <= stop:
            write(slot.shaped(target, span.start - start), *terms[slot])
        else:
            gradient, factor = terms[slot]
            if gradient.stride() != slot.strides:
                gradient = write(slot.shaped(target.new_empty(len(span))), gradient, factor)
                terms[slot] = (gradient, factor := 1.0)
            first, last = max(span.start, start), min(span.stop, stop)
            offset = int(gradient.storage_offset()) + first - span.start
            part = gradient.as_strided((last - first,), (1,), offset)
            write(
                target if last - first == stop - start else target[first - start : last - start],
                part,
                factor,
            )


def write(place: Tensor, gradient: Tensor, factor: float) -> Tensor:
    if gradient.dtype == place.dtype and gradient.device == place.device:
        return torch.mul(gradient, factor, out=place)
    # Widened first: in 16 bits the product would round, or vanish.
    return place.copy_(gradient).mul_(factor)


def _end(slot: Slot) -> int:
    return slot.span.stop
