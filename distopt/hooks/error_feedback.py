"""The bf16 hook with a memory: what rounding takes from one step is added to the next.

Invariant: summed over steps, the means that DDP got, plus the mean of the ranks' residuals, are
the true means.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from distopt.comm.communicator import Communicator
from distopt.hooks.compress import NarrowMean
from distopt.hooks.overlap import run_behind_backward
from distopt.hooks.plain import allreduce_hook, check_state, group_of
from distopt.precision.masters import master_dtype


class ErrorFeedbackState:
    """What :func:`bf16_error_feedback_hook` has rounded away: 4 bytes a parameter.

    Args:
        process_group: The ranks to average over. None is all.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     state = distopt.hooks.ErrorFeedbackState()  # one for each model
        ...     model.register_comm_hook(state, distopt.hooks.bf16_error_feedback_hook)
        ...     model(torch.tensor([1.0 + distopt.rank()])).backward()
        ...     return model.module.weight.grad.item()
        >>> distopt.launch(gradient, world_size=2)
        [1.5, 1.5]
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self.process_group = process_group
        # By parameter, because DDP cuts its buckets anew after the first step.
        self._residuals: dict[Tensor, Tensor] = {}
        # The flat tensors of which those are views, by the ids of a bucket's parameters.
        self._buckets: dict[tuple[int, ...], Tensor] = {}

    def _of(self, bucket: dist.GradBucket) -> Tensor:
        """The residuals of a bucket, laid out as its gradients are."""
        params, gradients = bucket.parameters(), bucket.buffer()
        key = tuple(map(id, params))
        if key not in self._buckets:
            flat = torch.zeros_like(gradients, dtype=master_dtype(gradients.dtype))
            # A complex gradient lies in the bucket as two real numbers.
            lengths = [param.numel() * (1 + param.is_complex()) for param in params]
            for param, piece in zip(params, flat.split(lengths), strict=True):
                self._residuals[param] = piece.copy_(self._residuals.get(param, piece))
            apart = set(key).isdisjoint
            self._buckets = {k: v for k, v in self._buckets.items() if apart(k)} | {key: flat}
        return self._buckets[key]


class _NarrowMeanWithFeedback(NarrowMean):
    def __init__(self, gradients: Tensor, residuals: Tensor) -> None:
        super().__init__(gradients, torch.bfloat16)
        self._residuals = residuals

    def _collect_terms(self, comm: Communicator) -> Tensor:
        terms = super()._collect_terms(comm)
        fed = terms[: len(self._residuals)].add_(self._residuals)
        torch.sub(fed, fed.to(self._wire.dtype), out=self._residuals)
        return terms

    def _round_mean(self, comm: Communicator) -> None:
        super()._round_mean(comm)
        # This rank's terms of its own shard weren't rounded. Their mean was, for all ranks.
        mean, rounded = comm.own_part(self._terms), comm.own_part(self._means)
        own = self._residuals[comm.rank * len(mean) :][: len(mean)]
        torch.sub(mean[: len(own)], rounded[: len(own)], out=own).mul_(comm.size)
        # After an overflow a loss scaler skips one step. A residual of NaN would spoil them all.
        self._residuals.nan_to_num_(0, 0, 0)


def bf16_error_feedback_hook(state: ErrorFeedbackState, bucket: dist.GradBucket) -> Future[Tensor]:
    """As :func:`bf16_compress_hook`, but what rounding loses is added to the next gradient.

    So the errors don't add up over the steps.

    Args:
        state: Keeps what was lost.
        bucket: Passed by DDP.

    Example:
        >>> import torch, distopt
        >>> def mean_gradient():
        ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ...     state = distopt.hooks.ErrorFeedbackState()
        ...     model.register_comm_hook(state, distopt.hooks.bf16_error_feedback_hook)
        ...     total = 0
        ...     for step in range(100):
        ...         model.zero_grad()
        ...         model(torch.tensor([0.1])).backward()  # the nearest bf16 is 0.1001
        ...         total += model.module.weight.grad.item()
        ...     return round(total / 100, 4)
        >>> distopt.launch(mean_gradient, world_size=2)
        [0.1, 0.1]

    Karimireddy et al., `Error Feedback Fixes SignSGD <https://arxiv.org/abs/1901.09847>`_, 2019.
    """
    check_state(state, ErrorFeedbackState, "bf16_error_feedback_hook")
    group, gradients = group_of(state.process_group), bucket.buffer()
    if gradients.is_sparse or group.size() == 1:
        return allreduce_hook(group, bucket)
    lost = state._of(bucket)
    return run_behind_backward(
        group, gradients, lambda at: _NarrowMeanWithFeedback(gradients[at], lost[at])
    )
