"""The transport for CPU ranks on one host: two copies, through a ring of shared memory."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.peers import Peers
from distopt.comm.ring import SLOT_BYTES, Piece, Ring
from distopt.comm.side_stream import HOST
from distopt.comm.transport import Transport

_CACHE_LINE_BYTES = 64


class ShmTransport(Transport):
    """Where each rank gets something else, a slot has one section for each of the others."""

    def __init__(self, peers: Peers, group: "dist.ProcessGroup | None", ring: Ring) -> None:
        super().__init__(peers, group)
        self._ring = ring
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        lines = SLOT_BYTES // len(self._others) // _CACHE_LINE_BYTES
        self._section_bytes = lines * _CACHE_LINE_BYTES

    def _reduce(self, full: Tensor) -> Handle:
        parts = full.view(torch.uint8).view(self.size, -1).unbind()

        def add_up(cut: slice, slots: Sequence[Tensor]) -> None:
            own = parts[self.rank][cut]
            total = own.view(full.dtype)
            for rank in self._others:
                arrived = self._section(slots[rank], rank, self.rank, len(own))
                total.add_(arrived.view(full.dtype).to(full.device))

        return self._ring.post(
            Piece(partial(self._scatter, parts, cut), partial(add_up, cut))
            for cut in _cuts(len(parts[0]), self._section_bytes)
        )

    def _all_reduce(self, full: Tensor) -> Handle:
        if spare := -len(full) % self.size:
            padded = torch.cat([full, full.new_zeros(spare)])
            return self._all_reduce(padded).then(lambda: full.copy_(padded[:-spare]))
        # Both halves start here, so the order of pieces doesn't depend on when a rank waits.
        self._reduce(full).wait()
        return self._gather(full.view(torch.uint8))

    def _gather(self, full: Tensor) -> Handle:
        parts = full.view(self.size, -1).unbind()
        return self._spread(parts[self.rank], {rank: parts[rank] for rank in self._others})

    def _all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle:
        sends, receives = outgoing.split(sent), incoming.split(received)
        receives[self.rank].copy_(sends[self.rank])
        # All post as many pieces as the longest message of any rank needs.
        longest = max(sent[rank] for rank in self._others)
        lengths = torch.full((self.size,), longest, dtype=torch.int64, device=HOST)
        self._gather(lengths.view(torch.uint8)).wait()

        def read(cut: slice, slots: Sequence[Tensor]) -> None:
            for rank in self._others:
                target = receives[rank][cut]
                target.copy_(self._section(slots[rank], rank, self.rank, len(target)))

        return self._ring.post(
            Piece(partial(self._scatter, sends, cut), partial(read, cut))
            for cut in _cuts(int(lengths.max()), self._section_bytes)
        )

    def _broadcast(self, flat: Tensor, source: int) -> Handle:
        if self.rank == source:
            return self._spread(flat, {})
        return self._spread(flat[:0], {source: flat})

    def _spread(self, mine: Tensor, theirs: dict[int, Tensor]) -> Handle:
        """Offer ``mine`` to all, and fill ``theirs``, by rank, with what those ranks offer."""

        def write(cut: slice, slot: Tensor) -> None:
            source = mine[cut]
            slot[: len(source)].copy_(source)

        def read(cut: slice, slots: Sequence[Tensor]) -> None:
            for rank, whole in theirs.items():
                target = whole[cut]
                target.copy_(slots[rank][: len(target)])

        length = max(map(len, (mine, *theirs.values())))
        return self._ring.post(
            Piece(partial(write, cut), partial(read, cut)) for cut in _cuts(length, SLOT_BYTES)
        )

    def _scatter(self, parts: Sequence[Tensor], cut: slice, slot: Tensor) -> None:
        for rank in self._others:
            source = parts[rank][cut]
            self._section(slot, self.rank, rank, len(source)).copy_(source)

    def _section(self, slot: Tensor, writer: int, reader: int, nbytes: int) -> Tensor:
        start = (reader - writer - 1) % self.size * self._section_bytes
        return slot[start : start + nbytes]


def _cuts(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))
