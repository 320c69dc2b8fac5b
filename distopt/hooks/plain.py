"""The mean as DDP itself takes it, and what all hooks share.

DDP compares a hook's annotations with the classes themselves, so they can't be strings.
"""

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from distopt.comm.sparse import all_reduce_sparse


def allreduce_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> Future[Tensor]:
    """Average the gradients in their own dtype, as DDP does without a hook.

    Args:
        process_group: The ranks to average over. None is all.
        bucket: Passed by DDP.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     model.register_comm_hook(None, distopt.hooks.allreduce_hook)
        ...     model(torch.tensor([1.0 + distopt.rank()])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [1.5, 1.5]
    """
    group, gradients = group_of(process_group), bucket.buffer()
    if gradients.is_sparse:
        return finished(all_reduce_sparse(gradients, process_group=group))
    # Dividing comes first, or a sum in fp16 could overflow.
    work = dist.all_reduce(gradients.div_(group.size()), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def group_of(state: object) -> dist.ProcessGroup:
    """The group that a hook was registered with."""
    group = dist.group.WORLD if state is None else state
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"The hook's process group is {state!r}. Pass a group that this rank belongs to, or "
            "None for all ranks."
        )
    return group


def check_state(state: object, kind: type, hook: str) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"{hook} was registered with {state!r}. Register it with a "
            f"distopt.hooks.{kind.__name__}: `model.register_comm_hook(state, {hook})`."
        )


def promise(tensor: Tensor) -> Future:
    """A future that makes its reader's stream wait for the stream that sets it."""
    return Future(devices=None if tensor.is_cpu else [tensor.device])


def finished(tensor: Tensor | None) -> Future[Tensor]:
    assert tensor is not None
    future = promise(tensor)
    future.set_result(tensor)
    return future
