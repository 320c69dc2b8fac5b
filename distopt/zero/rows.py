"""The table of a sparse embedding travels as rows, each with its number.

A table has a bucket of its own, and each shard of that is a whole number of rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.sparse import gather_rows, swap_rows
from distopt.comm.transport import Cargo, Transport
from distopt.zero.bucket import Bucket
from distopt.zero.weights import Weights


class Rows(NamedTuple):
    """No number comes twice, so adding them into a table gives the same bits on any device."""

    numbers: Tensor
    values: Tensor


def send_to_holders(transport: Transport, rows: Rows, rows_a_shard: int) -> list[Rows]:
    """Each rank's rows that lie in this rank's shard. The numbers must be sorted. Collective."""
    holders = torch.div(rows.numbers, rows_a_shard, rounding_mode="floor")
    sent = torch.bincount(holders, minlength=transport.size)
    received = torch.empty_like(sent)
    one_each = [1] * transport.size
    transport.all_to_all(sent, one_each, received, one_each, "other").wait()
    outgoing, incoming = sent.tolist(), received.tolist()
    arrived = [swap_rows(transport, each, outgoing, incoming, "gradients") for each in rows]
    return _by_rank(arrived, incoming)


def send_to_all(transport: Transport, rows: Rows) -> list[Rows]:
    """Every rank's rows. Collective."""
    return _spread(transport, rows, _counts(transport, rows.numbers), "gradients")


def publish_changed_rows(weights: Weights, bucket: Bucket, before: Tensor) -> Handle:
    """As ``weights.publish``, for the rows of this rank's shard that differ from ``before``."""
    assert bucket.full is not None
    transport, table = weights.transport, bucket.full.view(-1, bucket.row_length)
    bits = torch.int16 if table.itemsize == 2 else torch.int32
    now, then = (t.view(-1, bucket.row_length).view(bits) for t in (bucket.shard, before))
    numbers = (now != then).any(dim=1).nonzero()[:, 0] + bucket.own.start // bucket.row_length
    counts = _counts(transport, numbers)
    # Weight decay moves every row, and then their numbers are only a burden.
    if sum(counts) * (table[0].nbytes + numbers.itemsize) >= table.nbytes:
        return weights.publish(bucket, bucket.slots, "weights")
    weights.note_change(bucket, bucket.slots)
    for rows in _spread(transport, Rows(numbers, table[numbers]), counts, "weights"):
        table.index_copy_(0, *rows)
    return Handle()


def _counts(transport: Transport, numbers: Tensor) -> list[int]:
    counts = numbers.new_full((transport.size,), len(numbers))
    transport.gather(counts, "other").wait()
    return counts.tolist()


def _spread(transport: Transport, rows: Rows, counts: list[int], cargo: Cargo) -> list[Rows]:
    return _by_rank([gather_rows(transport, each, counts, cargo) for each in rows], counts)


def _by_rank(numbers_and_values: list[Tensor], counts: list[int]) -> list[Rows]:
    return list(map(Rows, *(each.split(counts) for each in numbers_and_values)))
