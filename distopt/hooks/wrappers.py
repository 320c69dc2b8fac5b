"""Wrappers that hand another hook its bucket in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.futures import Future

from distopt.comm.choice import choose_transport
from distopt.hooks.plain import group_of

Hook = Callable[[Any, dist.GradBucket], Future[Tensor]]


def bf16_compress_wrapper(hook: Hook) -> Hook:
    """Return a hook that casts the bucket to bf16, runs ``hook`` on it, and casts back.

    The sum is that of ``hook``: around ``allreduce_hook`` it is in bf16.

    Args:
        hook: Any of DDP's hooks. Register the result with the state that ``hook`` takes.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     hook = distopt.hooks.bf16_compress_wrapper(distopt.hooks.allreduce_hook)
        ...     model.register_comm_hook(None, hook)
        ...     model(torch.tensor([0.1])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [0.10009765625, 0.10009765625]
    """
    return _wrap(hook, torch.bfloat16)


def fp16_compress_wrapper(hook: Hook) -> Hook:
    """As :func:`bf16_compress_wrapper`, in fp16.

    Args:
        hook: Any of DDP's hooks. Register the result with the state that ``hook`` takes.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     hook = distopt.hooks.fp16_compress_wrapper(distopt.hooks.allreduce_hook)
        ...     model.register_comm_hook(None, hook)
        ...     model(torch.tensor([0.1])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [0.0999755859375, 0.0999755859375]
    """
    return _wrap(hook, torch.float16)


def _wrap(hook: Hook, dtype: torch.dtype) -> Hook:
    if not callable(hook):
        raise TypeError(f"hook is {hook!r}. Pass a function of (state, bucket).")

    def compress_wrapper_hook(state: Any, bucket: dist.GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer()
        if gradients.is_sparse:
            return hook(state, bucket)
        bucket.set_buffer(gradients.to(dtype))
        future = hook(state, bucket)
        if _blocks_in_callbacks(state, gradients.device):
            future.wait()
        return future.then(lambda done: gradients.copy_(_tensor_in(done.value())))

    return compress_wrapper_hook


def _blocks_in_callbacks(state: object, device: torch.device) -> bool:
    """PowerSGD waits for collectives on gloo's few threads, so two buckets at once deadlock."""
    if not isinstance(state, PowerSGDState):
        return False
    group = group_of(state.process_group)
    return device.type == "cpu" or choose_transport(group, device) != "native"


def _tensor_in(result: Tensor | list[Tensor]) -> Tensor:
    """A hook may pass on a collective's own future, which holds a list."""
    return result if isinstance(result, Tensor) else result[0]
