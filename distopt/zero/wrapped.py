"""One of the user's optimizers, wrapped: which stepper divides it, and what it refuses."""

from collections import defaultdict
from types import MethodType
from typing import NamedTuple, NoReturn

from torch.optim import Optimizer, SparseAdam

from distopt.zero.model import ShardedModel
from distopt.zero.steppers import (
    ELEMENTWISE,
    OURS,
    FusedStepper,
    SliceStepper,
    SparseStepper,
    Stepper,
)
from distopt.zero.whole_tensors import WholeTensorStepper

_GUARDED = ("step", "state_dict", "load_state_dict")
_USE_THE_WRAPPER = (
    "This optimizer is wrapped by ZeroOptimizer, and holds only this rank's shard. Call "
    "step(), state_dict() and load_state_dict() on the wrapper: "
    "`optimizer = distopt.ZeroOptimizer(model, optimizer)`."
)


class Wrapped(NamedTuple):
    optimizer: Optimizer
    stepper: Stepper

    def is_fused(self) -> bool:
        """Whether it steps with kernels of our own."""
        groups = self.optimizer.param_groups
        return isinstance(self.stepper, FusedStepper) and all(group["fused"] for group in groups)


class _Guard:
    """Takes the place of the methods that would be wrong on sharded state."""

    def __init__(self, stepper: Stepper, message: str) -> None:
        self.stepper, self.message = stepper, message

    def __reduce__(self) -> NoReturn:
        _refuse(self)


def _refuse(guard: _Guard, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(guard.message)


# Without this mark a scheduler would patch the method, or warn that someone else has.
_refuse._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def stepper_for(optimizer: Optimizer) -> type[Stepper]:
    if type(optimizer) in OURS:
        return FusedStepper
    if type(optimizer) is SparseAdam:
        return SparseStepper
    return SliceStepper if type(optimizer) in ELEMENTWISE else WholeTensorStepper


def steps_whole_tensors(optimizer: Optimizer) -> bool:
    return stepper_for(optimizer) is WholeTensorStepper


def divide(optimizer: Optimizer, sharded: ShardedModel) -> Wrapped:
    """Shard the optimizer's state."""
    stepper = stepper_for(optimizer)(sharded)
    stepper.place(optimizer)
    return Wrapped(optimizer, stepper)


def guard(wrapped: Wrapped, message: str = _USE_THE_WRAPPER) -> None:
    """Make the optimizer's own methods raise."""
    refusal = MethodType(_refuse, _Guard(wrapped.stepper, message))
    vars(wrapped.optimizer).update(dict.fromkeys(_GUARDED, refusal))
    # copy.deepcopy and pickle look this up on the instance. They would copy one shard.
    vars(wrapped.optimizer)["__reduce_ex__"] = refusal


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    """How an earlier wrapper divided this optimizer, if one has."""
    holder = getattr(vars(optimizer).get("step"), "__self__", None)
    return holder.stepper if isinstance(holder, _Guard) else None


def is_wrapped(optimizer: Optimizer) -> bool:
    return stepper_of(optimizer) is not None


def make_whole(optimizer: Optimizer, phase: str) -> None:
    """Undo an earlier wrapper's division. Collective."""
    if (stepper := stepper_of(optimizer)) is not None:
        optimizer.state = defaultdict(dict, stepper.whole_state(optimizer, phase, None))
        for name in (*_GUARDED, "__reduce_ex__"):
            del vars(optimizer)[name]
