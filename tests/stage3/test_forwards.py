"""Forwards that take unusual ways: the right values, or an error on every rank."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import distopt
from distopt.zero import stage3
from tests import transports
from tests.ranks import Cases
from tests.stage3.support import (
    DIFFERENT_CALLS,
    DIFFERENT_WEIGHTS,
    case,
    gathered,
    rows,
    train,
    whole,
)
from tests.zero.support import WIDTH, Block, assert_close, assert_same, batch, both, compare

pytestmark = pytest.mark.slow

NAMES_THE_FIX = r"weight is in shards.*pass ZeroOptimizer `units=`"


class Chain(nn.Module):
    """``forward`` runs any function of the model and the input."""

    def __init__(self, block=Block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x, body=None):
        return (body or Chain.encode)(self, x).square().mean()

    def encode(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


def check(block=Block, body=None, **options):
    with transports.using("strict"):
        zero, _ = compare(
            lambda side: train(side, lambda model, x: model(x, body)),
            lambda: Chain(block),
            stage=3,
            **options,
        )
    assert whole(zero.model) == set()


@Cases(3)(transport=transports.NAMES, reentrant=[None, False, True])
def test_ranks_pick_different_experts(transport, reentrant):
    # By step and rank: other experts, other orders, one twice, and none at all.
    routes = [[[0], [1], [2]], [[0, 1, 2], [2, 1, 0], []], [[1, 1], [], [1]], [[2], [2, 0], [2]]]

    def loss(model, step, rank):
        def body(model, x):
            x = model.first(x)
            for expert in (model.blocks[number] for number in routes[step][rank]):
                x = (
                    expert(x)
                    if reentrant is None
                    else checkpoint(expert, x, use_reentrant=reentrant)
                )
            return x

        return model(rows(step, rank), body)

    def loop(side):
        for step in range(len(routes)):
            side.mean(lambda rank, step=step: loss(side.model, step, rank)).backward()
            side.finish_step()

    with transports.using(transport):
        compare(loop, Chain, stage=3)


@case(then=["a step", "training", "state_dict", "gathered"])
def test_a_forward_on_one_rank_only_raises_on_both(then):
    with transports.using("strict"):
        zero, plain = both(stage=3)
        zero.train([0])
        plain.train([0])
        with pytest.raises(RuntimeError, match=DIFFERENT_CALLS):
            if distopt.rank() == 0:
                with torch.no_grad():
                    assert_close(zero.loss(7), plain.model(batch(7, 0)))
            {
                "a step": zero.optimizer.step,
                "training": lambda: zero.train([1]),
                "state_dict": zero.model.state_dict,
                "gathered": zero.optimizer.gathered().__enter__,
            }[then]()
    assert whole(zero.model) == set()


@case()
def test_a_method_that_bypasses_the_models_forward():
    compare(lambda side: train(side, lambda m, x: m.encode(x).square().mean()), Chain, stage=3)
    compare(lambda side: train(side, lambda m, x: m.forward(x)), Chain, stage=3)


@case()
def test_a_weight_that_is_tied_across_units():
    def build():
        model = Chain()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.blocks[1].norm = model.blocks[0].norm
        model.blocks.append(model.blocks[1])
        return model

    compare(train, build, stage=3)
    compare(lambda side: train(side, lambda m, x: m.blocks[2](x).square().mean()), build, stage=3)


@case()
def test_a_root_weight_used_as_a_head():
    check(body=lambda model, x: functional.linear(model.encode(x), model.first.weight.T))


@case(use=["a weight", "a part"])
def test_a_units_weight_used_outside_it_names_the_fix(use):
    def body(model, x):
        up = model.blocks[0].up
        return functional.linear(model.encode(x), up.weight) if use == "a weight" else up(x)

    with pytest.raises(RuntimeError, match=f"blocks.0.up.{NAMES_THE_FIX}"):
        check(body=body)
    check(body=body, units=[])


@case()
def test_a_forward_may_gather_a_weight_itself():
    def loop(side):
        def body(model, x):
            x = model.encode(x)
            with gathered(side, model.blocks[0]):
                x = functional.linear(x, model.blocks[0].up.weight)
            return x.sum() * model.first.bias

        train(side, lambda model, x: model(x, body))

    with transports.using("strict"):
        compare(loop, Chain, stage=3)


class Attention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, 1)

    def forward(self, x):
        return x + super().forward(x, x, x)[0]


@case()
def test_attention_uses_its_projection_without_calling_it():
    check(Attention)
    with pytest.raises(RuntimeError, match=f"out_proj.{NAMES_THE_FIX}"):
        check(Attention, units=[nn.Linear])


@case()
def test_torchs_transformer_in_training_and_on_its_fast_path():
    def build():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        return nn.TransformerEncoder(layer, 2)

    def loop(side):
        for step in range(2):
            side.mean(lambda r, s=step: side.model(rows(s, r, 8)[None])[..., 0].mean()).backward()
            side.finish_step()
        with torch.no_grad():
            return side.model.eval()(rows(5, 0, 8)[None])

    compare(loop, build, stage=3)


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x)[0]


class Scale(torch.autograd.Function):
    """Keeps its weight where autograd doesn't see it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone().mul_(ctx.weight), (gradient * ctx.x).sum(0)


