"""A bucket takes its gradients without a kernel for each, and still gets their sum right."""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distopt
from distopt.zero.bucket import slice_storage
from tests.ranks import Cases
from tests.zero.support import STAGES, assert_same, both, compare

case = Cases(2)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # A tensor subclass goes first, and what it runs comes back here.
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


class Scales(nn.Module):
    """Its backward launches the same for each parameter as the bare model's."""

    def __init__(self, count):
        super().__init__()
        self.scales = nn.ParameterList(torch.ones(8) for _ in range(count))

    def forward(self):
        # The gradient of a reshaped weight is a view, as that of a linear layer is.
        return sum(
            (each.view(2, 4) if n % 2 else each).exp().sum() for n, each in enumerate(self.scales)
        )


def accumulate(model, optimizer):
    with optimizer.no_sync():
        model().backward()
    model().backward()


def clip(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    nn.utils.clip_grad_value_(model.parameters(), 0.1)
    optimizer.clip_grad_norm_(0.01)


def zero_in_place(model, optimizer):
    optimizer.zero_grad(set_to_none=False)


HABITS = {each.__name__: each for each in (accumulate, clip, zero_in_place)}


@case(stage=STAGES, habit=HABITS)
def test_the_kernels_do_not_grow_with_the_parameters(stage, habit):
    def extra(count):
        model = Scales(count).to(distopt.device())
        with Kernels() as bare:
            for _ in range(1 + 2 * (habit == "accumulate")):
                torch.autograd.grad(model(), list(model.parameters()))
        inner = distopt.AdamW(model.parameters())
        optimizer = distopt.ZeroOptimizer(model, inner, stage=stage, dtype=torch.bfloat16)
        for _ in range(2):
            with Kernels() as kernels:
                model().backward()
                HABITS[habit](model, optimizer)
                optimizer.step()
                optimizer.zero_grad()
        del kernels.counts["_local_scalar_dense"]  # the step counts, which are on the host
        return kernels.counts - bare.counts

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTOPT_TRANSPORT", "native")
        assert extra(4) == extra(12)


class Triples(torch.autograd.Function):
    """Writes into the gradient that it is given, as some fused layers do."""

    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(3)


class SharesItsGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.added = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(2, 2))

    def forward(self, rank, reshaped):
        inner = Triples.apply(self.inner)
        total = inner + self.added.view(4) if reshaped else inner.view(2, 2) + self.added
        return (total * (1 + rank)).sin().sum()


@case(stage=STAGES, reshaped=[False, True])
def test_a_gradient_that_is_changed_in_place_after_it_has_arrived(stage, reshaped):
    def loop(side):
        side.mean(lambda rank: 0 * side.model(rank, reshaped)).backward()
        for rank in side.ranks:
            (side.model(rank, reshaped) / len(side.ranks)).backward()
        side.finish_step()

    compare(loop, SharesItsGradient, stage=stage)


class Scale(torch.autograd.Function):
    """Returns its weight's gradient in a workspace that all layers use."""

    @staticmethod
    def forward(ctx, x, weight, workspace, form):
        ctx.save_for_backward(x, weight)
        ctx.workspace, ctx.form = workspace, form
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, ctx.form(torch.mul(gradient, x, out=ctx.workspace)), None, None


FORMS = {"itself": lambda t: t, "a view": lambda t: t[:], "detached": lambda t: t.detach()}


@case(stage=[0, 2], form=FORMS)
def test_a_gradient_in_a_workspace_that_is_used_again(stage, form):
    def loop(side):
        workspace = torch.empty(8, dtype=torch.float64, device=distopt.device())
        (0 * side.model()).backward()
        for rank in side.ranks:
            x = torch.ones_like(workspace) + rank
            for scale in side.model.scales:
                x = Scale.apply(x, scale, workspace, FORMS[form]).sin()
            (x.sum() / len(side.ranks)).backward()
        side.finish_step()

    compare(loop, lambda: Scales(3), stage=stage, bucket_mb=1)


@case(stage=[0, 1])
def test_a_backward_of_no_weight_that_sends_nothing_changes_nothing(stage):
    zero, plain = both(stage=stage)
    for step in range(2):
        zero.optimizer.backward(zero.loss(step), weight=5)
        with zero.optimizer.no_sync():
            zero.optimizer.backward(zero.loss(9), weight=0)
        zero.finish_step()
    plain.train(range(2))
    assert_same(zero, plain)


@case(stage=[0, 1])
def test_clamping_after_an_unsynced_backward_that_was_discarded_in_part(stage):
    def loop(side):
        side.loss(0).backward()
        with side.optimizer.no_sync() if side.is_zero else contextlib.nullcontext():
            for _ in range(2):
                side.model.head.bias.sum().backward()
        side.model.head.bias.grad = None
        nn.utils.clip_grad_value_(side.model.parameters(), 0.01)
        side.finish_step()

    compare(loop, stage=stage, bucket_mb=1)


def test_a_weight_is_shared_over_cuda_ipc_as_a_range_of_its_bucket():
    whole = torch.zeros(64).untyped_storage()
    # What torch returns for a storage that starts 512 bytes into a block of the allocator.
    whole._share_cuda_ = lambda: (0, b"block", 256, 512, b"counter", 3, b"event", True)
    weight = torch.empty(0).set_(slice_storage(whole, 32, 96), 0, (16,), (1,))
    # The call that torch.multiprocessing makes.
    shared = weight._typed_storage()._share_cuda_()
    assert shared == (0, b"block", 64, 544, b"counter", 3, b"event", True)
