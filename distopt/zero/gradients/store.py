"""Which parameters have a gradient, and what a user may do with it."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from distopt.comm.agreement import Claims, Topic
from distopt.comm.side_stream import HOST
from distopt.precision.norms import join_norms, piece_norms
from distopt.zero import backward
from distopt.zero.bucket import checksum
from distopt.zero.gradients.marker import GradientMarker, Markers
from distopt.zero.gradients.reducer import Reducer
from distopt.zero.slots import Slot, from_masks, to_mask
from distopt.zero.weights import Weights

_TRAINABLE = Topic(
    "which parameters require gradients", "Freeze and unfreeze the same layers on every rank."
)
_CLEARED = Topic("which gradients they have cleared", "Call zero_grad() alike on every rank.")
_EDITS = Topic(
    "how they have changed their gradients",
    "p.grad stands for the mean over ranks, so change it alike on every rank. To weight ranks by "
    "their number of tokens, use `optimizer.backward(loss, weight=tokens)`.",
)
_SCALE = Topic("their loss scale", "Build and load the GradScaler alike on every rank.")
_ORDER = Topic("the kind of norm", "Pass the same norm_type on every rank.")
_UNSYNCED = Topic(
    "which parameters have a gradient after no_sync()",
    "Run the last backward of a step outside no_sync(), or use optimizer.clip_grad_norm_().",
)


class Gradients:
    """The gradients of one model.

    A user clears a gradient by setting ``p.grad`` to None, which we can't see happen. ``refresh``
    looks for it, before anything reads or adds.

    Attributes:
        live: Slots with a gradient that all ranks know of. The same on every rank.
        pending: Slots to which this rank has added since the ranks last told each other.
        nonzero: Slots that have been added to since they were cleared or zeroed.
        generations: How often each slot's gradient has been cleared. Older markers raise.
        incoming: Gradients that autograd has just added to a marker.
        in_backward: Whether a backward has begun, and hasn't finished.
        announced: Whether the other ranks know of that backward.
        in_step: Whether the wrapped optimizer's ``step`` is running.
    """

    def __init__(self, weights: Weights, *, keeps_overflow: bool) -> None:
        self.weights, self.reducer = weights, Reducer(weights)
        self.is_whole = weights.options.stage == 0 and not weights.options.offload
        self.live: set[Slot] = set()
        self.pending: set[Slot] = set()
        self.nonzero: set[Slot] = set()
        self.generations: Counter[Slot] = Counter()
        self.incoming: dict[Slot, Tensor] = {}
        self.in_backward = self.announced = self.in_step = False
        self._markers = Markers()
        self._exposed: set[Slot] = set()
        self._norms: dict[float, Tensor] = {}
        self._owed_factors: dict[Slot, Tensor] = {}
        self._edits = 0
        self._keeps_overflow = keeps_overflow
        self.reducer.add_accumulators()

    def is_marked(self, slot: Slot) -> bool:
        grad = slot.param.grad
        return isinstance(grad, GradientMarker) and grad.stands_for(slot, self)

    def add(self, slot: Slot, gradient: Tensor, factor: float, *, ours: bool) -> None:
        """Add this rank's term to a parameter's gradient."""
        gradient, accumulator = gradient.detach(), self.reducer.of(slot)
        if gradient.layout != torch.strided and not accumulator.bucket.row_length:
            gradient, ours = gradient.to_dense(), True
        accumulator.add(slot, gradient, factor, ours=ours)
        self.pending.add(slot)
        self.nonzero.add(slot)
        self._mark(slot)

    def refresh(self) -> None:
        """Follow what the user has done: cleared gradients, assigned some, or unfrozen layers."""
        self.weights.refresh()
        self.reducer.add_accumulators()
        marked = {slot for slot in self.live | self.pending if self.is_marked(slot)}
        if not self.live <= marked:
            self._norms.clear()
        assigned = {
            slot: self._apart(slot.param.grad)
            for slot in self.weights.slots
            if slot not in marked and slot.param.grad is not None and self.weights.has_master(slot)
        }
        self.generations.update((self.live | self.pending) - marked)
        for slots in (self.live, self.pending, self.nonzero, self._exposed):
            slots &= marked
        self._apply_owed_factors()
        for accumulator in self.reducer.accumulators.values():
            accumulator.keep_only(marked)
        for slot, gradient in assigned.items():
            self.add(slot, gradient, 1 / self.weights.transport.size, ours=False)

    def check_current(self, marker: GradientMarker) -> None:
        slot = self.weights.slots[marker.slot_index]
        if marker.generation != self.generations[slot]:
            raise _old(slot)

    def claims(self) -> Claims:
        """What must be the same on every rank before gradients are combined."""
        slots = self.weights.slots
        trainable = to_mask(slot.index for slot in slots if slot.param.requires_grad)
        edits, self._edits = self._edits, 0
        return {
            _TRAINABLE: (hex(trainable), list(self.reducer.accumulators)),
            _CLEARED: hex(to_mask(slot.index for slot in self.live)),
            _EDITS: edits,
        }

    def news(self) -> tuple[int, int]:
        """What to tell the other ranks: the slots that this rank used, and its unsent buckets."""
        return to_mask(slot.index for slot in self.pending), self.reducer.unsent()

    def settle(self, news: Sequence[tuple[int, int]]) -> None:
        """Reduce whatever any rank has left. Afterwards the shards hold the true gradient."""
        for index in from_masks(unsent for _, unsent in news):
            self.reducer.send(index)
        self.reducer.drain()
        used = [self.weights.slots[index] for index in from_masks(used for used, _ in news)]
        for slot in used:
            if slot not in self.pending:
                self._mark(slot)
        if used:
            self._norms.clear()
        self.live.update(used)
        self.nonzero.update(used)
        self.pending.clear()

    def exposed(self) -> int:
        """A mask of the slots whose whole gradient the user has had, and may have changed."""
        return to_mask(slot.index for slot in self._exposed)

    def compare_exposed(self, masks: Iterable[int], phase: str) -> None:
        """Raise on every rank if such a gradient, once settled, differs between ranks."""
        self._exposed.clear()
        slots = [self.weights.slots[index] for index in from_masks(masks)]
        if slots and self.weights.transport.size > 1:
            sums = {f"the checksum for {slot.name}": checksum(self.piece(slot)) for slot in slots}
            self.weights.agreement.reach(phase, same={_EDITS: sums})

    def meet(self, phase: str, same: Claims | None = None) -> None:
        """Settle with the other ranks. Collective."""
        self.check_free()
        self.refresh()
        same = {**self.claims(), **(same or {})}
        self.settle(self.weights.agreement.reach(phase, same=same, share=self.news()))

    def check_free(self) -> None:
        if self.in_step:
            raise RuntimeError(
                "The wrapped optimizer's step() used a parameter that it didn't get from its "
                "param_groups, where ZeroOptimizer puts the shards. Make it read only those."
            )
        if self.in_backward and backward.is_running():
            raise RuntimeError(
                "A gradient can't be used during backward, when it isn't yet the mean over ranks. "
                "Use it after backward has returned."
            )
        self.recover()

    def recover(self) -> None:
        """If the last backward raised, land what it had sent. The rest counts as unsynced."""
        failed, self.in_backward = self.in_backward, False
        if failed and self.announced:
            self.weights.agreement.reach("the first call after a failed backward")
            self.reducer.drain()

    def piece(self, slot: Slot) -> Tensor:
        """This rank's elements of a live slot's gradient."""
        return self.reducer.of(slot).pieces[slot]

    def piece_if_live(self, slot: Slot) -> Tensor | None:
        return self.piece(slot) if slot in self.live else None

    def whole(self, slot: Slot, use: str) -> Tensor:
        if not self.is_whole or self.weights.bucket_of(slot).row_length:
            raise RuntimeError(
                f"{use} can't be applied to the gradient of {slot.name}: ZeroOptimizer keeps it in "
                "shards, and p.grad only stands for it. What works is p.grad.norm(), scaling or "
                "clamping in place by a scalar, torch's clip_grad_norm_ and clip_grad_value_, "
                "GradScaler and zero_grad(). For anything else use stage=0, without offload or "
                "sparse=True."
            )
        self._prepare(slot)
        self._exposed.add(slot)
        return slot.shaped(self.piece(slot))

    def norm(self, slot: Slot, order: float) -> Tensor:
        """One gradient's norm. The first call after a change is collective, and finds them all."""
        self._prepare(slot)
        if self.weights.shards == 1:
            return torch.linalg.vector_norm(self.piece(slot), order)
        if order not in self._norms:
            self.meet("p.grad.norm() or clip_grad_norm_()", {_ORDER: order})
            self._norms[order] = self.norms(order)
        return self._norms[order][slot.index].to(self.piece(slot).real.dtype, copy=True)

    def norms(self, order: float) -> Tensor:
        """Every slot's norm, from the settled shards. Collective."""
        pieces = list(map(self.piece_if_live, self.weights.slots))
        mine = piece_norms(pieces, order, self.weights.device)
        return join_norms(self.weights.share(mine), order)

    def edit(self, slot: Slot, method: str, scalars: Sequence[Tensor | float | None]) -> None:
        """Apply an elementwise, in-place tensor method to a gradient."""
        self._prepare(slot)
        piece = self.piece(slot)
        moved = [s.reshape(()).to(piece.device) if isinstance(s, Tensor) else s for s in scalars]
        if self._keeps_overflow and method.startswith("clamp"):
            # The loss scaler must still see an overflow, and only NaN survives clamping.
            piece.masked_fill_(piece.isinf(), torch.nan)
        getattr(piece, method)(*moved)
        self._note_edit(slot, moved)

    def zero(self, slot: Slot) -> None:
        self.check_free()
        self.reducer.of(slot).zero(slot)
        self.nonzero.discard(slot)
        self._owed_factors.pop(slot, None)
        if slot in self.live:
            self._note_edit(slot, ())

    def multiply(self, slots: Iterable[Slot], factor: Tensor) -> None:
        factors: dict[torch.device, Tensor] = {}
        for piece in map(self.piece, slots):
            if piece.device not in factors:
                factors[piece.device] = factor.to(piece.device)
            piece.mul_(factors[piece.device])
        self._norms.clear()

    def multiply_if_kept(self, slots: Iterable[Slot], factor: Tensor) -> None:
        """``multiply``, put off until the gradients are next used. Most loops clear them first."""
        self._owed_factors = dict.fromkeys(slots, factor)

    def unscale(self, slots: Sequence[Slot], found_inf: Tensor, inverse_scale: Tensor) -> None:
        """``GradScaler``'s unscaling. An inf in any rank's shard is found on every rank."""
        self._prepare(slots[0])
        scale = 1 / inverse_scale.item() if inverse_scale.device == HOST else None
        self.meet("GradScaler.unscale_() or GradScaler.step()", {_SCALE: scale})
        pieces = [self.piece(slot) for slot in slots]
        here = pieces[0].device
        found = torch.zeros(1, dtype=torch.float32, device=here)
        torch._amp_foreach_non_finite_check_and_unscale_(pieces, found, inverse_scale.to(here))
        anywhere = self.weights.share(found).max().to(found_inf.device)
        found_inf.copy_(torch.maximum(found_inf, anywhere))
        self._norms.clear()

    def forget_norms(self) -> None:
        self._norms.clear()

    def _prepare(self, slot: Slot) -> None:
        self.check_free()
        self._apply_owed_factors()
        if self.pending:
            marked = hex(to_mask(each.index for each in self.live | self.pending))
            self.meet("a use of p.grad after no_sync()", {_UNSYNCED: marked})
        if slot not in self.live:
            raise _old(slot)

    def _apart(self, gradient: Tensor) -> Tensor:
        """A gradient that the user has assigned, in memory that no reduction will overwrite."""
        if isinstance(gradient, GradientMarker):
            # A use of it would come back to refresh.
            owner, slot = gradient.gradients, gradient.slot
            if not owner.is_whole or owner.pending:
                raise RuntimeError(f"The gradient of {slot.name} can't be another parameter's.")
            return slot.shaped(owner.piece(slot)).clone()
        return gradient.clone() if self.is_whole else gradient

    def _apply_owed_factors(self) -> None:
        owed, self._owed_factors = self._owed_factors, {}
        if slots := [slot for slot in owed if slot in self.live]:
            self.multiply(slots, owed[slots[0]])

    def _note_edit(self, slot: Slot, scalars: Sequence[Tensor | float | None]) -> None:
        # A scalar on a GPU goes unread: reading it would make the host wait.
        readable = [s for s in scalars if not isinstance(s, Tensor) or s.device == HOST]
        values = [f"{float(scalar):.5g}" for scalar in readable if scalar is not None]
        self._edits = zlib.crc32(f"{slot.index} {values}".encode(), self._edits)
        self._norms.clear()

    def _mark(self, slot: Slot) -> None:
        if not self.is_marked(slot):
            slot.param.grad = self._markers.current(slot, self)


def _old(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"This is an old gradient of {slot.name}. p.grad only stands for the present one, and that "
        "has been cleared since. To keep a gradient, clone it, at stage=0."
    )
