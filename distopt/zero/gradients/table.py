"""Where the gradient of a sparse embedding adds up."""

import torch
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.transport import Transport, Wire
from distopt.zero.bucket import Bucket
from distopt.zero.gradients.accumulator import Accumulator
from distopt.zero.rows import Rows, send_to_all, send_to_holders
from distopt.zero.slots import Slot


class TableAccumulator(Accumulator):
    """This rank's terms wait as a sparse tensor, whose rows are sent. The shard is dense."""

    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        super().__init__(bucket, transport, bucket.zero_shard())
        self._rows = self.shard.view(-1, bucket.row_length)
        self._used = bucket.used_rows = self._rows.new_zeros(len(self._rows), dtype=torch.bool)
        self._arrived: list[Rows] = []

    def add(self, slot: Slot, gradient: Tensor, factor: float, *, ours: bool) -> None:
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            gradient = gradient.to_dense().to_sparse(1)
        total = gradient.to(self.bucket.master_dtype).coalesce() * factor
        if slot in self._waiting:
            earlier, earlier_factor = self._waiting[slot]
            total = earlier * earlier_factor + total
        self._waiting[slot], self.unsent = (total.coalesce(), 1.0), True

    def zero(self, slot: Slot) -> None:
        super().zero(slot)
        self._used.zero_()

    def _send(self, wire: Wire | None) -> Handle:
        bucket = self.bucket
        if self._waiting:
            gradient, factor = self._waiting.pop(bucket.slots[0])
            mine = Rows(gradient.indices()[0], gradient.values() * factor)
        else:
            values = bucket.empty(0, bucket.master_dtype).view(0, bucket.row_length)
            mine = Rows(bucket.empty(0, torch.int64), values)
        if self._is_whole:
            self._arrived = send_to_all(self._transport, mine)
        else:
            self._arrived = send_to_holders(self._transport, mine, len(self._rows))
        return Handle()

    def _land(self) -> Handle:
        if not self._filled:
            self._rows.zero_()
            self._used.zero_()
        first = self.bucket.own.start // self.bucket.row_length
        for numbers, values in self._arrived:
            places = numbers.to(self._rows.device) - first
            self._rows.index_add_(0, places, values.to(self._rows.device))
            self._used[places] = True
        self._arrived = []
        return Handle()