class WithItsOwnFunction(Block):
    def forward(self, x):
        return Scale.apply(super().forward(x), self.down.bias)


class CheckpointsAPart(Block):
    reentrant = False

    def forward(self, x):
        return x + checkpoint(self.part, self.norm(x), use_reentrant=self.reentrant)

    def part(self, x):
        y = self.up(x).tanh() @ self.down.weight.T
        y += self.down.bias
        return y.sin()


class CheckpointsAPartReentrantly(CheckpointsAPart):
    reentrant = True


class CallsItself(Block):
    def forward(self, x, again=2):
        return super().forward(self(x, again - 1) if again else x)


class ClampsItself(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.clamp_(-0.2, 0.2)
        self.down.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def weight_normed():
    return parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))


def pruned():
    layer = prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5)
    layer.weight = layer.weight.detach()  # So that it can be copied. Its hook makes it anew.
    return layer


BLOCKS = [Recurrent, WithItsOwnFunction, CheckpointsAPart, CheckpointsAPartReentrantly]
BLOCKS += [CallsItself, weight_normed, pruned]


@case(block=[each.__name__ for each in BLOCKS])
def test_blocks_with_habits(block):
    check(next(each for each in BLOCKS if each.__name__ == block))


class Kernel(torch.autograd.Function):
    """Takes its weight by address, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        assert weight.stride() == (1,) and weight.data_ptr()
        return gradient * weight, (gradient * x).sum(0)


class ScaleInCpp(Scale):
    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return gradient * ctx.weight, (gradient * ctx.x).sum(0)


def by_number():
    kept = []
    return lambda tensor: kept.append(tensor) or len(kept) - 1, kept.__getitem__


HOOKS = {
    "itself": lambda: (lambda t: t if isinstance(t, nn.Parameter) else t.clone(), lambda t: t),
    "views too": lambda: (lambda t: t, lambda t: t),
    "data": lambda: (lambda t: t.data, lambda t: t),
    "detach": lambda: (lambda t: (t.device, t.detach()), lambda pair: pair[1].to(pair[0])),
    "by number": by_number,
    "rounding": lambda: (lambda t: t.bfloat16(), lambda t: t.double()),
}


@case(hooks=HOOKS)
def test_saved_tensor_hooks_inside_a_unit(hooks):
    class Offloads(Block):
        def forward(self, x):
            with torch.autograd.graph.saved_tensors_hooks(*HOOKS[hooks]()):
                x = Kernel.apply(super().forward(x), self.down.bias)
                return ScaleInCpp.apply(x, self.norm.weight)

    def with_a_penalty(model, x):
        loss = model.encode(x.requires_grad_()).square().mean()
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0]

    check(Offloads)
    if hooks == "itself":
        check(Offloads, with_a_penalty)


@case()
def test_a_forward_that_edits_its_weights_alike_on_all_ranks():
    def loop(side):
        for step in range(3):
            x = torch.cat([rows(step, rank) for rank in side.ranks])
            side.model(x).backward()
            side.finish_step()

    compare(loop, lambda: Chain(ClampsItself), stage=3)


@case()
def test_an_edit_during_backward_takes_effect_or_raises():
    def loop(side, edit):
        loss = side.mean(lambda rank: side.model(rows(0, rank)))
        loss.register_hook(lambda gradient: (edit(side.model.blocks[2].down.bias), gradient)[1])
        loss.backward()
        side.finish_step()

    compare(lambda side: loop(side, lambda bias: bias.data.add_(1)), Chain, stage=3)
    with pytest.raises(RuntimeError, match="bias is in shards"):
        compare(lambda side: loop(side, nn.init.ones_), Chain, stage=3)


@case()
def test_a_forward_that_edits_its_weights_by_its_data_raises():
    zero, _ = both(lambda: nn.Embedding(4, 3, max_norm=0.1), stage=3)
    with pytest.raises(RuntimeError, match=DIFFERENT_WEIGHTS):
        zero.model(torch.tensor([distopt.rank()], device=distopt.device()))


class ActNorm(Block):
    """Initialises itself from the first batch that it sees in training mode."""

    is_initialised = False

    def forward(self, x):
        if self.training and not self.is_initialised:
            self.is_initialised = True
            self.norm.bias.data.copy_(-x.mean(0))
        return super().forward(x)


@case(first=["training", "evaluation", "no_grad", "the unit alone"])
def test_a_layer_that_initialises_itself_from_each_ranks_batch_raises(first):
    zero, _ = both(lambda: Chain(ActNorm), stage=3)
    for _ in range(3 * (first == "evaluation")):
        zero.model.eval()(rows(0, 0))
    model = zero.model.train().blocks[1] if first == "the unit alone" else zero.model.train()
    with (
        pytest.raises(RuntimeError, match="differ in their weights.*blocks.*before wrapping"),
        torch.set_grad_enabled(first != "no_grad"),
    ):
        model(rows(0, distopt.rank()))


@case(where=["before wrapping", "gathered", "wrapped"])
def test_the_fixes_for_a_layer_that_initialises_itself(where):
    zero, plain = both(lambda: Chain(ActNorm), stage=3)
    plain.model(rows(9, 0))
    if where == "before wrapping":
        zero.optimizer.unwrap()(rows(9, distopt.rank()))
        zero.optimizer = distopt.ZeroOptimizer(zero.model, zero.inner, stage=3)
    else:
        # The ranks must agree to compare, though only one of them is in an early pass.
        for _ in range(2 * (where == "wrapped")):
            zero.model(rows(9, 0), lambda model, x: model.first(x))
        side = zero if where == "gathered" else plain
        with gathered(side), torch.set_grad_enabled(distopt.rank() == 0):
            zero.model(rows(9, 0))
    train(zero)
    train(plain)
    assert_same(zero, plain)


@case()
def test_ranks_that_make_one_edit_at_different_times_agree():
    class Clamps(Block):
        def forward(self, x):
            self.up.weight.data[0].clamp_(-0.01, 0.01)
            return super().forward(x)

    def loss(model, rank):
        def body(model, x):
            for block in model.blocks[:: -1 if rank else 1]:
                x = block(x)
            return x

        return model(rows(0, rank), body)

    @torch.no_grad()
    def loop(side):
        return loss(side.model, distopt.rank())

    compare(loop, lambda: Chain(Clamps), stage=3)


@case()
def test_only_the_first_forwards_of_each_kind_take_checksums():
    zero, _ = both(Chain, stage=3)
    taken = []
    with mock.patch.object(stage3, "_checksum", wraps=stage3._checksum) as spy:
        for training in [False] * 3 + [True] * 3 + [False]:
            spy.reset_mock()
            zero.model.train(training)(rows(0, distopt.rank()))
            taken.append(spy.called)
    assert taken == [True, True, False] * 2 + [False]


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    scale: torch.Tensor


class Odd(Block):
    """Returns views, of an activation and of a weight, in a dataclass, and keeps a loss."""

    def forward(self, x):
        self.penalty = (self.up(x) @ self.up.weight).square().mean()
        return Output(super().forward(x).flatten()[:].view_as(x), self.norm.weight[None])


@case(only_the_penalty=[False, True])
def test_backward_has_the_weights_however_it_reaches_a_unit(only_the_penalty):
    def body(model, x):
        x = model.first(x)
        for block in model.blocks:
            output = block(x)
            x = output.hidden.mul_(0.5) * output.scale
        penalty = sum(block.penalty for block in model.blocks)
        return penalty if only_the_penalty else x + penalty

    check(Odd, body)


@case(inside=[False, True])
def test_a_gradient_penalty(inside):
    def penalty(run, x):
        (slope,) = torch.autograd.grad(run(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    if inside:
        check(body=lambda model, x: penalty(model.encode, x) + model.encode(x))
    else:
        compare(lambda side: train(side, penalty), Chain, stage=3)


@case()
def test_autograd_grad_gives_this_ranks_own_gradient():
    zero, plain = both(Chain, stage=3)
    x = rows(0, distopt.rank())
    found = [torch.autograd.grad(s.model(x), list(s.model.parameters())) for s in (zero, plain)]
    assert_close(*found)


@case(changed=["an activation", "a weight"])
def test_backward_still_notices_a_change_in_place(changed):
    zero, _ = both(Chain, stage=3)
    zero.model(rows(0, 0)).backward()
    x = rows(1, 0)
    loss = zero.model(x)
    x.add_(1) if changed == "an activation" else zero.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
