"""A model's weights, in buckets: how they get there, stay equal on all ranks, and leave."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.comm.agreement import Agreement, Topic
from distopt.comm.handles import Handle
from distopt.comm.heap import HeapTrimmer
from distopt.comm.side_stream import HOST, SideStream
from distopt.comm.transport import Cargo, Transport
from distopt.zero.bucket import Bucket, checksum
from distopt.zero.options import Options
from distopt.zero.slots import Slot, bucketed, capacity_for, from_masks, plan_for, to_mask

EDITED_WEIGHTS = Topic(
    "their weights",
    "The weights were changed after wrapping, and not alike on all ranks. Make the same change on "
    "every rank (with one seed, if it is random), or make it on one rank inside "
    "`with optimizer.gathered():`.",
)


class Weights:
    """The slots and buckets of one model. Buckets are only ever added, so no state has to move."""

    def __init__(
        self, slots: list[Slot], options: Options, transport: Transport, agreement: Agreement
    ) -> None:
        self.slots, self.options = slots, options
        self.transport, self.agreement = transport, agreement
        self.shards = options.shards(transport.size)
        self.capacity = capacity_for(bucketed(slots, options) or slots, options)
        # A rare large bucket, such as an embedding's, must not set the size of all buffers.
        transport.pool.largest = 2 * self.capacity
        self.device = slots[0].device
        self.buckets: list[Bucket] = []
        self._by_id = {id(slot.param): slot for slot in slots}
        self._heap = HeapTrimmer()
        self._streams: dict[torch.device, SideStream] = {}
        # A bucket that is missing here counts as edited, so the first step compares them all.
        self._versions: dict[int, int] = {}
        self._loose_versions: dict[Slot, int] = {}

    def slot_of(self, param: Tensor) -> Slot | None:
        return self._by_id.get(id(param))

    def slots_of(self, params: Iterable[Tensor]) -> list[Slot]:
        """Those of the parameters that have one."""
        return list(filter(None, map(self._by_id.get, map(id, params))))

    def bucket_of(self, slot: Slot) -> Bucket:
        assert slot.bucket is not None
        return self.buckets[slot.bucket]

    def has_master(self, slot: Slot) -> bool:
        return slot.bucket is not None and self.buckets[slot.bucket].master is not None

    def holds_any(self, params: Iterable[Tensor]) -> bool:
        return any(slot.bucket is not None for slot in self.slots_of(params))

    def add_slot(self, slot: Slot) -> None:
        slot.index = len(self.slots)
        self.slots.append(slot)
        self._by_id[id(slot.param)] = slot

    def add_buckets(self, slots: Sequence[Slot]) -> list[Bucket]:
        """Lay out new buckets. They hold no values until ``load``."""
        first = len(self.buckets)
        for plan in plan_for(slots, self.transport.size, self.capacity):
            members = [slots[position] for position in plan.offsets]
            for slot, offset in zip(members, plan.offsets.values(), strict=True):
                slot.bucket, slot.span = len(self.buckets), range(offset, offset + slot.numel)
            bucket = Bucket(
                len(self.buckets),
                members,
                plan.length,
                shards=self.shards,
                rank=self.transport.rank,
                stream=self._stream_for(members[0].device),
            )
            self.buckets.append(bucket)
        return self.buckets[first:]

    def load(self, bucket: Bucket, *, from_rank_0: bool, keep_full: bool) -> None:
        """Move the parameters' values into their bucket."""
        trainable = bucket.slots[0].param.requires_grad
        values = bucket.pack(bucket.master_dtype if trainable else bucket.dtype)
        if from_rank_0:
            self.transport.broadcast(values).wait()
        bucket.keep(values, keep_full=keep_full, trainable=trainable)

    def tidy_up_after(self, bucket: Bucket) -> None:
        """Call it where tensors of a bucket's parameters have just been dropped."""
        if bucket.device == HOST:
            self._heap.trim_if_grown()

    def load_loose(self, slot: Slot) -> None:
        """Cast and move a parameter that is in no bucket, and give it rank 0's values."""
        slot.param.data = slot.param.data.to(slot.device, slot.dtype)
        self.copy_from(0, slot.param if slot.param.is_sparse else slot.param.data)
        if not slot.param.is_inference():
            self._loose_versions[slot] = slot.param._version

    def copy_from(self, rank: int, tensor: Tensor) -> None:
        if self.transport.size == 1:
            return
        if tensor.layout != torch.strided or type(tensor.detach()) is not Tensor:
            # It has no flat bytes to send, so it goes pickled.
            mine = tensor.detach() if self.transport.rank == rank else None
            with torch.no_grad():
                tensor.copy_(self.agreement.peers.collect(mine, "a broadcast")[rank])
            return
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        before = flat.view(torch.uint8).clone()
        self.transport.broadcast(flat, rank).wait()
        # An equal tensor is left alone: it may be a read-only mapping of a file, or expanded.
        if not torch.equal(flat.view(torch.uint8), before):
            tensor.detach().copy_(flat.view(tensor.shape))

    def refresh(self) -> None:
        """Follow what the user has done to the parameters: unfrozen them, or replaced ``.data``."""
        for bucket in self.buckets:
            if bucket.full is not None:
                if bucket.reclaim_replaced(bucket.full):
                    self._versions.pop(bucket.index, None)
            elif bucket.master is None and any(slot.param.requires_grad for slot in bucket.slots):
                bucket.add_master(bucket.shard)
        thawed = [slot for slot in self.slots if slot.bucket is None and slot.param.requires_grad]
        # At stage 3 these can only be parameters that the model gained later. They stay whole.
        for bucket in self.add_buckets(thawed):
            self.load(bucket, from_rank_0=False, keep_full=True)

    def edited(self) -> tuple[int, int]:
        """Masks of the full buckets, and of the slots in none, that may differ between ranks."""
        buckets = to_mask(
            bucket.index
            for bucket in self.buckets
            if bucket.full is not None and self._versions.get(bucket.index) != bucket.version()
        )
        loose = self._loose_versions.items()
        return buckets, to_mask(
            s.index for s, version in loose if s.bucket is None and s.param._version != version
        )

    def compare_edited(self, masks: Sequence[tuple[int, int]], phase: str) -> None:
        """Raise on every rank if anything that any rank has edited differs between ranks."""
        buckets = [self.buckets[index] for index in from_masks(mask for mask, _ in masks)]
        loose = [self.slots[index] for index in from_masks(mask for _, mask in masks)]
        if (buckets or loose) and self.transport.size > 1:
            sums = {
                f"the checksum of {bucket.describe()}": checksum(bucket.full)
                for bucket in buckets
                if bucket.full is not None
            }
            sums |= {f"the checksum of {slot.name}": checksum(slot.param) for slot in loose}
            self.agreement.reach(phase, same={EDITED_WEIGHTS: sums})
        self._versions.update({bucket.index: bucket.version() for bucket in buckets})
        self._loose_versions.update({slot: slot.param._version for slot in loose})

    def note_change(self, bucket: Bucket, changed: Sequence[Slot]) -> None:
        """Autograd must notice, as it does in a plain step, if it has saved the old weights."""
        torch.autograd.graph.increment_version([slot.param for slot in changed])
        if bucket.index in self._versions:
            self._versions[bucket.index] += len(changed)

    def publish(self, bucket: Bucket, changed: Sequence[Slot], cargo: Cargo) -> Handle:
        """Bring this rank's new shard of the weights to every rank."""
        self.note_change(bucket, changed)
        if bucket.full is None or self.shards == 1:
            return Handle()
        return self.transport.gather(bucket.full, cargo)

    def gather(
        self, bucket: Bucket, shard: Tensor, dtype: torch.dtype, cargo: Cargo
    ) -> tuple[Tensor, Handle]:
        """Start to gather every rank's ``shard`` into a new buffer."""
        if cargo == "weights":
            full = self.transport.pool.take(bucket.length, dtype, bucket.device)
        else:
            # Outside training, the whole model may be gathered at once.
            full = bucket.empty(bucket.length, dtype)
        bucket.own_part(full).copy_(shard)
        return full, Handle() if self.shards == 1 else self.transport.gather(full, cargo)

    def share(self, values: Tensor) -> Tensor:
        """A few numbers from the holder of each shard, one row each."""
        table = torch.empty(self.shards, len(values), dtype=values.dtype, device=self.device)
        table[self.transport.rank % self.shards] = values
        if self.shards > 1:
            self.transport.gather(table.view(-1), "other").wait()
        return table

    def collect(
        self, slots: Sequence[Slot], values: Sequence[Any], phase: str, to: int | None
    ) -> list[tuple[Slot, list[Any]]]:
        """Each slot with its value from the holder of each shard, on rank ``to`` or on all."""
        if not slots or self.shards == 1:
            by_rank = [values] if to in (None, self.transport.rank) else []
        else:
            by_rank = self.agreement.peers.collect(values, phase, to=to)
        return [(slot, [each[i] for each in by_rank]) for i, slot in enumerate(slots) if by_rank]

    def release(self, device: torch.device | None) -> None:
        """Give each parameter its own storage again, in its original dtype, bucket by bucket."""
        self.refresh()
        for bucket in self.buckets:
            full = self._best_values(bucket)
            for slot in bucket.slots:
                values = slot.shaped(full, slot.span.start)
                slot.param.__class__ = slot.original_class
                slot.param.data = values.to(device or slot.device, slot.original_dtype, copy=True)
            bucket.full, bucket.shard, bucket.master = None, bucket.empty(0), None
        for slot in self.slots:
            if slot.bucket is None and type(slot.param) is slot.original_class:
                slot.param.data = slot.param.data.to(device or slot.device, slot.original_dtype)

    def _best_values(self, bucket: Bucket) -> Tensor:
        if bucket.full is not None and bucket.dtype == bucket.master_dtype:
            return bucket.full
        bucket.absorb_edits()
        shard = bucket.shard if bucket.master is None else bucket.master
        full, handle = self.gather(bucket, shard, shard.dtype, "other")
        handle.wait()
        return full

    def _stream_for(self, device: torch.device) -> SideStream | None:
        if self.options.offload and device not in self._streams:
            self._streams[device] = SideStream(device)
        return self._streams.get(device)
