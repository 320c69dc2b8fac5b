"""Any other optimizer: each tensor is stepped whole, on one rank."""

from collections import deque
from collections.abc import Iterable, Sequence, Set

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.comm.handles import Handle
from distopt.comm.transport import Cargo
from distopt.zero.bucket import Bucket
from distopt.zero.layout import overlap, shard_range
from distopt.zero.slots import Slot
from distopt.zero.stepping.stepper import GradientOf, Start, State, Step, Stepper, run_step
from distopt.zero.weights import Weights

# A bucket may have a single owner, so several must travel at once to use every rank's link.
_IN_FLIGHT = 4


class OwnerStepper(Stepper):
    """Sends masters and gradients to their owners, steps once, and sends the masters back.

    An optimizer that we don't know may count its calls, or index its groups. So its ``step`` runs
    once on every rank, and tensors owned elsewhere appear as empty ones without a gradient.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._rank = weights.transport.rank % weights.shards
        self._owners: dict[Slot, int] = {}
        self._loads = [0] * weights.shards
        self._stand_ins: dict[Slot, nn.Parameter] = {}
        self._placeholder_states: dict[Slot, State] = {}

    def owned(self) -> list[Slot]:
        return [slot for slot, owner in self._owners.items() if owner == self._rank]

    def owns(self, slot: Slot) -> bool:
        return self._owners[slot] == self._rank

    def note_settings(self, slot: Slot, whole: State) -> None:
        """Keep what a step reads of the state of a tensor that is owned elsewhere."""
        self._placeholder_states[slot] = _settings_in(whole)

    def may_change(self, optimizer: Optimizer, gradient_of: GradientOf) -> Iterable[Slot]:
        # An optimizer that we don't know may move a weight that has no gradient.
        return self.placed

    def plan(self, optimizer: Optimizer, gradient_of: GradientOf, writes: Set[Bucket]) -> Start:
        return lambda factor: self._step_all(optimizer, gradient_of)

    def _step_all(self, optimizer: Optimizer, gradient_of: GradientOf) -> Step:
        groups = self.groups_of(optimizer)
        slots = [slot for group in groups for slot in group]
        chosen = {slot for slot in slots if slot in self.placed}
        with_gradient = {slot for slot in chosen if gradient_of(slot) is not None}
        masters = self._to_owners(chosen, self._master_piece, "weights")
        gradients = self._to_owners(with_gradient, gradient_of, "gradients")

        for slot in slots:
            stand_in = self._stand_in(slot)
            if slot in masters:
                stand_in.data = slot.shaped(masters[slot])
                stand_in.grad = slot.shaped(gradients[slot]) if slot in gradients else None
        try:
            self._step(optimizer, groups, owned=set(masters))
            results = {slot: slot.flattened(self._stand_in(slot).data) for slot in masters}
        finally:
            for slot in masters:
                self._empty(slot)
        gradients.clear()
        self._from_owners(chosen, results)
        return lambda bucket: None

    def _step(self, optimizer: Optimizer, groups: list[list[Slot]], owned: set[Slot]) -> None:
        slots = [slot for group in groups for slot in group]
        before = [(key, v) for key, v in optimizer.state.items() if not isinstance(key, Tensor)]
        for slot in slots:
            state = optimizer.state.get(slot.param, {})
            if slot not in owned:
                state = self._placeholder_states.get(slot) or _settings_in(state)
            if state:
                before.append((self._stand_in(slot), state))
        stand_ins: list[list[Tensor]] = [[self._stand_in(s) for s in group] for group in groups]
        after = run_step(optimizer, stand_ins, before, **self.arguments)
        for slot in slots:
            if state := after.pop(self._stand_in(slot), None):
                if slot in owned:
                    optimizer.state[slot.param] = state
                else:
                    self._placeholder_states[slot] = state
        optimizer.state.update({k: v for k, v in after.items() if not isinstance(k, Tensor)})

    def _to_owners(
        self, chosen: set[Slot], piece_of: GradientOf, cargo: Cargo
    ) -> dict[Slot, Tensor]:
        """The elements of each chosen slot that this rank owns, in one flat tensor each."""
        wholes: dict[Slot, Tensor] = {}

        def start(bucket: Bucket, slots: list[Slot]) -> Handle:
            pieces = {slot: piece for slot in slots if (piece := piece_of(slot)) is not None}
            if self.weights.shards == 1:
                wholes.update(pieces)
                return Handle()
            mine, as_holder, as_owner = self._routes(bucket, slots)
            outgoing = torch.cat(list(pieces.values()))
            incoming = bucket.empty(sum(as_owner), bucket.master_dtype)
            handle = self.weights.transport.all_to_all(
                outgoing.to(bucket.device), as_holder, incoming, as_owner, cargo
            )
            # Shards and slots both lie in the bucket's order, so the pieces arrive in order.
            sizes, home = [slot.numel for slot in mine], outgoing.device
            return handle.then(
                lambda: wholes.update(zip(mine, incoming.to(home).split(sizes), strict=True))
            )

        _in_window(start(bucket, slots) for bucket, slots in self._by_bucket(chosen))
        return wholes

    def _from_owners(self, chosen: set[Slot], results: dict[Slot, Tensor]) -> None:
        def write(pieces: Sequence[Tensor], values: Sequence[Tensor]) -> None:
            for piece, new in zip(pieces, values, strict=True):
                if piece.data_ptr() != new.data_ptr():
                    piece.copy_(new)

        def start(bucket: Bucket, slots: list[Slot]) -> Handle:
            pieces = [self._master_piece(slot) for slot in slots]
            if self.weights.shards == 1:
                write(pieces, [results.pop(slot) for slot in slots])
                return Handle()
            mine, as_holder, as_owner = self._routes(bucket, slots)
            owned = [results.pop(slot).to(bucket.device, bucket.master_dtype) for slot in mine]
            outgoing = torch.cat([bucket.empty(0, bucket.master_dtype), *owned])
            incoming = bucket.empty(sum(as_holder), bucket.master_dtype)
            handle = self.weights.transport.all_to_all(
                outgoing, as_owner, incoming, as_holder, "weights"
            )
            return handle.then(lambda: write(pieces, incoming.split([len(p) for p in pieces])))

        _in_window(start(bucket, slots) for bucket, slots in self._by_bucket(chosen))

    def _by_bucket(self, chosen: set[Slot]) -> Iterable[tuple[Bucket, list[Slot]]]:
        """The chosen slots of each bucket, by owner and then by offset."""
        for bucket in self.weights.buckets:
            if slots := [slot for slot in bucket.slots if slot in chosen]:
                yield bucket, sorted(slots, key=self._owners.__getitem__)

    def _routes(self, bucket: Bucket, slots: list[Slot]) -> tuple[list[Slot], list[int], list[int]]:
        """The slots that this rank owns, and the elements that it shares with each other rank.

        First as the holder of a shard, by owner; then as an owner, by holder.
        """

        def held(slot: Slot, rank: int) -> int:
            shard = shard_range(bucket.length, self.weights.shards, rank)
            part = overlap(slot.span, shard, origin=0)
            return int(part.stop - part.start)

        mine = [slot for slot in slots if self._owners[slot] == self._rank]
        as_holder = [0] * self.weights.shards
        for slot in slots:
            as_holder[self._owners[slot]] += held(slot, self._rank)
        as_owner = [sum(held(slot, rank) for slot in mine) for rank in range(self.weights.shards)]
        return mine, as_holder, as_owner

    def _master_piece(self, slot: Slot) -> Tensor:
        bucket = self.weights.bucket_of(slot)
        assert bucket.master is not None
        return bucket.piece(bucket.master, slot)

    def _stand_in(self, slot: Slot) -> nn.Parameter:
        """The same object at every step, for optimizers that keep tables of their own."""
        if slot not in self._stand_ins:
            self._stand_ins[slot] = nn.Parameter(torch.empty(0, device="cpu"))
            self._empty(slot)
        stand_in = self._stand_ins[slot]
        stand_in.__dict__.update(slot.param.__dict__)
        return stand_in

    def _empty(self, slot: Slot) -> None:
        stand_in = self._stand_ins[slot]
        like = self._master_piece(slot) if self.weights.has_master(slot) else stand_in
        stand_in.grad = None
        stand_in.data = like.new_empty([0] * max(len(slot.shape), 1))

    def _assign(self, slots: Sequence[Slot]) -> None:
        self._owners |= assign_owners([s for s in slots if s not in self._owners], self._loads)

    def _local_state(self, slot: Slot, whole: State) -> State:
        if self.owns(slot):
            return {key: _laid_out_as(slot, value) for key, value in whole.items()}
        self.note_settings(slot, whole)
        return {}

    def _joined_state(self, slot: Slot, by_rank: Sequence[State]) -> State:
        return by_rank[self._owners[slot]]


def assign_owners(slots: Iterable[Slot], loads: list[int]) -> dict[Slot, int]:
    """Largest first, each to the rank with the fewest elements. ``loads`` keeps the count."""
    owners = {}
    for slot in sorted(slots, key=lambda slot: -slot.numel):
        owner = owners[slot] = loads.index(min(loads))
        loads[owner] += slot.numel
    return owners


def _laid_out_as(slot: Slot, value: object) -> object:
    """torch's fused steps ignore strides, so a state must lie in memory as its parameter does."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.shape != slot.shape:
        return value
    return slot.shaped(slot.flattened(value).contiguous())


def _settings_in(state: State) -> State:
    """Some constructors note a setting in the state, and ``step`` reads it for every tensor."""
    return {key: value for key, value in state.items() if isinstance(value, bool | str)}


def _in_window(handles: Iterable[Handle]) -> None:
    """Start each operation, with only a few unfinished at a time, and finish all."""
    unfinished: deque[Handle] = deque()
    for handle in handles:
        unfinished.append(handle)
        if len(unfinished) >= _IN_FLIGHT:
            unfinished.popleft().wait()
    for handle in unfinished:
        handle.wait()
