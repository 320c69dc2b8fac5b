"""Where each tensor lives in the flat buckets. Integers only.

Invariant: a bucket divides into equal shards, and every shard and every tensor in it starts on a
16-byte boundary. The rank is no input, so all ranks compute the same layout.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

ALIGNMENT_BYTES = 16

# Enough buckets for communication to overlap backward, each large enough to fill the wire.
_BUCKETS_A_MODEL = 32
# Over gloo a collective costs about a millisecond, so buckets below this size come in fewer.
_WORTHWHILE_BYTES = 13 * 2**20
_FEWEST_BUCKETS = 8
_SMALLEST_DEFAULT_BYTES = 2**18
_LARGEST_DEFAULT_BYTES = 2**25


@dataclass(frozen=True)
class Item:
    """A tensor to place. Only items of one ``kind`` share a bucket.

    An item with a ``row_length`` gets a bucket of its own, which is cut between rows. Any item is
    cut only at multiples of its ``alignment``.
    """

    numel: int
    weight_bytes: int
    gradient_bytes: int
    kind: Hashable
    row_length: int = 0
    alignment: int = 1


@dataclass
class Plan:
    """One bucket: its length in elements, and each member's offset, by position in the input."""

    length: int = 0
    offsets: dict[int, int] = field(default_factory=dict)


def default_capacity(model_bytes: int) -> int:
    """The bucket size in bytes for a model whose gradients take ``model_bytes``."""
    wanted = max(
        model_bytes // _BUCKETS_A_MODEL, min(model_bytes // _FEWEST_BUCKETS, _WORTHWHILE_BYTES)
    )
    return min(max(wanted, _SMALLEST_DEFAULT_BYTES), _LARGEST_DEFAULT_BYTES)


def plan_buckets(items: Sequence[Item], world_size: int, capacity: int) -> list[Plan]:
    """Pack items into buckets of about ``capacity`` bytes of gradient. No item is split.

    Backward makes gradients roughly from the last item to the first, so buckets are filled, and
    returned, in that order.
    """
    plans: list[Plan] = []
    filling: dict[Hashable, Plan] = {}
    for position, item in reversed(list(enumerate(items))):
        kind = (item.kind, position if item.row_length else None)
        plan = filling.get(kind)
        if plan is None or _is_full(plan, item, capacity):
            plan = filling[kind] = Plan()
            plans.append(plan)
        plan.offsets[position] = plan.length
        plan.length += _round_up(item.numel, _alignment(item))
    for plan in plans:
        plan.length = _round_up(plan.length, world_size * _alignment(items[min(plan.offsets)]))
    return sorted(plans, key=lambda plan: -min(plan.offsets))


def shard_range(length: int, shards: int, shard: int) -> range:
    """The elements of a bucket that one of its equal shards holds."""
    return range(shard * length // shards, (shard + 1) * length // shards)


def overlap(first: range, second: range, *, origin: int) -> slice:
    """The elements in both ranges, counted from ``origin``."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    return slice(start - origin, stop - origin) if start < stop else slice(0, 0)


def join_adjacent(parts: Iterable[slice]) -> list[slice]:
    """Slices in rising order, with those that touch made one, and the empty ones left out."""
    joined: list[slice] = []
    for part in parts:
        if part.start < part.stop:
            start = joined.pop().start if joined and joined[-1].stop == part.start else part.start
            joined.append(slice(start, part.stop))
    return joined


def may_fly(sizes: Sequence[int], capacity: int) -> bool:
    """Whether buckets of these sizes may be reduced at once.

    One travels while backward fills the next. A second covers an uneven pace, unless a large
    tensor has made them too big.
    """
    return len(sizes) < 2 or (len(sizes) == 2 and sum(sizes) <= 2 * capacity)


def assign_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """A rank for each tensor: largest first, to the least loaded. ``loads`` keeps the count."""
    owners = [0] * len(sizes)
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        owners[position] = loads.index(min(loads))
        loads[owners[position]] += sizes[position]
    return owners


def _is_full(plan: Plan, item: Item, capacity: int) -> bool:
    # A few small tensors ride with a large one, and don't take a collective of their own.
    filled = plan.length * item.gradient_bytes
    return filled + item.numel * item.gradient_bytes > capacity and filled > capacity // 4


def _alignment(item: Item) -> int:
    a_vector = max(ALIGNMENT_BYTES // item.weight_bytes, 1)
    return math.lcm(a_vector, item.row_length or 1, item.alignment)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
