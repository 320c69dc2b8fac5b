"""Uneven inputs: under ``Join``, a rank that is out of data goes on stepping its shard.

DDP gives such a rank no gradients, and its loop no longer steps the scheduler. So an active rank
sends it both.

``Join`` runs a joined rank's hook once for each forward of the active ranks. Invariant: these
answer each forward with one roll call. It is in ``step``, or, where a step doesn't follow
(accumulation, a scaler's overflow), at the next forward or at the end of the block.
"""

import inspect
import numbers
import pickle
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, JoinHook

from distopt.zero.guards.edits import Joined
from distopt.zero.replicas import ReplicaCore
from distopt.zero.steppers import to_host

_PHASE = "step() under Join([ddp, optimizer])"
_END = "the end of Join"

Answer = Literal["steps", "skips the step", "has joined"]


class UnevenInputs(JoinHook):
    """One optimizer's part in every ``Join`` that it enters."""

    def __init__(self, core: ReplicaCore) -> None:
        self._core = core
        self._owes_answer = False
        self._forward_hook: torch.utils.hooks.RemovableHandle | None = None

    def watch(self) -> None:
        """From ``join_hook``: follow the forwards and the end of the ``Join`` that is being built.

        torch hands a joinable neither that nor the model, so this reads the constructor's frame.
        """
        self._stop_watching()
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not Join.__init__.__code__:
            frame = frame.f_back
        given = {} if frame is None else frame.f_locals
        if not given.get("enable") or given["throw_on_early_termination"]:
            return
        join, model = given["self"], given["joinables"][0]
        if not isinstance(model, nn.Module):
            return
        self._forward_hook = model.register_forward_pre_hook(_before_forward(weakref.ref(self)))
        # The first thing that a rank does when it leaves the block.
        count_active = join._get_num_nonjoined_procs

        def answer_then_count() -> Any:
            for hook in join._join_hooks:
                if isinstance(hook, UnevenInputs):
                    hook.answer_for_last_forward(owes_another=False)
            return count_active()

        join._get_num_nonjoined_procs = answer_then_count

    def take_part(self, answer: Answer, arguments: Mapping[str, Any]) -> None:
        """One roll call, and the step if there is one. Collective."""
        core, rank = self._core, self._core.comm.rank
        self._owes_answer = False
        answers = core.comm.check_ranks(_PHASE, share=answer)
        if "steps" not in answers:
            return
        if "skips the step" in answers:
            raise RuntimeError(
                f"Under Join, rank {answers.index('steps')} called step() after a forward, and "
                f"rank {answers.index('skips the step')} didn't. Step on every rank that has data."
            )
        ranks = [number for number, each in enumerate(answers) if each == "has joined"]
        joined, missing = Joined(ranks, answers.index("steps")), core.without_gradient()
        if ranks:
            orders, error = None, None
            if rank == joined.source:
                orders, error = (_settings(core), missing, to_host(arguments)), _unfit(arguments)
            sent = core.comm.check_ranks(_PHASE, share=None if error else orders, error=error)
            if rank in ranks:
                settings, missing, arguments = sent[joined.source]
                _adopt(core, settings)
        core.step(missing, arguments, joined)

    def answer_for_last_forward(self, *, owes_another: bool) -> None:
        if self._owes_answer:
            self.take_part("skips the step", {})
        self._owes_answer = owes_another

    def main_hook(self) -> None:
        self.take_part("has joined", {})

    def post_hook(self, is_last_joiner: bool) -> None:
        """A scheduler may have set the learning rates once more after the last step."""
        self._stop_watching()
        core = self._core
        by_rank = core.comm.check_ranks(_END, share=_settings(core) if is_last_joiner else None)
        if not is_last_joiner:
            _adopt(core, next(each for each in by_rank if each is not None))

    def _stop_watching(self) -> None:
        self._owes_answer = False
        if self._forward_hook is not None:
            self._forward_hook.remove()


def _before_forward(reference: "weakref.ref[UnevenInputs]") -> Any:
    """An exception leaves the hook on the model, which must not keep the optimizer alive."""

    @torch._disable_dynamo
    def hook(*_: object) -> None:
        if (uneven := reference()) is not None:
            uneven.answer_for_last_forward(owes_another=True)

    return hook


def _settings(core: ReplicaCore) -> list[dict[str, Any]]:
    """Each group's numbers and flags. Its other values, such as functions, stay where they are."""

    def is_plain(value: object) -> bool:
        leaves = torch.utils._pytree.tree_leaves(value)
        return all(isinstance(each, numbers.Number | str | Tensor | None) for each in leaves)

    return [
        {
            key: to_host(value)
            for key, value in group.items()
            if key not in ("params", "param_names") and is_plain(value)
        }
        for group in core.optimizer.param_groups
    ]


def _adopt(core: ReplicaCore, settings: list[dict[str, Any]]) -> None:
    # If the ranks' groups differ in number, the next handshake says so on all of them.
    for group, values in zip(core.optimizer.param_groups, settings, strict=False):
        for key, value in values.items():
            mine = group.get(key)
            if isinstance(mine, Tensor) and isinstance(value, Tensor):
                value = value.to(mine.device)
            group[key] = value


def _unfit(arguments: Mapping[str, Any]) -> Exception | None:
    try:
        pickle.dumps(to_host(arguments))
    except Exception as error:
        return TypeError(
            f"Under Join, the keywords of step() go to the joined ranks, and can't be pickled: "
            f"{error}. Pass numbers, strings or tensors."
        )
    return None
