"""What every way of dividing an optimizer's work has in common."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.comm.side_stream import HOST
from distopt.precision.masters import master_dtype
from distopt.zero.bucket import Bucket
from distopt.zero.slots import Slot
from distopt.zero.weights import Weights

State = dict[Any, Any]
#: This rank's elements of a slot's gradient, or None if it has no gradient.
GradientOf = Callable[[Slot], Tensor | None]
#: Once it has had a bucket, that bucket's masters are new.
Step = Callable[[Bucket], None]
#: Begins a step. A one-pass stepper takes a factor for the gradients.
Start = Callable[[Tensor | None], Step]


class Stepper(ABC):
    """Divides one optimizer's state and work among the ranks.

    It holds no reference to the optimizer, which holds one to it: state that is in shards can be
    put together again for as long as the state exists.

    Attributes:
        placed: The slots whose state is divided. A frozen parameter's stays whole on every rank.
        arguments: Keywords for the optimizer's ``step``. No elementwise optimizer takes any.
        is_one_pass: Whether the optimizer can also clip, and write 16-bit weights.
    """

    is_one_pass = False

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.placed: set[Slot] = set()
        self.arguments: dict[str, Any] = {}

    def groups_of(self, optimizer: Optimizer) -> list[list[Slot]]:
        return [self.weights.slots_of(group["params"]) for group in optimizer.param_groups]

    def place(self, optimizer: Optimizer) -> None:
        """Divide the state of every parameter that is trainable, and hasn't been placed."""
        for group, slots in zip(optimizer.param_groups, self.groups_of(optimizer), strict=True):
            new = [s for s in slots if s not in self.placed and self.weights.has_master(s)]
            self._assign(new)
            for slot in new:
                whole = optimizer.state.pop(slot.param, {})
                if local := self._local_state(slot, whole):
                    optimizer.state[slot.param] = self._moved(slot, local, group)
            self.placed.update(new)

    def whole_state(self, optimizer: Optimizer, phase: str, to: int | None) -> State:
        """A copy of the state as a plain optimizer would hold it, on the CPU. Collective."""
        placed = {id(slot.param) for slot in self.placed}
        whole = {key: to_host(v) for key, v in optimizer.state.items() if id(key) not in placed}
        for bucket in self.weights.buckets:
            slots = [slot for slot in bucket.slots if slot in self.placed]
            mine = [optimizer.state.get(slot.param, {}) for slot in slots]
            for slot, by_rank in self.weights.collect(slots, to_host(mine), phase, to):
                whole[slot.param] = self._joined_state(slot, by_rank)
        return {key: state for key, state in whole.items() if state or not torch.is_tensor(key)}

    def stepped_as(self, slot: Slot) -> tuple[torch.device, torch.dtype]:
        """Where the optimizer sees the parameter, and in which dtype."""
        if slot not in self.placed:
            return HOST, master_dtype(slot.dtype)
        master = self.weights.bucket_of(slot).master
        assert master is not None
        return master.device, master.dtype

    def settle(self, optimizer: Optimizer) -> None:
        """As in torch's own load, let the class upgrade older state.

        It sees empty stand-ins. A parameter may be in shards, or have a narrower dtype than the
        state, which must not be made to match it.
        """

        def stand_in(slot: Slot) -> Tensor:
            device, dtype = self.stepped_as(slot)
            return torch.empty(0, dtype=dtype, device=device)

        slots = self.groups_of(optimizer)
        stand_ins: State = {slot.param: stand_in(slot) for group in slots for slot in group}
        groups = [[stand_ins[slot.param] for slot in group] for group in slots]
        states = [(stand_ins.get(key, key), each) for key, each in optimizer.state.items()]
        with _standing_in(optimizer, groups, states) as working:
            optimizer.__setstate__({"state": working, "param_groups": optimizer.param_groups})

    @abstractmethod
    def may_change(self, optimizer: Optimizer, gradient_of: GradientOf) -> Iterable[Slot]:
        """The slots that a step may change. The same on every rank."""

    @abstractmethod
    def plan(self, optimizer: Optimizer, gradient_of: GradientOf, writes: Set[Bucket]) -> Start:
        """Prepare for any number of steps. One pass also ``writes`` those buckets' weights."""

    @abstractmethod
    def _assign(self, slots: Sequence[Slot]) -> None:
        """Decide who steps these slots."""

    @abstractmethod
    def _local_state(self, slot: Slot, whole: State) -> State: ...

    @abstractmethod
    def _joined_state(self, slot: Slot, by_rank: Sequence[State]) -> State: ...

    def _moved(self, slot: Slot, state: State, group: dict[str, Any]) -> State:
        """Copies, in the dtypes and on the devices that torch's ``load_state_dict`` would pick."""
        master = self.weights.bucket_of(slot).master
        assert master is not None

        def move(key: object, tensor: Tensor) -> Tensor:
            if key != "step":
                dtype = master.dtype if tensor.is_floating_point() else tensor.dtype
                return tensor.to(master.device, dtype, copy=True)
            if group.get("capturable") or group.get("fused"):
                return tensor.to(master.device, torch.float32, copy=True)
            return tensor.clone()

        return {
            key: map_tensors(value, lambda t, k=key: move(k, t)) for key, value in state.items()
        }


def run_step(
    optimizer: Optimizer,
    groups: Sequence[list[Tensor]],
    states: Iterable[tuple[Tensor, State]],
    /,
    **arguments: Any,
) -> State:
    """Call the optimizer's own ``step`` on stand-ins, and return their state afterwards."""
    # torch wraps the class's step to run hooks. The wrapper's step has run those, once.
    step: Any = type(optimizer).step
    with _standing_in(optimizer, groups, states) as working:
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, **arguments)
    return working


@contextmanager
def _standing_in(
    optimizer: Optimizer, groups: Sequence[list[Tensor]], states: Iterable[tuple[Tensor, State]]
) -> Iterator[State]:
    users_params = [group["params"] for group in optimizer.param_groups]
    users_state = optimizer.state
    optimizer.state = working = defaultdict(dict, states)
    for group, stand_ins in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = stand_ins
    try:
        yield working
    finally:
        optimizer.state = users_state
        for group, params in zip(optimizer.param_groups, users_params, strict=True):
            group["params"] = params


def map_tensors(value: Any, change: Callable[..., Tensor]) -> Any:
    """A copy of nested lists, tuples and dicts, with ``change`` applied to each tensor."""
    return torch.utils._pytree.tree_map_only(Tensor, change, value)


def to_host(value: Any) -> Any:
    return map_tensors(value, lambda tensor: tensor.detach().to(HOST, copy=True))
