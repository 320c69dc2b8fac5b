"""What moves a ``Communicator``'s bytes: NCCL, gloo or shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.comm.control import ControlChannel
from distopt.comm.handles import Handle

#: Writes a flat buffer's elements, from a position on, into a tensor.
CopyIn = Callable[[int, Tensor], object]
#: Gives a flat tensor of a length, dtype and device, with arbitrary contents.
Allocate = Callable[[int, torch.dtype, torch.device], Tensor]


class Transport(ABC):
    """See ``Communicator`` for each collective. There are two ranks or more.

    Reductions get real numbers, except ``reduce_scatter_into``. The others get bytes.
    """

    def __init__(
        self, channel: ControlChannel, group: "dist.ProcessGroup | None", allocate: Allocate
    ) -> None:
        self.rank, self.size = channel.rank, channel.size
        self._channel, self._group, self._allocate = channel, group, allocate

    def own_part(self, full: Tensor) -> Tensor:
        return full.view(self.size, -1)[self.rank]

    @abstractmethod
    def reduce_scatter(self, full: Tensor, mean: bool) -> Handle: ...

    @abstractmethod
    def reduce_scatter_into(self, shard: Tensor, copy_in: CopyIn) -> Handle: ...

    @abstractmethod
    def all_reduce(self, full: Tensor, mean: bool) -> Handle: ...

    @abstractmethod
    def all_gather(self, full: Tensor) -> Handle: ...

    @abstractmethod
    def all_to_all(
        self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> Handle: ...

    @abstractmethod
    def broadcast(self, flat: Tensor, source: int) -> Handle: ...


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.dtype.is_complex else flat
