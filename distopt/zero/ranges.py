"""A rank's weights, masters and optimizer state, as flat ranges of whole tensors.

Checkpoints see the core only through this file, so they know nothing of buckets or stages.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.zero.core import CORES, Core
from distopt.zero.optimizer import ZeroOptimizer
from distopt.zero.redundancy.optimizer import ZeroRedundancyOptimizer
from distopt.zero.redundancy.shards import Shards
from distopt.zero.slots import Slot
from distopt.zero.stage3.dropped import LENDERS
from distopt.zero.stage3.lender import Lender
from distopt.zero.stepping.owners import OwnerStepper
from distopt.zero.stepping.slices import is_elementwise
from distopt.zero.stepping.state_dict import check_state_is_all
from distopt.zero.stepping.stepper import State
from distopt.zero.stepping.wrapped import Wrapped
from distopt.zero.weights import Weights


class Span(NamedTuple):
    """Some elements of a tensor, counted in ``order``: its dimensions from slowest to fastest."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    elements: range

    @classmethod
    def whole(cls, shape: Sequence[int], strides: Sequence[int]) -> "Span":
        """All elements, by address. Layouts that count them alike get the same ``order``."""
        long = [dim for dim, size in enumerate(shape) if size > 1]
        by_stride = iter(sorted(long, key=lambda dim: -strides[dim]))
        order = tuple(next(by_stride) if dim in long else dim for dim in range(len(shape)))
        return cls(tuple(shape), order, range(torch.Size(shape).numel()))

    @classmethod
    def of(cls, tensor: Tensor) -> "Span":
        return cls.whole(tensor.shape, tensor.stride())

    def is_row_major(self) -> bool:
        return list(self.order) == sorted(self.order)

    def flattened(self, whole: Tensor) -> Tensor:
        """These elements of a tensor. A view, if it lies densely in this order."""
        return whole.permute(self.order).reshape(-1)[self.elements.start : self.elements.stop]

    def shaped(self, flat: Tensor) -> Tensor:
        """All the elements in this order, viewed as the tensor."""
        permuted = flat.view([self.shape[dim] for dim in self.order])
        return permuted.permute([self.order.index(dim) for dim in range(len(self.order))])


class ShardedWeights:
    """The weights that one ZeroOptimizer has put into buckets.

    Attributes:
        is_divided: Whether each rank has only a part of the masters.
        has_optimizer: False at stage 3, once the wrapper has been dropped.
    """

    def __init__(self, weights: Weights, core: Core | None, lender: Lender | None) -> None:
        self._weights, self._core, self._lender = weights, core, lender
        self.peers, self.is_divided = weights.agreement.peers, weights.shards > 1
        self.has_optimizer = core is not None

    @classmethod
    def holding(cls, params: Sequence[Tensor]) -> list["ShardedWeights"]:
        """Those that hold any of the parameters. At stage 3 they outlive their optimizer."""
        found = {id(each.weights): cls(each.weights, None, each) for each in LENDERS}
        found |= {id(each.weights): cls(each.weights, each, each.lender) for each in CORES}
        return [each for each in found.values() if each._weights.holds_any(params)]

    def holds(self, param: Tensor) -> bool:
        return self._weights.holds_any([param])

    def is_gathered(self) -> bool:
        """Whether the model is using a copy of the shards, inside ``gathered()``."""
        return self._lender is not None and bool(self._lender.pinned)

    def catch_up(self, phase: str, *, collective: bool) -> None:
        """Bring the masters up to date with all that the user has done."""
        if self._core is not None and (collective or self.peers.size == 1):
            self._core.meet(phase)
        else:
            if self._lender is not None:
                self._lender.abandon_calls()
            self._weights.refresh()
        for bucket in self._weights.buckets:
            bucket.absorb_edits()

    def piece(self, param: Tensor) -> tuple[Span, Tensor]:
        """A view of this rank's elements: of the master, where there is one."""
        (slot,) = self._weights.slots_of([param])
        bucket = self._weights.bucket_of(slot)
        values = bucket.shard if bucket.master is None else bucket.master
        return _own_span(self._weights, slot), bucket.piece(values, slot)

    def publish(self, changed: Set[int]) -> None:
        """Set the weights from the pieces of the parameters with these ids. Collective."""
        for bucket in self._weights.buckets:
            if slots := [slot for slot in bucket.slots if id(slot.param) in changed]:
                bucket.write_shard()
                self._weights.publish(bucket, slots, "other").wait()


@contextmanager
def without_gathering() -> Iterator[None]:
    """Inside, a stage-3 model's ``state_dict`` and ``load_state_dict`` leave it in shards."""
    lenders = list(LENDERS)
    for lender in lenders:
        vars(lender).update(enter=_stay_idle, leave=_stay_idle)
    try:
        yield
    finally:
        for lender in lenders:
            del vars(lender)["enter"], vars(lender)["leave"]


