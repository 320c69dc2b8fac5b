"""Where one bucket's gradients add up, before and after they are reduced."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.transport import Transport, Wire
from distopt.zero.bucket import Bucket
from distopt.zero.gradients.terms import Term, fill, write
from distopt.zero.layout import join_adjacent
from distopt.zero.slots import Slot


class Accumulator(ABC):
    """Nothing is zeroed until it has to be: a slot outside ``_filled`` holds arbitrary values.

    Attributes:
        shard: This rank's shard of the true gradient, once nothing is unsent.
        pieces: Each slot's part of the shard.
        stretches: The same elements in as few tensors as the padding between them allows.
        unsent: Whether this rank has added something since the last ``send``.
        in_flight: Whether a reduction has started and not yet landed.
    """

    def __init__(self, bucket: Bucket, transport: Transport, shard: Tensor) -> None:
        self.bucket, self.shard = bucket, shard
        self.pieces = {slot: bucket.piece(shard, slot) for slot in bucket.slots}
        self.stretches = [shard[part] for part in join_adjacent(bucket.places.values())]
        self.unsent = False
        self.in_flight = False
        self._transport = transport
        self._is_whole = len(bucket.own) == bucket.length
        self._filled: set[Slot] = set()
        self._waiting: dict[Slot, Term] = {}

    def add(self, slot: Slot, gradient: Tensor, factor: float, *, ours: bool) -> None:
        """Add ``gradient * factor``. Unless it is ``ours``, the tensor is not kept."""
        self.unsent = True
        if slot not in self._waiting:
            self._waiting[slot] = (gradient if ours else gradient.clone(), factor)
            return
        earlier, earlier_factor = self._waiting[slot]
        total = earlier.to(self.bucket.master_dtype)
        if earlier_factor != 1:
            total.mul_(earlier_factor)
        self._waiting[slot] = (total.add_(gradient, alpha=factor), 1.0)

    def keep_only(self, slots: set[Slot]) -> None:
        self._filled &= slots
        self._waiting = {slot: held for slot, held in self._waiting.items() if slot in slots}

    def zero(self, slot: Slot) -> None:
        self._waiting.pop(slot, None)
        self.pieces[slot].zero_()

    def rescale(self, factor: float) -> None:
        """Multiply everything that this rank holds, sent or not."""
        self._waiting = {slot: (g, old * factor) for slot, (g, old) in self._waiting.items()}
        self.shard.mul_(factor)

    @property
    def nbytes(self) -> int:
        """The memory that is always allocated."""
        return self.shard.nbytes

    def send(self, wire: Wire | None) -> Handle:
        """Start to reduce this rank's terms. Collective."""
        handle = self._send(wire)
        self.unsent, self.in_flight = False, True
        return handle

    def land(self) -> Handle:
        """Take the result, once the handle of ``send`` has been waited for."""
        handle = self._land()
        self._filled, self.in_flight = set(self.bucket.slots), False
        return handle

    @abstractmethod
    def _send(self, wire: Wire | None) -> Handle: ...

    @abstractmethod
    def _land(self) -> Handle: ...


class InPlaceAccumulator(Accumulator):
    """Keeps full gradients, as stages 0 and 1 do. The shard is a view of them."""

    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        self._full = bucket.empty(bucket.length, bucket.master_dtype).zero_()
        self._places = {slot: slot.shaped(self._full, slot.span.start) for slot in bucket.slots}
        self._reduced = False
        super().__init__(bucket, transport, bucket.own_part(self._full))

    @property
    def nbytes(self) -> int:
        return self._full.nbytes

    def add(self, slot: Slot, gradient: Tensor, factor: float, *, ours: bool) -> None:
        if self.in_flight:
            super().add(slot, gradient, factor, ours=ours)
            return
        self._reopen()
        self.unsent = True
        if slot in self._filled:
            self._places[slot].add_(gradient, alpha=factor)
        else:
            write(self._places[slot], gradient, factor)
            self._filled.add(slot)

    def zero(self, slot: Slot) -> None:
        self._waiting.pop(slot, None)
        self._places[slot].zero_()

    def rescale(self, factor: float) -> None:
        self._waiting = {slot: (g, old * factor) for slot, (g, old) in self._waiting.items()}
        self._full.mul_(factor)

    def _send(self, wire: Wire | None) -> Handle:
        self._reopen()
        while self._waiting:
            slot, (gradient, factor) = self._waiting.popitem()
            self.add(slot, gradient, factor, ours=True)
        for slot in self.bucket.slots:
            if slot not in self._filled:
                self.zero(slot)
        reduce = self._transport.all_reduce if self._is_whole else self._transport.reduce
        return reduce(self._full, wire)

    def _land(self) -> Handle:
        self._reduced = True
        return Handle()

    def _reopen(self) -> None:
        """After a reduction each part's owner holds its whole sum, so the others must hold zero."""
        if self._reduced and self._filled:
            parts, rank = self._full.view(self._transport.size, -1), self._transport.rank
            parts[:rank].zero_()
            parts[rank + 1 :].zero_()
        self._reduced = False


class ShardAccumulator(Accumulator):
    """Keeps only a shard. Autograd's tensors wait until the transport asks for their elements."""

    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        super().__init__(bucket, transport, bucket.zero_shard())
        self._arriving = self.shard

    def _send(self, wire: Wire | None) -> Handle:
        bucket, transport = self.bucket, self._transport
        if self._filled or bucket.stream is not None:
            self._arriving = transport.pool.take(len(bucket.own), self.shard.dtype, bucket.device)
        terms, self._waiting = self._waiting, {}
        if not self._is_whole:
            return transport.reduce_into(self._arriving, partial(fill, bucket, terms), wire)
        fill(bucket, terms, 0, self._arriving)
        return transport.all_reduce(self._arriving, wire)

    def _land(self) -> Handle:
        arrived, self._arriving = self._arriving, self.shard
        if arrived is self.shard:
            return Handle()
        for slot in set(self.bucket.slots) - self._filled if self._filled else ():
            self.pieces[slot].zero_()
        if (stream := self.bucket.stream) is None:
            (self.shard.add_ if self._filled else self.shard.copy_)(arrived)
            return Handle()
        if self._filled:
            # Summed on the device, so that backward never waits for the host.
            earlier = torch.empty_like(arrived)
            stream.copy(earlier, self.shard).wait()
            arrived.add_(earlier)
        return stream.copy(self.shard, arrived)
