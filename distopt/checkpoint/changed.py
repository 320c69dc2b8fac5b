"""Which frozen weights ``frozen=False`` must keep: those that a script can't build again."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from distopt.optim.ownership import is_marked_changed
from distopt.zero import ShardedState, ShardView


def find_changed(params: list[Tensor], optimizers: Iterable[Optimizer]) -> set[int]:
    """The ``id`` of each that has been loaded or may have been trained, as this rank knows it."""
    views = ShardView.holding(params)
    states = [state for optimizer in optimizers for state in ShardedState.held_by(optimizer)]
    return {
        id(param)
        for param in params
        if is_marked_changed(param)
        or any(view.holds(param) and view.has_master(param) for view in views)
        or any(_shows_a_step(state.get(param)) for state in states)
        or (not param.requires_grad and param.grad is not None)
    }


def _shows_a_step(state: object) -> bool:
    """Adagrad has state from the start. A count on a GPU is not worth a wait."""
    if not isinstance(state, Mapping):
        return state is not None
    step = state.get("step")
    if isinstance(step, Tensor):
        return not step.is_cpu or bool(step.any())
    return bool(state) and step != 0
