"""The transport for NCCL: the backend's own collectives, in place on the flat buffers."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.transport import Fill, Transport, as_real


def _collective(name: str, name_before_torch_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, name_before_torch_2_13)


class NativeTransport(Transport):
    def _reduce(self, full: Tensor) -> Handle:
        return self._reduce_scatter(self.own_part(full), full)

    def _reduce_into(self, shard: Tensor, fill: Fill) -> Handle:
        return self._reduce_scatter(as_real(shard), as_real(self._filled(shard, fill)))

    def _all_reduce(self, full: Tensor) -> Handle:
        return self._start(dist.all_reduce, full)

    def _gather(self, full: Tensor) -> Handle:
        all_gather = _collective("all_gather_single", "all_gather_into_tensor")
        return self._start(all_gather, full, self.own_part(full))

    def _all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle:
        return self._start(dist.all_to_all_single, incoming, outgoing, received, sent)

    def _broadcast(self, flat: Tensor, source: int) -> Handle:
        return self._start(dist.broadcast, flat, group_src=source)

    def _reduce_scatter(self, shard: Tensor, full: Tensor) -> Handle:
        reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
        return self._start(reduce_scatter, shard, full)

    def _start(self, collective: Any, *args: object, **options: object) -> Handle:
        work = collective(*args, **options, group=self._group, async_op=True)
        return Handle(work.wait, *args)