def _stay_idle(*_: object) -> None:
    return None


class ShardedState:
    """The state of one plain optimizer inside a wrapper."""

    def __init__(self, wrapped: Wrapped) -> None:
        self.optimizer, self._stepper = wrapped
        self._weights = self._stepper.weights
        self._rank = self._weights.transport.rank % self._weights.shards

    def check_can_be_saved(self) -> None:
        check_state_is_all(self.optimizer)

    def stepped_as(self, param: Tensor) -> tuple[torch.device, torch.dtype]:
        return self._stepper.stepped_as(self._slot(param))

    def holds(self, param: Tensor) -> bool:
        """Whether this rank keeps any of the parameter's state."""
        slot, stepper = self._slot(param), self._stepper
        if slot not in stepper.placed:
            return True
        if isinstance(stepper, OwnerStepper):
            return stepper.owns(slot)
        return not slot.numel or bool(_own_span(self._weights, slot).elements)

    def leads(self, param: Tensor) -> bool:
        """True on one rank of those that hold the state. It speaks for what is not cut up."""
        slot = self._slot(param)
        if slot in self._stepper.placed and isinstance(self._stepper, OwnerStepper):
            return self.holds(param)
        if slot not in self._stepper.placed or not slot.numel:
            return self._rank == 0
        return self.holds(param) and _own_span(self._weights, slot).elements.start == 0

    def span(self, param: Tensor, key: object, value: object) -> Span | None:
        """The elements that this rank keeps of one entry of the state, if that is cut up."""
        slot = self._slot(param)
        is_cut = slot in self._stepper.placed and not isinstance(self._stepper, OwnerStepper)
        return _own_span(self._weights, slot) if is_cut and is_elementwise(key, value) else None

    def put(self, param: Tensor, state: State) -> None:
        """Set the state. A rank that holds none of it passes its entries that are no tensors."""
        if self.holds(param):
            self.optimizer.state[param] = state
        elif isinstance(self._stepper, OwnerStepper):
            self._stepper.note_settings(self._slot(param), state)

    def whole_span(self, param: Tensor) -> Span:
        """All elements, in the order in which the optimizer sees them."""
        slot = self._slot(param)
        return Span.whole(slot.shape, slot.strides)

    def settle(self) -> None:
        self._stepper.settle(self.optimizer)

    def _slot(self, param: Tensor) -> Slot:
        return self._weights.slots_of([param])[0]


class ShardedOptimizer:
    """A ZeroOptimizer or a ZeroRedundancyOptimizer."""

    def __init__(self, wrapper: ZeroOptimizer | ZeroRedundancyOptimizer) -> None:
        self._wrapper = wrapper
        self.loss_scaler = None
        if isinstance(wrapper, ZeroOptimizer):
            wrapper._core.check_in_use()
            self.loss_scaler = wrapper.loss_scaler
        weights = self._parts().weights
        self.peers, self.is_divided = weights.agreement.peers, weights.shards > 1

    @classmethod
    def of(cls, thing: object) -> "ShardedOptimizer | None":
        return cls(thing) if isinstance(thing, ZeroOptimizer | ZeroRedundancyOptimizer) else None

    def catch_up(self, phase: str, *, collective: bool) -> None:
        """Divide the state of the parameters that have become trainable."""
        if collective or self.peers.size == 1:
            self._parts().meet(phase)
        for optimizer, stepper in self._wrapped():
            stepper.place(optimizer)

    def members(self) -> list[ShardedState]:
        return [ShardedState(each) for each in self._wrapped()]

    def note_save(self) -> None:
        for each in self._hooked():
            for before in each._optimizer_state_dict_pre_hooks.values():
                before(each)

    def note_load(self, phase: str) -> None:
        if isinstance(self._wrapper, ZeroRedundancyOptimizer):
            self._wrapper._shards.drop_consolidated(phase)
        for each in self._hooked():
            for after in each._optimizer_load_state_dict_post_hooks.values():
                after(each)

    def has_hooks_on_the_dict(self) -> bool:
        """They would need the whole state dict, which a checkpoint never builds."""
        return any(
            each._optimizer_state_dict_post_hooks or each._optimizer_load_state_dict_pre_hooks
            for each in self._hooked()
        )

    def _hooked(self) -> list[Optimizer]:
        return [*self._wrapper._optimizers, self._wrapper]

    def _parts(self) -> Core | Shards:
        wrapper = self._wrapper
        return wrapper._core if isinstance(wrapper, ZeroOptimizer) else wrapper._shards

    def _wrapped(self) -> list[Wrapped]:
        wrapped = self._parts().wrapped
        return [wrapped] if isinstance(wrapped, Wrapped) else wrapped


def _own_span(weights: Weights, slot: Slot) -> Span:
    mine = weights.bucket_of(slot).piece_range(slot)
    return Span.whole(slot.shape, slot.strides)._replace(elements=range(mine.start, mine.stop))
