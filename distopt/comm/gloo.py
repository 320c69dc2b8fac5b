"""The transport for CPUs on several hosts, and for ranks that share a GPU.

gloo's own reduce-scatter is a copy and a whole all-reduce. Here each part goes straight to the
rank that wants it, and that rank adds up.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.side_stream import HOST
from distopt.comm.timeout import timeout_seconds
from distopt.comm.transport import Transport

_TAGS = 2**31


def needs_staging(tensor: Tensor) -> bool:
    """Whether a tensor must pass through host memory for gloo to send it."""
    return tensor.device != HOST


class GlooTransport(Transport):
    def _reduce(self, full: Tensor) -> Handle:
        own = self.own_part(full)
        scratch = self.pool.take(len(full) - len(own), full.dtype, full.device)
        arrivals = scratch.view(self.size - 1, -1).unbind()

        def add_up() -> None:
            for part in arrivals:
                own.add_(part)

        incoming = [*arrivals[: self.rank], own, *arrivals[self.rank :]]
        return self._swap(full.view(self.size, -1).unbind(), incoming).then(add_up)

    def _all_reduce(self, full: Tensor) -> Handle:
        options = dist.AllreduceOptions()
        options.timeout = _timeout()
        return self._in_place(full, lambda host: self._peers.bulk.allreduce([host], options))

    def _gather(self, full: Tensor) -> Handle:
        parts = full.view(self.size, -1).unbind()
        return self._swap([_readable(parts[self.rank])] * self.size, parts, staged=True)

    def _all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle:
        sends, receives = outgoing.split(sent), incoming.split(received)
        receives[self.rank].copy_(sends[self.rank])
        return self._swap(sends, receives)

    def _broadcast(self, flat: Tensor, source: int) -> Handle:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, _timeout()
        return self._in_place(flat, lambda host: self._peers.bulk.broadcast([host], options))

    def _swap(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], *, staged: bool = False
    ) -> Handle:
        """Send ``outgoing[r]`` to every other rank r, and receive ``incoming[r]`` from it."""
        bulk, tag = self._peers.bulk, self._peers.collectives % _TAGS
        # Each rank starts with its neighbour, so that not all send to rank 0 first.
        others = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        landings = {r: _writable(incoming[r]) for r in others if incoming[r].numel()}
        sources = {
            r: outgoing[r] if staged else _readable(outgoing[r])
            for r in others
            if outgoing[r].numel()
        }
        try:
            works = [bulk.recv([landing], rank, tag) for rank, landing in landings.items()]
            works += [bulk.send([source], rank, tag) for rank, source in sources.items()]
        except RuntimeError as error:
            raise self._peers.lost_collective() from error

        def finish() -> None:
            self._wait(works)
            for rank, landing in landings.items():
                if landing is not incoming[rank]:
                    incoming[rank].copy_(landing)

        return Handle(finish, sources)

    def _in_place(self, flat: Tensor, start: Callable[[Tensor], Any]) -> Handle:
        host = _readable(flat)
        work = start(host)

        def finish() -> None:
            self._wait([work])
            if host is not flat:
                flat.copy_(host)

        return Handle(finish)

    def _wait(self, works: list[Any]) -> None:
        timeout = _timeout()
        try:
            for work in works:
                work.wait(timeout)
        except RuntimeError as error:
            raise self._peers.lost_collective() from error


def _timeout() -> timedelta:
    return timedelta(seconds=timeout_seconds())


def _readable(tensor: Tensor) -> Tensor:
    return tensor.to(HOST, copy=True) if needs_staging(tensor) else tensor


def _writable(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device=HOST) if needs_staging(tensor) else tensor
