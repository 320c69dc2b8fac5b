"""A model whose gradients a test dictates, and every hook with its state."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt import hooks

SIZES = (1001, 1, 600, 7, 2400)
#: Name: (from a group to the hook's state, the hook, the dtype that it rounds to).
HOOKS = {
    "allreduce": (lambda group: group, hooks.allreduce_hook, torch.float32),
    "bf16": (lambda group: group, hooks.bf16_compress_hook, torch.bfloat16),
    "fp16": (lambda group: group, hooks.fp16_compress_hook, torch.float16),
    "feedback": (hooks.ErrorFeedbackState, hooks.bf16_error_feedback_hook, torch.bfloat16),
    "bf16_wrapper": (
        lambda group: group,
        hooks.bf16_compress_wrapper(hooks.allreduce_hook),
        torch.bfloat16,
    ),
    "fp16_wrapper": (
        lambda group: group,
        hooks.fp16_compress_wrapper(hooks.allreduce_hook),
        torch.float16,
    ),
    "post_local": (
        lambda group: hooks.PostLocalSGDState(group, group or dist.group.WORLD, 1),
        hooks.post_localSGD_hook,
        torch.float32,
    ),
}


class Dictated(nn.Module):
    """The gradient of its parameters, joined, is its input."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in SIZES)

    def forward(self, gradient):
        pairs = zip(self.weights, gradient.split(SIZES), strict=True)
        return sum((weight * part.conj()).sum() for weight, part in pairs).real


def in_ddp(model, state, hook, group=None, **options):
    """From its second step on, it has several buckets."""
    ddp = DistributedDataParallel(
        model.to(distopt.device()), process_group=group, bucket_cap_mb=0.002, **options
    )
    if hook is not None:
        ddp.register_comm_hook(state, hook)
    return ddp


def hooked(name, group=None, dtype=torch.float32, **options):
    make_state, hook, _ = HOOKS[name]
    return in_ddp(Dictated(dtype), make_state(group), hook, group, **options)


@contextmanager
def small_pieces():
    """A new group, on which the buckets travel in pieces of 100 elements a rank."""
    with mock.patch("distopt.hooks.overlap._PIECE_SHARD", 100):
        yield dist.new_group()


def drawn(step, rank, dtype=torch.float32):
    random = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(sum(SIZES), generator=random, dtype=dtype).to(distopt.device())


def averaged(ddp, gradient):
    """What the hook makes of this rank's gradient."""
    ddp.zero_grad()
    ddp(gradient).backward()
    return torch.cat([param.grad for param in ddp.parameters()])


def assert_rounded_mean(actual, terms, dtype, ranks=None):
    """Within the error of one rounding to ``dtype`` for each term, and two more."""
    exact = sum(term.double() for term in terms) / (ranks or len(terms))
    scale = max(float(term.abs().max()) for term in terms)
    bound = (len(terms) + 2) * torch.finfo(dtype).eps / 2 * scale
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=bound)


def assert_same_on_all_ranks(tensor, group=None):
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, tensor.detach().cpu(), group=group)
    for other in everyone:
        torch.testing.assert_close(other, everyone[0], rtol=0, atol=0, equal_nan=True)
