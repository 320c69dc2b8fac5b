"""The transport for NCCL: the backend's own collectives, in place on the flat buffers."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.transport import CopyIn, Transport, as_real

# Renamed in torch 2.13.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class NativeTransport(Transport):
    """NCCL divides as it adds, so a mean costs no pass of its own."""

    def reduce_scatter(self, full: Tensor, mean: bool) -> Handle:
        return self._start(_REDUCE_SCATTER, self.own_part(full), full, _operation(mean))

    def reduce_scatter_into(self, shard: Tensor, copy_in: CopyIn) -> Handle:
        full = self._allocate(self.size * shard.numel(), shard.dtype, shard.device)
        copy_in(0, full)
        return self._start(_REDUCE_SCATTER, as_real(shard), as_real(full), dist.ReduceOp.AVG)

    def all_reduce(self, full: Tensor, mean: bool) -> Handle:
        return self._start(dist.all_reduce, full, _operation(mean))

    def all_gather(self, full: Tensor) -> Handle:
        return self._start(_ALL_GATHER, full, self.own_part(full))

    def all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle:
        return self._start(dist.all_to_all_single, incoming, outgoing, received, sent)

    def broadcast(self, flat: Tensor, source: int) -> Handle:
        return self._start(dist.broadcast, flat, group_src=source)

    def _start(self, collective: Any, *args: object, **options: object) -> Handle:
        work = collective(*args, **options, group=self._group, async_op=True)
        return Handle(work.wait, *args)


def _operation(mean: bool) -> Any:
    return dist.ReduceOp.AVG if mean else dist.ReduceOp.SUM
