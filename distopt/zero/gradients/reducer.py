"""Sends buckets of gradients on their way, a few at a time."""

from collections.abc import Sequence

from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.spans import span
from distopt.comm.transport import Wire
from distopt.zero.bucket import Bucket
from distopt.zero.gradients.accumulator import Accumulator, InPlaceAccumulator, ShardAccumulator
from distopt.zero.slots import Slot, to_mask
from distopt.zero.weights import Weights


def may_fly(sizes: Sequence[int], capacity: int) -> bool:
    """Whether buckets of these sizes may travel at once.

    One travels while backward fills the next. A second covers an uneven pace, unless a large
    tensor has made them too big.
    """
    return len(sizes) < 2 or (len(sizes) == 2 and sum(sizes) <= 2 * capacity)


class Reducer:
    """Every rank must ``send`` the same buckets in the same order.

    Attributes:
        accumulators: By bucket index, for the buckets that have a master.
        loss_scale: That of the latest backward. An fp16 wire carries gradients at this scale.
    """

    def __init__(self, weights: Weights) -> None:
        self.accumulators: dict[int, Accumulator] = {}
        self.loss_scale = 1.0
        self._weights, self._transport = weights, weights.transport
        self._in_flight: dict[Bucket, Handle] = {}
        self._landing = Handle()

    def add_accumulators(self) -> None:
        """Give every trainable bucket a place for its gradients."""
        in_place = self._weights.options.reduces_in_place(self._transport.size)
        kind = InPlaceAccumulator if in_place else ShardAccumulator
        for bucket in self._weights.buckets:
            if bucket.master is not None and bucket.index not in self.accumulators:
                self.accumulators[bucket.index] = kind(bucket, self._transport)

    def of(self, slot: Slot) -> Accumulator:
        assert slot.bucket is not None
        return self.accumulators[slot.bucket]

    def unsent(self) -> int:
        """A mask of the buckets to which this rank has added since they were last sent."""
        return to_mask(index for index, each in self.accumulators.items() if each.unsent)

    def send(self, index: int) -> None:
        accumulator = self.accumulators[index]
        while accumulator.in_flight or not self._has_room_for(accumulator.bucket):
            self._wait_for_oldest()
        self._weights.tidy_up_after(accumulator.bucket)
        with span("pack"):
            full = accumulator.pack()
        handle = self._start(full)
        self._in_flight[accumulator.bucket] = handle.then(lambda: self._land(accumulator, full))

    def drain(self) -> None:
        """Wait until every shard holds all that was sent."""
        while self._in_flight:
            self._wait_for_oldest()
        self._landing.wait()
        for stream in {each.bucket.stream for each in self.accumulators.values()}:
            if stream is not None:
                stream.synchronize()

    def _has_room_for(self, bucket: Bucket) -> bool:
        sizes = [each.gradient_bytes for each in (*self._in_flight, bucket)]
        return may_fly(sizes, self._weights.capacity)

    def _wait_for_oldest(self) -> None:
        self._in_flight.pop(next(iter(self._in_flight))).wait()

    def _start(self, full: Tensor) -> Handle:
        transport = self._transport
        dtype = self._weights.options.wire_dtype(transport.size)
        wire = None if dtype is None else Wire(dtype, gain=self.loss_scale)
        reduce = transport.all_reduce if self._weights.shards == 1 else transport.reduce
        return reduce(full, wire)

    def _land(self, accumulator: Accumulator, full: Tensor) -> None:
        self._landing.wait()
        with span("land"):
            self._landing = accumulator.land(full)
