"""DDP, its hook and an averager in one call.

Invariant: the averager's step is the only clock. So accumulation, a skipped step or a resume can't
make the hook and the averager switch at different points.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distopt.comm import world
from distopt.comm.choice import resolve_group
from distopt.comm.communicator import Communicator
from distopt.comm.subgroups import split_group
from distopt.hooks import bf16_error_feedback_hook, post_localSGD_hook
from distopt.hooks.plain import allreduce_hook, finished
from distopt.local_sgd.averagers import PeriodicModelAverager, check_group_size
from distopt.local_sgd.base import SETTINGS, ModelAverager
from distopt.local_sgd.optimizer import PostLocalSGDOptimizer, check_optimizer
from distopt.local_sgd.parts import list_parameters
from distopt.zero import ZeroOptimizer

_PHASE = "post_local_sgd()"


def post_local_sgd(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    warmup_steps: int,
    period: int | Mapping[int, int],
    subgroup_size: int = 1,
    averager: Callable[..., ModelAverager] = PeriodicModelAverager,
    hook: Callable[[Any, dist.GradBucket], Future[Tensor]] = allreduce_hook,
    process_group: "dist.ProcessGroup | None" = None,
    **ddp_options: Any,
) -> tuple[DistributedDataParallel, PostLocalSGDOptimizer]:
    """Train as DDP does for ``warmup_steps``, and from then on average only every ``period``.

    Every rank calls it. The ranks start from rank 0's weights. After the warm-up, buffers are
    averaged with the weights, and no longer broadcast at each forward.

    Args:
        model: A plain module on its device.
        optimizer: Built on the model's parameters.
        warmup_steps: Steps in which all ranks average their gradients.
        period: The averager's first argument.
        subgroup_size: So many consecutive ranks, such as one host's, go on averaging gradients.
        averager: An averager's class, such as :class:`DiLoCoAverager`, or a ``functools.partial``
            of one with its options.
        hook: How gradients are averaged, in the warm-up and in a subgroup: a DDP hook whose state
            is a process group, such as :func:`hooks.bf16_compress_hook`.
        process_group: The ranks that train this model. By default all.
        **ddp_options: Passed to ``DistributedDataParallel``.

    Returns:
        The model in DDP, and the optimizer in a :class:`PostLocalSGDOptimizer`.

    Example:
        >>> import torch, distopt
        >>> def train():
        ...     model = torch.nn.Linear(4, 1).to(distopt.device())
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     model, optimizer = distopt.post_local_sgd(
        ...         model, optimizer, warmup_steps=5, period=8
        ...     )
        ...     for step in range(20):
        ...         model(torch.randn(8, 4, device=distopt.device())).square().mean().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...     optimizer.average_now()
        ...     return model.module.weight
        >>> torch.equal(*distopt.launch(train, world_size=2))
        True
    """
    if process_group is None and resolve_group(None) is None:
        world.init()  # DDP needs a group, even of one
    group = resolve_group(process_group)
    comm = Communicator(group, _PHASE)
    ranks = comm.size
    with comm.checking(_PHASE) as same:
        _check_arguments(model, optimizer, averager, hook)
        subgroup_size = check_group_size("subgroup_size", subgroup_size, ranks)
        same[SETTINGS] = {"subgroup_size": subgroup_size}

    drifts = subgroup_size < ranks
    if drifts:
        _warn_of_parameters_left_out(model, optimizer)
    clock = averager(period, warmup_steps, group, buffers=model if drifts else None)
    subgroup = None
    if subgroup_size > 1:
        subgroup = split_group(group, comm.rank // subgroup_size, _PHASE)
    ddp = DistributedDataParallel(model, process_group=group, **ddp_options)

    def post_local_hook(_state: None, bucket: dist.GradBucket) -> Future[Tensor]:
        if clock.step < clock.warmup_steps:
            return hook(group, bucket)
        return finished(bucket.buffer()) if subgroup is None else hook(subgroup, bucket)

    def broadcast_during_warmup(module: nn.Module, _inputs: object) -> None:
        module.broadcast_buffers = clock.step < clock.warmup_steps  # type: ignore[assignment]

    # With the clock as the hook's state, the model couldn't be copied, as for a moving average.
    ddp.register_comm_hook(None, post_local_hook)
    if drifts and ddp.broadcast_buffers:
        ddp.register_forward_pre_hook(broadcast_during_warmup)
    return ddp, PostLocalSGDOptimizer(optimizer, clock)


def _check_arguments(model: object, optimizer: Optimizer, averager: object, hook: object) -> None:
    if isinstance(model, DistributedDataParallel):
        raise TypeError("model is in DDP already. Pass model.module, and DDP's options by keyword.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    check_optimizer("optimizer", optimizer)
    if isinstance(optimizer, ZeroOptimizer):
        raise TypeError(
            "A ZeroOptimizer averages gradients by itself, without DDP. Give it a subgroup, and "
            "wrap it in distopt.PostLocalSGDOptimizer(optimizer, averager)."
        )
    if _held_by(optimizer).isdisjoint(map(id, model.parameters())):
        raise ValueError("optimizer has none of the model's parameters. Build it on this model.")
    if not callable(averager):
        raise TypeError(
            f"averager is {averager!r}. Pass its class, such as distopt.DiLoCoAverager, or a "
            "functools.partial of that."
        )
    if not callable(hook) or hook in (bf16_error_feedback_hook, post_localSGD_hook):
        raise TypeError(
            f"hook is {getattr(hook, '__name__', hook)!r}. Pass a hook whose state is a process "
            "group, such as distopt.hooks.bf16_compress_hook."
        )


def _warn_of_parameters_left_out(model: nn.Module, optimizer: Optimizer) -> None:
    held = _held_by(optimizer)
    for name, param in model.named_parameters():
        if param.requires_grad and id(param) not in held:
            warnings.warn(
                f"{name} is trainable but not in the optimizer, so it is never averaged. Freeze "
                "it, or if another optimizer steps it, wrap that in a PostLocalSGDOptimizer with "
                "an averager of its own.",
                stacklevel=3,
            )
            return


def _held_by(optimizer: Optimizer) -> set[int]:
    return set(map(id, list_parameters(optimizer.param_groups)))
