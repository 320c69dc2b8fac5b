"""The transport for CPU ranks on one host: two copies, through a ring of shared memory."""

from functools import partial

import torch
from torch import Tensor

from distopt.comm.control import ControlChannel
from distopt.comm.cpu.ring import SLOT_BYTES, Piece, Ring, ring_of
from distopt.comm.handles import Handle
from distopt.comm.streams import HOST
from distopt.comm.transport import Allocate, CopyIn, Transport

_CACHE_LINE_BYTES = 64


def open_shared_memory(channel: ControlChannel, allocate: Allocate) -> Transport | None:
    """None on all ranks, unless all can share memory. Collective."""
    ring = ring_of(channel)
    return None if ring is None else ShmTransport(channel, allocate, ring)


class ShmTransport(Transport):
    """Where each rank gets something else, a slot has one section for each of the others."""

    def __init__(self, channel: ControlChannel, allocate: Allocate, ring: Ring) -> None:
        super().__init__(channel, None, allocate)
        self._ring = ring
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        lines = SLOT_BYTES // len(self._others) // _CACHE_LINE_BYTES
        self._section_bytes = lines * _CACHE_LINE_BYTES

    def reduce_scatter(self, full: Tensor, mean: bool) -> Handle:
        return self._add_up(
            self.own_part(full),
            lambda start, target: target.copy_(full.narrow(0, start, target.numel())),
            mean,
        )

    def reduce_scatter_into(self, shard: Tensor, copy_in: CopyIn) -> Handle:
        copy_in(self.rank * shard.numel(), shard)
        return self._add_up(shard, copy_in, mean=True)

    def all_reduce(self, full: Tensor, mean: bool) -> Handle:
        if spare := -len(full) % self.size:
            padded = torch.cat([full, full.new_zeros(spare)])
            return self.all_reduce(padded, mean).then(lambda: full.copy_(padded[:-spare]))
        # Both halves start here, so the order of pieces doesn't depend on when a rank waits.
        self.reduce_scatter(full, mean).wait()
        return self.all_gather(full.view(torch.uint8))

    def all_gather(self, full: Tensor) -> Handle:
        return self._spread(dict(enumerate(full.chunk(self.size))))

    def all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle:
        sends, receives = outgoing.split(sent), incoming.split(received)
        receives[self.rank].copy_(sends[self.rank])
        # All post as many pieces as the longest message of any rank needs.
        longest = max(sent[rank] for rank in self._others)
        lengths = torch.full((self.size,), longest, dtype=torch.int64, device=HOST)
        self.all_gather(lengths.view(torch.uint8)).wait()

        def write(start: int, slot: int) -> None:
            for rank in self._others:
                source = sends[rank][start : start + self._section_bytes]
                self._section(slot, self.rank, rank, source).copy_(source)

        def read(start: int, slot: int) -> None:
            for rank in self._others:
                target = receives[rank][start : start + self._section_bytes]
                target.copy_(self._section(slot, rank, self.rank, target))

        starts = range(0, int(lengths.max()), self._section_bytes)
        return self._ring.post(Piece(partial(write, at), partial(read, at)) for at in starts)

    def broadcast(self, flat: Tensor, source: int) -> Handle:
        return self._spread({source: flat})

    def _add_up(self, shard: Tensor, copy_in: CopyIn, mean: bool) -> Handle:
        """Send each other rank its terms, and add theirs to ``shard``."""
        length, step = shard.numel(), self._section_bytes // shard.itemsize

        def write(start: int, total: Tensor, slot: int) -> None:
            for rank in self._others:
                copy_in(rank * length + start, self._section(slot, self.rank, rank, total))

        def read(total: Tensor, slot: int) -> None:
            for rank in self._others:
                section = self._section(slot, rank, self.rank, total)
                total.add_(section if total.is_cpu else section.to(total.device))
            if mean:
                total.mul_(1 / self.size)  # while the piece is in the cache

        return self._ring.post(
            Piece(partial(write, number * step, total), partial(read, total))
            for number, total in enumerate(shard.split(step))
        )

    def _spread(self, parts: dict[int, Tensor]) -> Handle:
        """Give all ranks these bytes, each from the rank that is its key. All are as long."""
        view = self._ring.view
        pieces = {rank: part.split(SLOT_BYTES) for rank, part in parts.items()}
        count, mine = len(next(iter(pieces.values()))), pieces.pop(self.rank, ())

        def write(number: int, slot: int) -> None:
            if mine:
                view(slot, self.rank, 0, mine[number].nbytes, torch.uint8).copy_(mine[number])

        def read(number: int, slot: int) -> None:
            for rank, theirs in pieces.items():
                theirs[number].copy_(view(slot, rank, 0, theirs[number].nbytes, torch.uint8))

        return self._ring.post(Piece(partial(write, n), partial(read, n)) for n in range(count))

    def _section(self, slot: int, writer: int, reader: int, like: Tensor) -> Tensor:
        start = (reader - writer - 1) % self.size * self._section_bytes
        return self._ring.view(slot, writer, start, like.nbytes, like.dtype)
