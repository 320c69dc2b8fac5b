"""The state of wrapped optimizers, to and from the format of a plain torch optimizer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.zero.slots import Slot
from distopt.zero.stepping.slices import SliceStepper, check_shapes
from distopt.zero.stepping.stepper import to_host
from distopt.zero.stepping.wrapped import Wrapped, parameters_of, settings_of
from distopt.zero.weights import Weights

_SAME_MODEL = "Load the state of an optimizer that was built alike, on the same model."


def gather_state(wrapped: Sequence[Wrapped], phase: str, to: int | None) -> dict[str, Any]:
    """Several optimizers are numbered as one optimizer with all of their groups. Collective."""
    numbers = {id(param): number for number, param in enumerate(_parameters(wrapped))}
    state: dict[Any, Any] = {}
    for optimizer, stepper in wrapped:
        check_state_is_all(optimizer)
        whole = stepper.whole_state(optimizer, phase, to)
        for param in parameters_of(optimizer):
            if param in whole:
                state[numbers[id(param)]] = whole[param]
        state.update({key: v for key, v in whole.items() if not isinstance(key, Tensor)})
    groups = [
        {**settings_of(group), "params": [numbers[id(param)] for param in group["params"]]}
        for optimizer, _ in wrapped
        for group in optimizer.param_groups
    ]
    return {"state": state, "param_groups": groups}


def gather_masters(
    wrapped: Sequence[Wrapped], weights: Weights, phase: str, to: int | None
) -> dict[int, Tensor]:
    """The masters of 16-bit parameters, numbered as the state is. Collective."""
    numbers = {id(param): number for number, param in enumerate(_parameters(wrapped))}
    masters = {}
    for bucket in weights.buckets:
        if bucket.master is None or bucket.dtype == bucket.master_dtype:
            continue
        bucket.absorb_edits()
        slots = [slot for slot in bucket.slots if id(slot.param) in numbers]
        mine = to_host([bucket.piece(bucket.master, slot) for slot in slots])
        for slot, pieces in weights.collect(slots, mine, phase, to):
            masters[numbers[id(slot.param)]] = slot.shaped(torch.cat(pieces))
    return dict(sorted(masters.items()))


def match_parameters(
    wrapped: Sequence[Wrapped], weights: Weights, saved: Mapping[str, Any]
) -> dict[Any, Slot]:
    """The slot for each number in a state dict. Raises if it doesn't fit, and changes nothing."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "This is no optimizer's state dict: it lacks 'state' or 'param_groups'. If it came "
            "from state_dict(to=0), only rank 0 has it: save it there, and load it on every rank."
        )
    groups = [(each, slots) for each in wrapped for slots in each.stepper.groups_of(each.optimizer)]
    sizes = [len(slots) for _, slots in groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict's groups have {saved_sizes} parameters, and the optimizer's have "
            f"{sizes}. {_SAME_MODEL}"
        )
    matched = {}
    for (each, slots), group in zip(groups, saved["param_groups"], strict=True):
        for number, slot in zip(group["params"], slots, strict=True):
            matched[number] = slot
            if isinstance(each.stepper, SliceStepper):
                check_shapes(slot, saved["state"].get(number, {}))
    for number, master in saved.get("masters", {}).items():
        if number not in matched or master.shape != matched[number].shape:
            raise ValueError(f"The state dict's master {number} fits no parameter. {_SAME_MODEL}")
    return matched


def load_state(
    wrapped: Sequence[Wrapped], matched: Mapping[Any, Slot], saved: Mapping[str, Any]
) -> None:
    saved_groups = iter(saved["param_groups"])
    for optimizer, stepper in wrapped:
        optimizer.state.clear()
        for group in optimizer.param_groups:
            source = next(saved_groups)
            # In place, so that whoever holds the dict, such as a scheduler, still sets the rate.
            own = {key: value for key, value in group.items() if key in ("params", "param_names")}
            group.clear()
            group.update({**own, **settings_of(source), "params": own["params"]})
            for number in source["params"]:
                if number in saved["state"]:
                    slot, state = matched[number], dict(saved["state"][number])
                    # Placing copies only this rank's part. Other state must be copied here.
                    will_be_placed = stepper.weights.has_master(slot)
                    optimizer.state[slot.param] = state if will_be_placed else to_host(state)
        optimizer.state.update(
            {key: to_host(value) for key, value in saved["state"].items() if key not in matched}
        )
        stepper.settle(optimizer)
        stepper.placed.clear()
        stepper.place(optimizer)


def load_masters(weights: Weights, masters: Mapping[Slot, Tensor]) -> None:
    """Set the masters, and the weights from them. Collective."""
    for bucket in weights.buckets:
        slots = [slot for slot in bucket.slots if slot in masters]
        if bucket.master is None or not slots:
            continue
        bucket.absorb_edits()
        for slot in slots:
            values = slot.flattened(masters[slot])[bucket.piece_range(slot)]
            bucket.piece(bucket.master, slot).copy_(values)
        bucket.write_shard()
        weights.publish(bucket, slots, "other").wait()


def check_state_is_all(optimizer: Optimizer) -> None:
    """Only ``optimizer.state`` and the groups can be put together from the ranks' parts."""
    name = type(optimizer).__name__
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise TypeError(
            f"The state of {name} can't be saved: part of it is in another optimizer that it "
            "holds. Wrap that inner optimizer in ZeroOptimizer, or save only the model."
        )
    if type(optimizer).state_dict is not Optimizer.state_dict:
        warnings.warn(
            f"{name} has a state_dict() of its own, which can't run on shards. Only its state "
            "and its groups are saved.",
            stacklevel=1,
        )


def _parameters(wrapped: Sequence[Wrapped]) -> list[Tensor]:
    return [param for optimizer, _ in wrapped for param in parameters_of(optimizer)]
