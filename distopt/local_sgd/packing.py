"""Copies tensors of any strides into buckets of bounded size, and back. Knows no rank."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from distopt.precision.masters import master_dtype


def cut(tensor: Tensor, capacity: int) -> Iterator[Tensor]:
    """Real views of a tensor, each of which fits in a bucket of ``capacity`` bytes."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.numel() > 1 and _bytes(tensor) > capacity:
        rows = capacity // _bytes(tensor[0])
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from cut(part, capacity)
    elif tensor.numel():
        yield tensor


def fill_buckets(pieces: Sequence[Tensor], capacity: int) -> list[list[int]]:
    """The pieces' positions, in lists of one device and dtype and at most ``capacity`` bytes."""
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for position, piece in enumerate(pieces):
        bucket, room = filling.get((piece.device, piece.dtype), ([], 0))
        if _bytes(piece) > room:
            bucket, room = [], capacity
            buckets.append(bucket)
        bucket.append(position)
        filling[piece.device, piece.dtype] = bucket, room - _bytes(piece)
    return buckets


def pack(pieces: Sequence[Tensor], shards: int, dtype: torch.dtype | None = None) -> Tensor:
    """A new table, by default in at least fp32, whose row r holds shard r of every piece."""
    rows = [_in_rows(piece, shards) for piece in pieces]
    return torch.cat(rows, dim=1).to(dtype or master_dtype(pieces[0].dtype))


def unpack(table: Tensor, pieces: Sequence[Tensor]) -> None:
    for piece, block in zip(pieces, blocks(table, pieces), strict=True):
        piece.copy_(block.flatten()[: piece.numel()].view(piece.shape))


def blocks(table: Tensor, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each piece's columns of the table."""
    return table.split([shard_length(piece, len(table)) for piece in pieces], dim=1)


def shard_length(piece: Tensor, shards: int) -> int:
    return -(-piece.numel() // shards)


def _in_rows(piece: Tensor, shards: int) -> Tensor:
    """One row a shard, padded with zeros. It may be a view."""
    flat, padding = piece.reshape(-1), -piece.numel() % shards
    return (F.pad(flat, (0, padding)) if padding else flat).reshape(shards, -1)


def _bytes(piece: Tensor) -> int:
    return piece.numel() * master_dtype(piece.dtype).itemsize
