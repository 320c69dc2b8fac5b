"""Join the owners' states into a plain optimizer's state dict, and cut one up again."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from distopt.rpc.values import copied, options_of, same

StateDict = dict[str, Any]
Groups = Sequence[dict[str, Any]]


def join(parts: Mapping[str, StateDict], groups: Groups) -> StateDict:
    """``parts`` holds what each owner's ``Part.state_dict`` gave."""
    state = _union({owner: part.pop("state") for owner, part in parts.items()})
    written = {owner: part.pop("param_groups") for owner, part in parts.items()}
    numbers = itertools.count()
    packed = [
        options_of(group)
        | _union({owner: each.get(position, {}) for owner, each in written.items()})
        | {"params": [next(numbers) for _ in group["params"]]}
        for position, group in enumerate(groups)
    ]
    in_order = sorted(key for key in state if isinstance(key, int))
    return {"state": dict.fromkeys(in_order) | state, "param_groups": packed} | _union(parts)


def cut(saved: StateDict, groups: Groups) -> dict[str, StateDict]:
    """By owner, what its ``Part.load_state_dict`` takes."""
    _check(saved, groups)
    labels = [label for group in saved["param_groups"] for label in group["params"]]
    owners = [rref.owner_name() for group in groups for rref in group["params"]]
    # An optimizer may also keep state that belongs to no parameter.
    common = {key: saved["state"][key] for key in saved["state"].keys() - labels}
    states = {owner: dict(common) for owner in owners}
    for number, (label, owner) in enumerate(zip(labels, owners, strict=True)):
        if label in saved["state"]:
            states[owner][number] = saved["state"][label]
    options = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in saved["param_groups"]
    ]
    return {
        owner: copied(saved | {"state": state, "param_groups": options})
        for owner, state in states.items()
    }


def _check(saved: Any, groups: Groups) -> None:
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "This is not an optimizer's state dict: it lacks 'state' or 'param_groups'. Pass what "
            "state_dict() returned."
        )
    theirs, ours = ([len(g["params"]) for g in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"The state dict has groups of {theirs} parameters, but this optimizer has groups of "
            f"{ours}. Give it the same groups as the one that was saved, in the same order."
        )


def _union(by_owner: Mapping[str, Mapping[Any, Any]]) -> dict[Any, Any]:
    union: dict[Any, Any] = {}
    first: dict[Any, str] = {}
    for owner, entries in by_owner.items():
        for key, value in entries.items():
            first.setdefault(key, owner)
            if not same(union.setdefault(key, value), value):
                raise RuntimeError(
                    f"The optimizers on {first[key]} and {owner} have computed different values "
                    f"of {key!r}, and a state dict has room for one. Give each owner a "
                    "DistributedOptimizer of its own."
                )
    return union
