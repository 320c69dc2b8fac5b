"""One of the user's optimizers, wrapped: which stepper divides it, and what it refuses."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import MethodType
from typing import NamedTuple, NoReturn, TypeVar

from torch.optim import Optimizer, SparseAdam

from distopt.optim.trials import Trials
from distopt.optim.wrapper import entries_of
from distopt.zero.guards.state_proxy import StateProxy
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

#: With these, an optimizer such as a schedule-free one moves the weights to those of its state.
MODES = ("train", "eval")
_GUARDED = ("step", "state_dict", "load_state_dict")
_USE_THE_WRAPPER = (
    "This optimizer is wrapped by ZeroOptimizer, and holds only this rank's shard. Call "
    "step(), state_dict() and load_state_dict() on the wrapper: "
    "`optimizer = distopt.ZeroOptimizer(model, optimizer)`."
)

#: The classes that ``register_elementwise`` was given.
REGISTERED: "weakref.WeakSet[type[Optimizer]]" = weakref.WeakSet()

_Class = TypeVar("_Class", bound=type[Optimizer])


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
        self.state: StateProxy | None = None

    def __reduce__(self) -> NoReturn:
        _refuse(self)


def _refuse(guard: _Guard, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(guard.message)


# Without this mark a scheduler would patch the method, or warn that someone else has.
_refuse._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def register_elementwise(optimizer_class: _Class) -> _Class:
    """Declare that an optimizer updates each element by itself, so that it can step flat slices.

    Any other that distopt doesn't know steps whole tensors, which sends more and needs more memory.
    Call this on every rank, before wrapping. It holds for this class, and not for its subclasses.

    Its ``step`` is called several times a step, each time with other slices in its groups. So it
    counts steps in each parameter's state: as a number, or as a tensor named ``"step"``. Other
    tensors there have the parameter's shape. Wrapping tries this out, and raises if it fails.

    Returns:
        The class, so this works as a decorator.

    Example:
        >>> import torch, distopt
        >>> @distopt.register_elementwise
        ... class QuietAdamW(torch.optim.AdamW):
        ...     def __init__(self, params):
        ...         super().__init__(params, lr=1e-4)
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            f"register_elementwise was given {optimizer_class!r:.80}. Pass the optimizer's class."
        )
    if modes := [name for name in MODES if hasattr(optimizer_class, name)]:
        raise TypeError(
            f"{optimizer_class.__name__} has {modes[0]}(), which runs on whole tensors only. Wrap "
            "it without register_elementwise."
        )
    if optimizer_class not in {*ELEMENTWISE, *OURS, SparseAdam}:
        REGISTERED.add(optimizer_class)
    return optimizer_class


def stepper_for(optimizer: Optimizer) -> type[Stepper]:
    if type(optimizer) in OURS:
        return FusedStepper
    if type(optimizer) is SparseAdam:
        return SparseStepper
    is_elementwise = type(optimizer) in ELEMENTWISE or type(optimizer) in REGISTERED
    return SliceStepper if is_elementwise else WholeTensorStepper


def steps_whole_tensors(optimizer: Optimizer) -> bool:
    return stepper_for(optimizer) is WholeTensorStepper


def divide(optimizer: Optimizer, sharded: ShardedModel, large: Iterable[object]) -> Wrapped:
    """Shard the optimizer's state. It may refer to ``large`` objects, which aren't copied."""
    stepper = stepper_for(optimizer)(sharded)
    if isinstance(stepper, WholeTensorStepper) and sharded.shards > 1:
        stepper.fills_gaps = Trials(optimizer, large).needs_every_gradient()
    stepper.place(optimizer)
    return Wrapped(optimizer, stepper)


def guard(wrapped: Wrapped, message: str = _USE_THE_WRAPPER) -> None:
    """Make the optimizer's own methods raise."""
    refusal = MethodType(_refuse, _Guard(wrapped.stepper, message))
    vars(wrapped.optimizer).update(dict.fromkeys(_GUARDED, refusal))
    # copy.deepcopy and pickle look this up on the instance. They would copy one shard.
    vars(wrapped.optimizer)["__reduce_ex__"] = refusal


def guard_state(wrapped: Wrapped) -> None:
    """Make ``optimizer.state`` stand for the whole state, unless it is that already."""
    optimizer, stepper = wrapped
    holder = _guard_of(optimizer)
    if holder and (stepper.sharded.shards > 1 or not isinstance(stepper, WholeTensorStepper)):
        holder.state = StateProxy.of(optimizer, stepper, optimizer.state)
        vars(optimizer)["state"] = holder.state


def follow_state(optimizer: Optimizer) -> None:
    """Take in a dict that the user has assigned to ``optimizer.state``."""
    holder, given = _guard_of(optimizer), optimizer.state
    if holder is not None and holder.state is not None and given is not holder.state:
        entries = entries_of(given)
        vars(optimizer)["state"] = holder.state
        vars(optimizer)["state"] = holder.state = holder.state.renewed()
        holder.state.update(entries)


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    """How an earlier wrapper divided this optimizer, if one has."""
    holder = _guard_of(optimizer)
    return None if holder is None else holder.stepper


def is_wrapped(optimizer: Optimizer) -> bool:
    return stepper_of(optimizer) is not None


def make_whole(optimizer: Optimizer, phase: str) -> None:
    """Undo an earlier wrapper's division. Collective."""
    if (stepper := stepper_of(optimizer)) is not None:
        follow_state(optimizer)
        optimizer.state = defaultdict(dict, stepper.whole_state(optimizer, phase, None))
        for name in (*_GUARDED, "__reduce_ex__", *modes_of(optimizer)):
            del vars(optimizer)[name]


def modes_of(optimizer: Optimizer) -> list[str]:
    return [name for name in MODES if callable(getattr(type(optimizer), name, None))]


def _guard_of(optimizer: Optimizer) -> _Guard | None:
    holder = getattr(vars(optimizer).get("step"), "__self__", None)
    return holder if isinstance(holder, _Guard) else None
