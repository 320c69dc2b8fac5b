"""The optimizer and the scheduler that a config names."""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from distopt.engine import schedules
from distopt.engine.checks import nearest
from distopt.engine.schedules.base import initial_rates
from distopt.optim.like_deepspeed import FusedAdam, FusedLamb
from distopt.optim.lion import Lion
from distopt.optim.wrapper import Wrapper, settings_of

_ONE_BIT = ("onebitadam", "zerooneadam", "onebitlamb")
# Arguments whose default is a rate of its own. The other schedules have no such default.
_OWN_RATES = {"WarmupDecayLR": "warmup_max_lr", "LRRangeTest": "lr_range_test_min_lr"}


def build_optimizers(
    name: str, arguments: Mapping[str, Any], params: list[Any], model: nn.Module
) -> list[Optimizer]:
    """One optimizer, or two for Muon. ``params`` holds parameters, or groups of them."""
    if name.strip().lower() in _ONE_BIT:
        raise ValueError(
            f"optimizer.type is {name!r}, and there is no 1-bit compression. Use Adam or Lamb, "
            'with "communication_data_type": "bf16" for half the traffic.'
        )
    builders = _subclasses(torch.optim, Optimizer)
    builders.update(Adam=FusedAdam, AdamW=FusedAdam, Lamb=FusedLamb, Lion=Lion, Muon=_muon)
    name = _spelling("optimizer.type", name, builders)
    builder, arguments = builders[name], dict(arguments)
    if name in ("Adam", "AdamW"):
        builder = _adam(name, arguments)
    _check_arguments("optimizer", name, builder, arguments)
    try:
        if builder is _muon:
            return _muon(_split_for_muon(params, model), **arguments)
        return [builder(params, **arguments)]
    except (TypeError, ValueError) as error:
        error.add_note(f"{name} was built from the config's optimizer.params, {arguments}.")
        raise


def find_scheduler(
    name: str, arguments: Mapping[str, Any], optimizers: list[Optimizer]
) -> Callable[[Optimizer], Any]:
    """Tries it now, and returns a function that builds it once the optimizers are wrapped."""
    base = lr_scheduler.LRScheduler
    classes = {**_subclasses(lr_scheduler, base), **_subclasses(schedules, base)}
    name = _spelling("scheduler.type", name, classes)
    if name == "ReduceLROnPlateau":
        raise ValueError(
            "scheduler.type is ReduceLROnPlateau, which needs a metric that the engine doesn't "
            "have. Build it on the optimizer that initialize() returns, and step it yourself."
        )
    _check_arguments("scheduler", name, classes[name], arguments)
    build, stand_in = partial(classes[name], **arguments), _stand_in_for(optimizers)
    if name in _OWN_RATES and _OWN_RATES[name] not in arguments:
        _check_default_rate(classes[name], _OWN_RATES[name], initial_rates(stand_in))
    try:
        with warnings.catch_warnings(action="ignore"):
            build(stand_in).step()
    except Exception as error:
        error.add_note(f"{name} was built from the config's scheduler.params, {dict(arguments)}.")
        raise
    return build


def _check_default_rate(schedule: type, key: str, rates: list[float]) -> None:
    default = inspect.signature(schedule).parameters[key].default
    if not all(math.isclose(rate, default, rel_tol=1e-6) for rate in rates):
        own = rates[0] if len(set(rates)) == 1 else rates
        raise ValueError(
            f"scheduler.params has no {key}, so {schedule.__name__} would use its default of "
            f"{default} in place of the optimizer's learning rate, {own}. Add "
            f'"{key}": {own} there, or "{key}": {default} to train as DeepSpeed does.'
        )


def _stand_in_for(optimizers: list[Optimizer]) -> Optimizer:
    """It has copies of their groups, so a scheduler on it changes nothing."""
    front = Wrapper(optimizers)
    stand_in = Optimizer([{"params": []}], front.defaults)
    stand_in.param_groups = [{**settings_of(group), "params": []} for group in front.param_groups]
    return stand_in


