"""The base of an optimizer that stands in front of others, and how it calls them."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

State = dict[Any, Any]


class Wrapper(Optimizer):
    """A real ``torch.optim.Optimizer``, with the groups and hooks of those inside.

    The group dicts are their own, so a scheduler on either sets the learning rate.
    """

    #: Whether its step keeps the ranks together with nothing else around the model.
    _averages_gradients = False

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

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """The state by parameter. Values that lie in shards can be reset, but not read."""
        states = self._states()
        return states[0] if len(states) == 1 else _JoinedState(self._optimizers, states)

    @state.setter
    def state(self, given: MutableMapping[Any, Any]) -> None:
        entries = entries_of(given)
        self._renew_states()
        self.state.update(entries)

    def __setstate__(self, given: dict[str, Any]) -> None:
        """People reset the state with this."""
        if given.keys() != {"state"}:
            raise TypeError(f"Only the state of a {type(self).__name__} can be set like this.")
        self.state = given["state"]

    def _renew_states(self) -> None:
        raise NotImplementedError

    def _states(self) -> list[MutableMapping[Any, Any]]:
        return [each.state for each in self._optimizers]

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


class _JoinedState(MutableMapping[Any, Any]):
    """The states of several optimizers. A parameter's is that of the one that steps it."""

    def __init__(
        self, optimizers: Sequence[Optimizer], states: Sequence[MutableMapping[Any, Any]]
    ) -> None:
        self._states = states
        pairs = zip(optimizers, states, strict=True)
        self._by_id = {id(p): state for each, state in pairs for p in parameters_of(each)}

    def _holder(self, key: object) -> MutableMapping[Any, Any]:
        holder = self._by_id.get(id(key))
        for state in self._states if holder is None else [holder]:
            if state is holder or key in state:
                return state
        raise KeyError(key)

    def __getitem__(self, key: object) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: object, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: object) -> None:
        del self._holder(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in state for state in self._states)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self._states)

    def __len__(self) -> int:
        return sum(map(len, self._states))

    def get(self, key: object, default: Any = None) -> Any:
        # A missing key reads as an empty state, as in torch.
        return default if key not in self else self[key]  # noqa: SIM401

    def pop(self, key: object, *default: Any) -> Any:
        return self._holder(key).pop(key) if key in self or not default else default[0]


def entries_of(state: MutableMapping[Any, Any]) -> State:
    """What a state holds now. It may be a view of the one that it is to replace."""
    return {key: dict(each) if torch.is_tensor(key) else each for key, each in state.items()}


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return itertools.chain(*[group["params"] for group in optimizer.param_groups])


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's hyperparameters."""
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})


def run_step(
    optimizer: Optimizer,
    groups: Sequence[list[Tensor]],
    states: Iterable[tuple[Tensor, State]],
    /,
    **arguments: Any,
) -> State:
    """Call the optimizer's own ``step`` on other tensors, and return their state afterwards."""
    # torch wraps the class's step to run hooks. The wrapper's step has run those, once.
    step: Any = type(optimizer).step
    step = step.__wrapped__ if getattr(step, "hooked", False) else step
    return call_on(optimizer, groups, states, partial(step, optimizer, **arguments))


def call_on(
    optimizer: Optimizer,
    groups: Sequence[list[Tensor]],
    states: Iterable[tuple[Tensor, State]],
    call: Callable[[], object],
) -> State:
    """Run ``call`` while the optimizer holds other tensors, and return their state afterwards."""
    users_params = [group["params"] for group in optimizer.param_groups]
    users_state = optimizer.state
    optimizer.state = working = defaultdict(dict, states)
    for group, tensors in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = tensors
    try:
        call()
    finally:
        optimizer.state = users_state
        for group, params in zip(optimizer.param_groups, users_params, strict=True):
            group["params"] = params
    return working
