"""What the schedules share: the count of updates, the state, and bounds by group.

Invariant: the rates are a function of the arguments and of the number of updates so far. That
number is torch's ``last_epoch``, and one more than DeepSpeed's ``last_batch_iteration``.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from distopt.engine.checks import count, number

Bound = float | Sequence[float]


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    return optimizer.param_groups


def by_group(optimizer: Optimizer, name: str, bound: Bound) -> list[float]:
    """One number for all parameter groups, or a list with one for each."""
    groups = len(groups_of(optimizer))
    if not isinstance(bound, list | tuple):
        return [number(name, bound)] * groups
    if len(bound) != groups:
        raise ValueError(
            f"{name} is a list of {len(bound)}, and the optimizer's param_groups a list of "
            f"{groups}. Pass one number for each group, or a single number for all."
        )
    return [number(f"{name}[{index}]", each) for index, each in enumerate(bound)]


def initial_rates(optimizer: Optimizer) -> list[float]:
    """The groups' rates from before any scheduler set them, also after a checkpoint is loaded."""
    return [float(group.get("initial_lr", group["lr"])) for group in groups_of(optimizer)]


def between(starts: Sequence[float], ends: Sequence[float], share: float) -> list[float]:
    return [start + (end - start) * share for start, end in zip(starts, ends, strict=True)]


class Schedule(LRScheduler, ABC):
    """A subclass checks and keeps its arguments first, so a refusal leaves the optimizer alone."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        updates = count("last_batch_iteration", last_batch_iteration, least=-1) + 1
        super().__init__(optimizer)
        self._update_lr(updates)

    @abstractmethod
    def _rates(self, update: int) -> list[float]:
        """For the update of this number, from 0."""

    @property
    def last_batch_iteration(self) -> int:
        """The number of the last update, from 0. It is -1 before the first."""
        return self.last_epoch - 1

    @last_batch_iteration.setter
    def last_batch_iteration(self, iteration: int) -> None:
        self._update_lr(count("last_batch_iteration", iteration, least=-1) + 1)

    def get_lr(self) -> list[float | Tensor]:
        """The rates for the next update, by group."""
        return [*self._rates(self.last_epoch)]

    def step(
        self, last_batch_iteration: int | None = None, *, batch_iteration: int | None = None
    ) -> None:
        """Set the rates for the next update. Call it after ``optimizer.step()``.

        Args:
            last_batch_iteration: Go to just after the update of this number instead.
            batch_iteration: DeepSpeed's other name for the same.
        """
        iteration = batch_iteration if last_batch_iteration is None else last_batch_iteration
        if iteration is None:
            super().step()
        else:
            self.last_batch_iteration = iteration

    def state_dict(self) -> dict[str, Any]:
        """Only the place in the schedule, so a run may resume with other arguments."""
        state: dict[str, Any] = {"last_batch_iteration": self.last_batch_iteration}
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.last_epoch < 0 or rates != self._last_lr:
            # As in a SequentialLR, where it is another's turn. Loading must leave those rates.
            state["idle"] = True
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to the saved place, and set its rates in the optimizer."""
        if not isinstance(state_dict, Mapping) or "last_batch_iteration" not in state_dict:
            raise ValueError(
                f"{type(self).__name__} can't load a state without 'last_batch_iteration'. Pass "
                "what state_dict() returned, on one of distopt's schedules or DeepSpeed's."
            )
        if state_dict.get("idle"):
            self.last_epoch = state_dict["last_batch_iteration"] + 1
        else:
            self.last_batch_iteration = state_dict["last_batch_iteration"]

    def _update_lr(self, epoch: int | None = None) -> None:
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            name = type(self).__name__
            raise RuntimeError(
                f"The optimizer's parameter groups went from {len(self.base_lrs)} to "
                f"{len(self.optimizer.param_groups)} since this {name} was made. Make a new "
                f"{name}, with last_batch_iteration={self.last_epoch}."
            )
        super()._update_lr(epoch)
