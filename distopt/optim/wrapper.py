"""The base of an optimizer that stands in front of others."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer


class Wrapper(Optimizer):
    """A real ``torch.optim.Optimizer``, with the groups and hooks of those inside.

    The group dicts are their own, so a scheduler on either sets the learning rate.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        defaults = {
            key: value
            for key, value in (optimizers[0].defaults if optimizers else {}).items()
            if all(key in each.defaults for each in optimizers)
        }
        # Optimizer.__init__ would make groups. This sets up only the hooks.
        super().__setstate__({"defaults": defaults})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if len(self._optimizers) == 1:
            return self._optimizers[0].param_groups
        return [group for each in self._optimizers for group in each.param_groups]

    @property
    def state(self) -> Mapping[Any, Any]:  # type: ignore[override]
        """This rank's part of the state, by parameter. Around a list, it is read-only."""
        if len(self._optimizers) == 1:
            return self._optimizers[0].state
        states = (each.state.items() for each in self._optimizers)
        return MappingProxyType({key: value for items in states for key, value in items})

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            if set_to_none:
                for param in parameters_of(self):
                    param.grad = None
            elif grads := [param.grad for param in parameters_of(self) if param.grad is not None]:
                with torch.no_grad():
                    torch._foreach_zero_(grads)

    @contextmanager
    def _stepping(self, closure: Callable[[], Any] | None) -> Iterator[Any]:
        """Yields the closure's loss. torch runs the wrapper's own step hooks, and this the rest."""
        for each in self._optimizers:
            # A scheduler on this optimizer warns unless it sees that a step came first.
            each._opt_called = True  # type: ignore[attr-defined]
            for before in each._optimizer_step_pre_hooks.values():
                before(each, (each,), {})
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            yield loss
        for each in self._optimizers:
            for after in each._optimizer_step_post_hooks.values():
                after(each, (each,), {})

    def _saved_with_hooks(self, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for each in (*self._optimizers, self):
            for before in each._optimizer_state_dict_pre_hooks.values():
                before(each)
        saved = save()
        for each in (*self._optimizers, self) if saved else ():
            for after in each._optimizer_state_dict_post_hooks.values():
                saved = after(each, saved) or saved
        return saved

    def _load_with_hooks(
        self, saved: dict[str, Any], load: Callable[[dict[str, Any]], None]
    ) -> None:
        saved = saved.copy() if isinstance(saved, dict) else saved
        for each in (self, *self._optimizers):
            for before in each._optimizer_load_state_dict_pre_hooks.values():
                saved = before(each, saved) or saved
        load(saved)
        for each in (*self._optimizers, self):
            for after in each._optimizer_load_state_dict_post_hooks.values():
                after(each)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} can't be pickled or copied: each rank holds only a shard. "
            "Save its state_dict()."
        )


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return itertools.chain(*[group["params"] for group in optimizer.param_groups])


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's hyperparameters."""
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})
