"""RRefs to parameters: get them from a module, and check the ones that a user gives."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distopt.rpc.calls import ask, torch_rpc


def remote_parameters(module_rref: Any) -> list[Any]:
    """An RRef to each parameter of a module on any worker, in the order of ``parameters()``.

    Args:
        module_rref: What ``rpc.remote(worker, MyModule)`` returns, or ``rpc.RRef(module)`` for a
            module in this process.

    Example:
        >>> import torch, distopt
        >>> def owners():
        ...     layer = torch.distributed.rpc.remote("worker1", torch.nn.Linear, (4, 2))
        ...     return [rref.owner_name() for rref in distopt.remote_parameters(layer)]
        >>> distopt.launch(owners, world_size=2, rpc=True)[0]
        ['worker1', 'worker1']
    """
    if not _is_rref(module_rref):
        raise TypeError(
            f"remote_parameters needs an RRef to a module, but got a {type(module_rref).__name__}. "
            "For a module in this process, pass torch.distributed.rpc.RRef(module)."
        )
    owner = module_rref.owner_name()
    return ask(_wrap_parameters, {owner: (module_rref,)})[owner]


def listed(params: Any) -> list[Any]:
    """``params`` as a list that has a fixed order."""
    unordered = isinstance(params, set | frozenset)
    if unordered or isinstance(params, Tensor | dict) or not isinstance(params, Iterable):
        raise TypeError(
            f"The parameters are a {type(params).__name__}. Pass a list of RRefs, or a list of "
            "groups. For an RRef to a module, distopt.remote_parameters(module_rref) gives one."
        )
    return list(params)


def checked_group(group: Any) -> dict[str, Any]:
    """A copy of a user's group, with a list of RRefs under ``"params"``."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(
            f"A group must be a dict with RRefs under 'params', but one is {group!r:.80}."
        )
    rrefs = [group["params"]] if _is_rref(group["params"]) else listed(group["params"])
    for rref in rrefs:
        if not _is_rref(rref):
            raise TypeError(
                f"DistributedOptimizer takes RRefs, but got a {type(rref).__name__}. For a "
                "parameter in this process, pass torch.distributed.rpc.RRef(parameter)."
            )
    return group | {"params": rrefs}


def leaf_in(rref: Any, number: int) -> Tensor:
    """On its owner: the parameter that ``rref`` holds."""
    value = rref.local_value()
    if not isinstance(value, Tensor):
        raise TypeError(
            f"The RRef of parameter {number} holds a {type(value).__name__}, not a leaf tensor. "
            "For a module's parameters, pass distopt.remote_parameters(module_rref)."
        )
    if not value.is_leaf:
        raise ValueError(
            f"The RRef of parameter {number} holds the result of {type(value.grad_fn).__name__}, "
            "not a leaf tensor, so no context keeps a gradient for it. Make the tensor on its "
            "owner, as a Parameter or with .detach().requires_grad_()."
        )
    return value


def _is_rref(value: Any) -> bool:
    return isinstance(value, torch_rpc().PyRRef)


def _wrap_parameters(module_rref: Any) -> list[Any]:
    module = module_rref.local_value()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"The RRef holds a {type(module).__name__}, not a module. An RRef to a tensor goes to "
            "DistributedOptimizer as it is, in a list."
        )
    return [torch_rpc().RRef(param) for param in module.parameters()]
