"""Hooks that send 16 bits and sum in fp32, on the wire of ZeRO's ``reduce_dtype``."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from distopt.comm.communicator import Communicator, Wire
from distopt.hooks.overlap import run_behind_backward
from distopt.hooks.plain import allreduce_hook, group_of
from distopt.precision.masters import master_dtype


class NarrowMean:
    """Each rank sums one shard of the gradients, and sends that shard's mean to the others."""

    def __init__(self, gradients: Tensor, dtype: torch.dtype) -> None:
        self._gradients, self._wire = gradients, Wire(dtype)

    def scatter(self, comm: Communicator) -> None:
        self._terms = self._collect_terms(comm)
        self._trip = comm.reduce_scatter(self._terms, self._wire)

    def gather(self, comm: Communicator) -> None:
        self._trip.wait()
        self._means = comm.pool.take(len(self._terms), self._wire.dtype, self._terms.device)
        self._round_mean(comm)
        del self._terms
        self._trip = comm.all_gather(self._means, "gradients")

    def finish(self) -> None:
        self._trip.wait()
        self._gradients.copy_(self._means[: len(self._gradients)])

    def _collect_terms(self, comm: Communicator) -> Tensor:
        """The gradients in at least fp32, and as long as a whole number of shards."""
        gradients, dtype = self._gradients, master_dtype(self._gradients.dtype)
        length, padding = len(gradients), -len(gradients) % comm.size
        if dtype == gradients.dtype and not padding:
            return gradients
        terms = comm.pool.take(length + padding, dtype, gradients.device)
        terms[:length], terms[length:] = gradients, 0
        return terms

    def _round_mean(self, comm: Communicator) -> None:
        mean = comm.own_part(self._terms).div_(comm.size)
        self._wire.encode(mean, comm.own_part(self._means))


def _compress(state: object, bucket: dist.GradBucket, dtype: torch.dtype) -> Future[Tensor]:
    group, gradients = group_of(state), bucket.buffer()
    if gradients.is_sparse or group.size() == 1:
        return allreduce_hook(group, bucket)
    return run_behind_backward(group, gradients, lambda piece: NarrowMean(gradients[piece], dtype))


def bf16_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> Future[Tensor]:
    """Average the gradients with half the bytes: they travel in bf16, and are summed in fp32.

    A value is rounded twice, however many ranks there are.

    Args:
        process_group: The ranks to average over. None is all.
        bucket: Passed by DDP.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     model.register_comm_hook(None, distopt.hooks.bf16_compress_hook)
        ...     model(torch.tensor([0.1])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [0.10009765625, 0.10009765625]
    """
    return _compress(process_group, bucket, torch.bfloat16)


# Without NCCL, DDP refuses any hook that has the name of torch's.
bf16_compress_hook.__name__ = "distopt_bf16_compress_hook"


def fp16_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> Future[Tensor]:
    """As :func:`bf16_compress_hook`, in fp16: three more bits of precision, and a short range.

    A gradient beyond 65504 can become ``inf``, then on every rank, and one below 3e-8 becomes
    zero. The sum doesn't overflow.

    Args:
        process_group: The ranks to average over. None is all.
        bucket: Passed by DDP.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     model.register_comm_hook(None, distopt.hooks.fp16_compress_hook)
        ...     model(torch.tensor([40000.0])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [40000.0, 40000.0]
    """
    return _compress(process_group, bucket, torch.float16)
