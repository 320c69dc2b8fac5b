"""One flat buffer of weights, and this rank's shard of it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from distopt.comm.side_stream import SideStream
from distopt.precision.masters import absorb_edits, master_dtype
from distopt.zero.layout import overlap, shard_range
from distopt.zero.slots import Slot

_WORDS_AT_ONCE = 2**18
_ODD = 0x2545F4914F6CDD1D


class Bucket:
    """Up to three tensors hold the weights. Wherever two can be the same memory, they are.

    Attributes:
        places: Where each slot's elements lie in this rank's shard.
        full: All of the bucket, as the model computes with it. None at stage 3.
        shard: This rank's elements on the device: a view of ``full``, or at stage 3 what ``full``
            is gathered from. There it is the master itself, unless that is offloaded.
        master: This rank's elements as the optimizer updates them. None while all are frozen.
        stream: Copies to and from the host, if the master is offloaded.
        row_length: Above 0 if the bucket is one table, and travels as rows.
        used_rows: For a table, which rows of the shard its gradient has.
    """

    def __init__(
        self,
        index: int,
        slots: list[Slot],
        length: int,
        *,
        shards: int,
        rank: int,
        stream: SideStream | None,
    ) -> None:
        self.index, self.slots, self.length, self.stream = index, slots, length, stream
        self.unit, self.device, self.dtype = slots[0].unit, slots[0].device, slots[0].dtype
        self.master_dtype = master_dtype(self.dtype)
        self.gradient_bytes = length * self.master_dtype.itemsize
        self.own = shard_range(length, shards, rank % shards)
        self.places = {slot: overlap(slot.span, self.own, origin=self.own.start) for slot in slots}
        self.row_length = slots[0].trained_row_length()
        self.used_rows: Tensor | None = None
        self.full: Tensor | None = None
        self.shard = self.empty(0)
        self.master: Tensor | None = None
        self._bound: dict[Slot, weakref.ref[torch.UntypedStorage]] = {}

    def empty(self, length: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(length, dtype=dtype or self.dtype, device=self.device)

    def zero_shard(self) -> Tensor:
        """Room for a gradient beside the master."""
        allocate = self.empty if self.stream is None else self.stream.host_buffer
        return allocate(len(self.own), self.master_dtype).zero_()

    def own_part(self, full: Tensor) -> Tensor:
        return full[self.own.start : self.own.stop]

    def piece(self, shard: Tensor, slot: Slot) -> Tensor:
        """The elements of ``slot`` in a tensor that is laid out like this rank's shard."""
        return shard[self.places[slot]]

    def piece_range(self, slot: Slot) -> slice:
        """Which of the slot's elements are in this rank's shard."""
        return overlap(slot.span, self.own, origin=slot.span.start)

    def pack(self, dtype: torch.dtype) -> Tensor:
        """The parameters' present values in a new flat buffer."""
        flat = self.empty(self.length, dtype).zero_()
        for slot in self.slots:
            slot.shaped(flat, slot.span.start).copy_(slot.param.detach())
        return flat

    def keep(self, values: Tensor, *, keep_full: bool, trainable: bool) -> None:
        """Take the weights from ``values``, which is at least as precise as the masters."""
        if keep_full:
            self.full = values.to(self.dtype)
            self.shard = self.own_part(self.full)
            self.bind(self.full)
        else:
            self.shard = self.own_part(values).to(self.dtype, copy=True)
        if trainable:
            self.add_master(self.own_part(values))

    def add_master(self, values: Tensor) -> None:
        if self.stream is not None:
            self.master = self.stream.host_buffer(len(values), self.master_dtype).copy_(values)
        elif self.dtype == self.master_dtype:
            self.master = self.shard
        else:
            self.master = values.to(self.master_dtype, copy=True)
            if self.full is None:
                self.shard = self.master

    def bind(self, full: Tensor) -> None:
        """Point the parameters into ``full``.

        Each gets a storage object of its own over the shared memory. To ``torch.save``,
        safetensors and ``deepcopy`` it is then an ordinary tensor, and not a view of a bucket.
        """
        storage, width = full.untyped_storage(), full.itemsize
        for slot in self.slots:
            memory = storage[slot.span.start * width : slot.span.stop * width]
            slot.param.data = self.empty(0).set_(memory, 0, slot.shape, slot.strides)
            self._bound[slot] = weakref.ref(memory)

    def holds(self, slot: Slot, full: Tensor) -> bool:
        """Whether the parameter still lies in its place in ``full``."""
        place = full.data_ptr() + slot.span.start * full.itemsize
        param = slot.param
        return not slot.span or (param.data_ptr() == place and param.stride() == slot.strides)

    def reclaim_replaced(self, full: Tensor) -> bool:
        """Bring back the parameters whose ``.data`` no longer lies in ``full``, if any."""
        replaced = [slot for slot in self.slots if not self.holds(slot, full)]
        for slot in replaced:
            if _describe(slot.param) != _describe(slot):
                raise RuntimeError(
                    f"{slot.name} was {_describe(slot)} when it was wrapped, and is now "
                    f"{_describe(slot.param)}. Move, cast and resize the model before wrapping "
                    "it, or pass device= and dtype= to ZeroOptimizer."
                )
        # Someone holds the old `.data`, as a backup while a moving average is swapped in.
        if any(slot in self._bound and self._bound[slot]() is not None for slot in replaced):
            self._move(full)
        # All are read before any is written: one may now be a view of another's place.
        for slot, values in [(slot, slot.param.detach().clone()) for slot in replaced]:
            slot.shaped(full, slot.span.start).copy_(values)
        if replaced:
            self.bind(full)
        return bool(replaced)

    def _move(self, full: Tensor) -> None:
        """Give ``full`` new memory, and leave the old to those who hold it."""
        full.data = full.clone()
        if full is self.full:
            shard = self.own_part(full)
            self.master = shard if self.master is self.shard else self.master
            self.shard = shard

    def absorb_edits(self) -> None:
        """Bring the user's edits to the weights into the masters."""
        if self.master is not None and self.master is not self.shard:
            weights = self.shard if self.stream is None else self.stream.to_host(self.shard)
            absorb_edits(self.master, weights)

    def write_shard(self) -> None:
        """Round the masters into this rank's weights."""
        if self.master is None or self.master is self.shard:
            return
        if self.stream is None:
            self.shard.copy_(self.master)
        else:
            rounded = self.stream.host_buffer(len(self.master), self.dtype).copy_(self.master)
            self.stream.copy(self.shard, rounded).wait()

    def has_rounded_copy(self) -> bool:
        """Whether the shard holds the masters again, in 16 bits."""
        return self.master is not None and self.master.dtype != self.shard.dtype

    @contextmanager
    def on_host(self) -> Iterator[Tensor]:
        """The shard beside its offloaded master, for a step to read and write."""
        assert self.stream is not None
        on_host = self.stream.to_host(self.shard)
        yield on_host
        self.stream.copy(self.shard, on_host).wait()

    def write_back(self, full: Tensor) -> None:
        """At stage 3, keep any edits to gathered weights."""
        absorb_edits(self.shard, self.own_part(full))

    def version(self) -> int:
        """Grows when a parameter is changed in place, though not through ``.data``."""
        return sum(slot.param._version for slot in self.slots)

    def describe(self) -> str:
        more = f" (or one of {len(self.slots) - 1} beside it)" if len(self.slots) > 1 else ""
        return f"{self.slots[-1].name}{more}"


def _describe(tensor: Tensor | Slot) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def checksum(tensor: Tensor) -> int:
    """Tells tensors with different bits apart. Waits for the device."""
    if not tensor.numel():
        return 0
    data = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    pieces = [*data[:whole].view(torch.int64).split(_WORDS_AT_ONCE), data[whole:].long()]
    # A factor for each place, or swapped rows would go unseen.
    factors = torch.arange(1, max(map(len, pieces)) + 1, device=data.device).mul_(_ODD)
    factors = (factors ^ (factors >> 29)) | 1
    # Sums of integers wrap around, so they don't depend on the order or on the device.
    total = factors.new_zeros(())
    for words in pieces:
        # The shift brings the sign bits down. At the top, they would cancel in pairs.
        total = total * _ODD + (words >> 32).add_(words).mul_(factors[: len(words)]).sum()
    return int(total)
