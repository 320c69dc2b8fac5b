"""DiLoCo's state for a piece of a parameter, and the two ways in which an outer step travels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.comm.communicator import Communicator, Wire
from distopt.local_sgd.packing import blocks, pack, unpack

#: From the mean change and the momentum, which it updates, to what the anchor loses.
Rule = Callable[[Tensor, Tensor], Tensor]


class OuterState(NamedTuple):
    """In at least fp32.

    Attributes:
        anchor: The weights after the last outer step. It is this rank's shard, except with a
            16-bit wire: only changes can travel in 16 bits, and to know them takes all shards.
        momentum: This rank's shard.
    """

    anchor: Tensor
    momentum: Tensor


def first_state(piece: Tensor, rank: int, shards: int, wire: Wire | None) -> OuterState:
    weights = pack([piece], shards)
    shard = weights[rank]
    return OuterState(shard.clone() if wire is None else weights, torch.zeros_like(shard))


def outer_step(
    pieces: Sequence[Tensor],
    states: Sequence[OuterState],
    comm: Communicator,
    wire: Wire | None,
    rule: Rule,
) -> None:
    """Step one bucket's anchors, and write them into ``pieces``. Collective."""
    table = pack(pieces, comm.size)
    columns = list(zip(blocks(table, pieces), states, strict=True))

    def change(weights: Tensor, state: OuterState) -> Tensor:
        # 16-bit weights set out from the anchor as it was rounded. That rounding is no progress.
        return state.anchor.to(pieces[0].dtype) - weights

    if wire is None:
        comm.reduce_scatter(table.div_(comm.size).view(-1)).wait()
        for block, state in columns:
            mean = block[comm.rank]
            mean.copy_(state.anchor.sub_(rule(change(mean, state), state.momentum)))
        comm.all_gather(table.view(-1), "weights").wait()
    else:
        for block, state in columns:
            block.copy_(change(block, state))
        comm.reduce_scatter(table.view(-1), wire, mean=True).wait()
        updates = torch.empty_like(table, dtype=wire.dtype)
        for (block, state), update in zip(columns, blocks(updates, pieces), strict=True):
            wire.encode(rule(block[comm.rank], state.momentum), update[comm.rank])
        comm.all_gather(updates.view(-1), "weights").wait()
        for (block, state), update in zip(columns, blocks(updates, pieces), strict=True):
            block.copy_(state.anchor.sub_(update))
    unpack(table, pieces)
