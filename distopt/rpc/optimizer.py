"""``DistributedOptimizer``: the driver's side, which holds the groups and no tensor."""

import contextlib
import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.precision.norms import clip_factor, join_norms
from distopt.rpc import owner, saving
from distopt.rpc.calls import ask, own_name
from distopt.rpc.gradients import check_context
from distopt.rpc.owner import ByGroup, Handle, Part, Recipe, Share
from distopt.rpc.parameters import checked_group, listed
from distopt.rpc.values import Options, changes, copied, options_of

_NO_GRADIENT = (
    "The step changed nothing: its context has no gradient for any of the parameters. Call "
    "torch.distributed.autograd.backward(context_id, [loss]) first, in place of loss.backward(). "
    "Also, a Parameter that RPC returns is a copy, and no gradient goes back to its owner."
)


class DistributedOptimizer(Optimizer):
    """Steps parameters that live in other processes. It stands in for torch's class of this name.

    Each worker that owns some of the parameters gets a plain optimizer for them, which takes its
    gradients from a distributed autograd context. The options stay here, in ``param_groups``, and
    go out with each step. So torch's learning rate schedulers work.

    An owner runs one step at a time, whichever trainer asks. Sent to another trainer by RPC, this
    optimizer shares its state with the copy, and each has its own options.

    Args:
        optimizer_class: Any optimizer that needs no closure.
        params_rref: RRefs to leaf tensors on any workers, or group dicts that hold such RRefs.
        *args: For ``optimizer_class``.
        **kwargs: For ``optimizer_class``.

    Example:
        >>> import torch, distopt
        >>> from torch.distributed import autograd, rpc
        >>> def train():
        ...     if distopt.rank() == 0:
        ...         layer = rpc.remote("worker1", torch.nn.PReLU, kwargs={"init": 1.0})
        ...         slopes = distopt.remote_parameters(layer)
        ...         optimizer = distopt.DistributedOptimizer(torch.optim.SGD, slopes, lr=0.25)
        ...         with autograd.context() as context_id:
        ...             loss = layer.rpc_sync().forward(torch.tensor(-2.0))
        ...             autograd.backward(context_id, [loss])
        ...             optimizer.step(context_id)
        ...         return slopes[0].to_here().item()
        >>> distopt.launch(train, world_size=2, rpc=True)
        [1.5, None]
    """

    _is_copy = False

    def __init__(
        self,
        optimizer_class: Callable[..., Optimizer],
        params_rref: Iterable[Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        own_name()  # raises unless RPC is running
        if not callable(optimizer_class):
            raise TypeError(
                f"optimizer_class is of type {type(optimizer_class).__name__}. Pass the class "
                "first: DistributedOptimizer(torch.optim.AdamW, rrefs, lr=1e-3)."
            )
        entries = listed(params_rref)
        grouped = bool(entries) and isinstance(entries[0], dict)
        groups = [checked_group(group) for group in (entries if grouped else [{"params": entries}])]
        if not any(group["params"] for group in groups):
            raise ValueError("The list of parameters is empty. Pass at least one RRef.")
        self._recipe = Recipe(optimizer_class, args, kwargs, grouped)
        made = ask(owner.create, {n: (self._recipe, s) for n, s in _shares(groups, 0).items()})
        self._handles: dict[str, Handle] = {name: handle for name, (handle, _, _) in made.items()}
        # Each group's options as the owners last had them, to tell which the user has edited.
        self._agreed: ByGroup = {}
        self._stepped: int | None = None
        self._zeroed: int | None = None
        _, defaults, _ = next(iter(made.values()))
        # Optimizer.__init__ would refuse RRefs. This sets up only the hooks.
        super().__setstate__({"defaults": defaults, "param_groups": groups})
        self._hear(options for _, _, options in made.values())
        self._fill_empty_groups(groups)

    @property
    def remote_optimizers(self) -> list[Any]:
        """An RRef to the plain optimizer on each owner."""
        return [handle.optimizer for handle in self._handles.values()]

    @property
    def state(self) -> NoReturn:  # type: ignore[override]
        """Raises: the state lives on the owners."""
        raise AttributeError(
            "A DistributedOptimizer's state lives on the owners. Read it with state_dict(), and "
            "change it with load_state_dict()."
        )

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Update each parameter that has a gradient in the context, on all owners at once.

        It returns when all have finished, also on their GPUs. If an owner raises, the others have
        still stepped.
        """
        check_context(context_id)
        if context_id == self._zeroed:
            raise RuntimeError(
                "This context still holds the last step's gradients: zero_grad() can't clear "
                "them. Open a new torch.distributed.autograd.context() for each step."
            )
        options, edited = self._options()
        answers = self._on_owners(Part.step, context_id, options, edited).values()
        self._agreed, self._stepped = options, context_id
        self._hear(written for _, written in answers)
        if not any(found for found, _ in answers):
            warnings.warn(_NO_GRADIENT, stacklevel=3)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Not needed: each context starts with no gradients."""
        self._zeroed = self._stepped

    def clip_grad_norm_(self, context_id: int, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the context's gradients by their norm over all owners, sparse ones included.

        It takes one round trip, and a second if the norm is too large.

        Args:
            context_id: The context, after its backward.
            max_norm: The largest norm to allow. With ``math.inf`` it only measures.
            norm_type: A positive order, or ``math.inf``.

        Returns:
            The norm before clipping, on the CPU.
        """
        check_context(context_id)
        if not isinstance(max_norm, numbers.Real | Tensor) or not float(max_norm) >= 0:
            raise ValueError(f"max_norm is {max_norm!r}. Pass a number, 0 or more.")
        if not (order := float(norm_type)) > 0:
            raise ValueError(f"norm_type is {norm_type!r}. Pass a positive number, or math.inf.")
        norms = self._on_owners(Part.norm, context_id, order)
        norm = join_norms(torch.stack(list(norms.values())), order)
        factor = clip_factor(norm, float(max_norm)).item()
        if factor != 1 and max_norm != torch.inf:
            self._on_owners(Part.scale, context_id, factor)
        return norm.float()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of RRefs, whose owners may be new. If it is refused, nothing changes."""
        if self._is_copy:
            raise RuntimeError(
                "This optimizer is a copy that came by RPC, and two copies could add different "
                "groups to one state. Add the group to the original, and send that again."
            )
        group, number = checked_group(param_group), len(self.param_groups)
        shares = _shares([*self.param_groups, group], number)
        known = {name: self._handles[name].key for name in shares if name in self._handles}
        recipe = dataclasses.replace(self._recipe, grouped=True)
        made = ask(owner.create, {n: (recipe, s) for n, s in shares.items() if n not in known})
        try:
            added = ask(owner.run, {n: (key, Part.add, *shares[n]) for n, key in known.items()})
        except Exception:
            with contextlib.suppress(RuntimeError):  # a lost owner is in the first error too
                ask(owner.run, {name: (key, Part.drop, number) for name, key in known.items()})
            raise
        self._handles |= {name: handle for name, (handle, _, _) in made.items()}
        self.param_groups.append(group)
        self._hear([*added.values(), *(options for _, _, options in made.values())])
        self._fill_empty_groups(self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state on the CPU, as one plain optimizer would give it."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = saving.join(self._on_owners(Part.state_dict, *self._options()), self.param_groups)
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or a plain optimizer's. The parameters may have new owners."""
        saved = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        calls = {
            name: (self._handles[name].key, Part.load_state_dict, part)
            for name, part in saving.cut(saved, self.param_groups).items()
        }
        loaded = ask(owner.run, calls)
        self.param_groups = [{"params": group["params"]} for group in self.param_groups]
        self._agreed = {}
        self._hear(loaded.values())
        self._fill_empty_groups(saved["param_groups"])
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, hooks and a scheduler's wrapper of `step` stay behind.
        kept = ("defaults", "param_groups", "_recipe", "_handles", "_agreed", "_stepped", "_zeroed")
        return {name: getattr(self, name) for name in kept} | {"_is_copy": True}

    def _on_owners(self, method: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return ask(owner.run, {n: (h.key, method, *arguments) for n, h in self._handles.items()})

    def _options(self) -> tuple[ByGroup, dict[int, list[str]]]:
        """Each group's options, and the names of those edited here since the last step."""
        options = dict(enumerate(map(options_of, self.param_groups)))
        return options, {n: list(changes(self._agreed[n], now)) for n, now in options.items()}

    def _fill_empty_groups(self, given: list[dict[str, Any]]) -> None:
        """No owner reports the options of a group without parameters."""
        empty = {number: group for number, group in enumerate(given) if not group["params"]}
        self._hear([{n: copied(self.defaults) | options_of(group) for n, group in empty.items()}])

    def _hear(self, reports: Iterable[Mapping[int, Options]]) -> None:
        """Take in options that the owners have set."""
        for report in reports:
            for number, options in report.items():
                if number < len(self.param_groups):  # a copy may be older than a group
                    self.param_groups[number].update(options)
                    self._agreed.setdefault(number, {}).update(copied(options))


def _shares(groups: list[dict[str, Any]], first: int) -> dict[str, list[Share]]:
    """By owner, what it holds of the groups from number ``first`` on."""
    shares: dict[str, list[Share]] = {}
    number = sum(len(group["params"]) for group in groups[:first])
    for position, group in enumerate(groups[first:], first):
        by_owner: dict[str, dict[int, Any]] = {}
        for rref in group["params"]:
            by_owner.setdefault(rref.owner_name(), {})[number] = rref
            number += 1
        for name, rrefs in by_owner.items():
            shares.setdefault(name, []).append(Share(position, options_of(group), rrefs))
    return shares