def _check_arguments(
    section: str, name: str, builder: Callable[..., Any], arguments: Mapping[str, Any]
) -> None:
    known = dict(list(inspect.signature(builder).parameters.items())[1:])
    for key in arguments:
        if key not in known:
            raise ValueError(
                f"{section}.params.{key} is no argument of {name}. {_suggest(key, known)}"
            )
        if isinstance(known[key].default, bool):
            _check_switch(f"{section}.params.{key}", arguments[key])
        elif isinstance(known[key].default, int | float) and isinstance(arguments[key], str):
            text = f"{arguments[key]!r:.80}"
            raise TypeError(f"{section}.params.{key} is the text {text}. Write a number.")
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ValueError(f"{section}.params.{key} is missing, and {name} needs it.")


def _check_switch(key: str, value: object) -> bool:
    """Any text would count as true."""
    if value not in (True, False):
        raise TypeError(f"{key} is {value!r}. Write true or false, without quotes.")
    return bool(value)


def _adam(name: str, arguments: dict[str, Any]) -> type[Optimizer]:
    """Takes from ``arguments`` those that choose the class."""
    switches = {"adam_w_mode": True, "torch_adam": False, "fp32_optimizer_states": True}
    for key in switches.keys() & arguments.keys():
        switches[key] = _check_switch(f"optimizer.params.{key}", arguments.pop(key))
    if not switches["fp32_optimizer_states"]:
        raise ValueError(
            "The state is kept in fp32. Remove optimizer.params.fp32_optimizer_states."
        )
    decouples = name == "AdamW" or switches["adam_w_mode"]
    if switches["torch_adam"]:
        return torch.optim.AdamW if decouples else torch.optim.Adam
    arguments["adam_w_mode"] = decouples
    return FusedAdam


def _muon(
    halves: tuple[list[Any], list[Any]],
    lr: float | None = None,
    muon_lr: float | None = None,
    adam_lr: float | None = None,
    momentum: float = 0.95,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    adam_w_mode: bool = True,
    torch_adam: bool = False,
    ns_method: str = "gram",
) -> list[Optimizer]:
    """With these settings ``torch_adam`` and ``ns_method`` only choose between equal formulas."""

    def rate(*choices: float | None) -> float:
        return next(choice for choice in choices if choice is not None)

    matrices, rest = halves
    optimizers: list[Optimizer] = []
    if matrices:
        optimizers += [torch.optim.Muon(matrices, rate(muon_lr, lr, 0.02), weight_decay, momentum)]
    if rest:
        terms = (rate(adam_lr, lr, 3e-4), True, betas, eps, adam_w_mode, weight_decay)
        optimizers += [FusedAdam(rest, *terms)]
    return optimizers


def _split_for_muon(params: list[Any], model: nn.Module) -> tuple[list[Any], list[Any]]:
    """DeepSpeed's rule: Muon gets the matrices, unless their names say embedding or head."""
    matrices = set()
    for name, param in model.named_parameters():
        if param.ndim >= 2 and not any(word in name.lower() for word in ("embed", "lm_head")):
            matrices.add(id(param))
            if param.ndim > 2 and param.requires_grad:
                raise ValueError(
                    f"Muon steps only matrices here, and {name} has {param.ndim} dimensions. Pass "
                    "initialize() optimizer=[muon, adamw], with the parameters split as you like."
                )
    groups = params if isinstance(params[0], Mapping) else [{"params": params}]
    halves: tuple[list[Any], list[Any]] = ([], [])
    for group in groups:
        trainable = [param for param in group["params"] if param.requires_grad]
        for half, is_matrix in zip(halves, (True, False), strict=True):
            if members := [param for param in trainable if (id(param) in matrices) == is_matrix]:
                half.append({**group, "params": members})
    return halves


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        name: kind
        for name, kind in found.items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base
    }


def _spelling(key: str, name: str, known: Collection[str]) -> str:
    for each in known:
        if each.lower() == name.strip().lower():
            return each
    raise ValueError(f"{key} is {name!r}, which is unknown. {_suggest(name, known)}")


def _suggest(word: str, known: Collection[str]) -> str:
    if close := nearest(word, known):
        return f"Did you mean {close}?"
    return f"Pick one of {', '.join(sorted(known))}."
