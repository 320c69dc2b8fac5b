"""Training across owners gives what one process gives."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed import autograd, rpc
from torch.optim import lr_scheduler

import distopt
from tests.launcher.support import wait_until
from tests.rpc.support import OWNERS, Counting, DriverCases, Plain, Split, assert_alike, batch, leaf

pytestmark = pytest.mark.slow

case = DriverCases(world_size=3)

OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "AdamW": (torch.optim.AdamW, {}),
    "fused AdamW": (torch.optim.AdamW, {"fused": True}),
    "Adafactor": (torch.optim.Adafactor, {}),
    "our SGD": (distopt.SGD, {"momentum": 0.9}),
    "our AdamW": (distopt.AdamW, {}),
    "Lamb": (distopt.Lamb, {"weight_decay": 0.01}),
    "a user's": (Counting, {}),
}
SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.3], total_steps=6),  # betas too
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: n / 5]),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


def weights_and_biases(model, **for_biases):
    return [{"params": model.params[::2]}, {"params": model.params[1::2], **for_biases}]


@case(name=OPTIMIZERS, owners=[OWNERS, ("worker1", "worker0", "worker1")])
def test_groups_a_scheduler_and_clipping_match_one_process(name, owners):
    def train(model):
        kind, options = OPTIMIZERS[name]
        optimizer = model.optimizer(kind, weights_and_biases(model, lr=0.02), lr=0.05, **options)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 6)
        norms = []
        for step in range(6):
            norms.append(model.step(optimizer, step, clip=[0.05 if step % 2 else 100]))
            scheduler.step()
        assert all(0.05 < norm < 100 for norm in norms)  # every other step was clipped
        return norms

    assert_alike(train, owners)


@case(kind=[distopt.AdamW, distopt.Lamb])
def test_our_fused_kernels_run_on_an_owner(kind):
    def train(model):
        optimizer = model.optimizer(kind, lr=0.05, fused=isinstance(model, Split))
        for step in range(3):
            model.step(optimizer, step)

    assert_alike(train, ("worker1",), torch.float32)


@case(name=SCHEDULERS, lr=[0.05, torch.tensor(0.05)])
def test_schedulers(name, lr):
    def train(model):
        groups = weights_and_biases(model, lr=lr * 2)
        optimizer = model.optimizer(torch.optim.Adam, groups, lr * 1)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(5):
            model.step(optimizer, step)
            scheduler.step()
        return scheduler.get_last_lr()

    assert_alike(train)


@case(name=["SGD", "AdamW", "Lamb"])
def test_a_parameter_without_a_gradient_is_skipped(name):
    def train(model):
        kind, options = OPTIMIZERS[name]
        optimizer = model.optimizer(kind, lr=0.05, **options)
        scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step, skip in enumerate([[1], [], [0], [1, 2], [], [2]]):
            before = model.weights()
            model.step(optimizer, step, skip=skip, clip=[0.05])
            scheduler.step()
            still = list(map(torch.equal, before, model.weights()))
            assert still == [number // 2 in skip for number in range(6)]

    assert_alike(train, ("worker1", "worker2", "worker1"))


@case(order=[1, 2, 3.5, math.inf], max_norm=[0.01, math.inf])
def test_each_order_of_norm(order, max_norm):
    def train(model):
        return model.step(model.optimizer(torch.optim.SGD, lr=1), 0, clip=[max_norm, order])

    assert_alike(train)


class Twins(nn.Module):
    """Two tables whose rows are added, so their gradients are views of one tensor."""

    def __init__(self, sparse):
        super().__init__()
        rows = torch.arange(12.0, device=distopt.device()).view(6, 2)
        self.one = nn.Embedding.from_pretrained(rows, freeze=False, sparse=sparse)
        self.other = nn.Embedding.from_pretrained(rows / 2, freeze=False, sparse=sparse)
        self.left, self.right = (nn.Parameter(rows.flatten()[:6].clone()) for _ in range(2))

    def forward(self):
        ids = torch.tensor([1, 4, 1], device=distopt.device())
        shift = self.left.view(3, 2) + self.right.view(3, 2)
        return (self.one(ids) + self.other(ids)).square().sum() + shift.square().sum()


@case(sparse=[False, True])
def test_clipping_counts_a_repeated_row_once_and_scales_shared_memory_once(sparse):
    plain = Twins(sparse=False)
    gradients = torch.autograd.grad(plain(), list(plain.parameters()))
    norm = torch.cat([each.flatten() for each in gradients]).norm()
    expected = [p - each / norm for p, each in zip(plain.parameters(), gradients, strict=True)]

    twins = rpc.remote("worker1", Twins, (sparse,))
    rrefs = distopt.remote_parameters(twins)
    optimizer = distopt.DistributedOptimizer(torch.optim.SGD, rrefs, lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [twins.rpc_sync().forward()])
        torch.testing.assert_close(optimizer.clip_grad_norm_(context_id, 1), norm.cpu())
        optimizer.step(context_id)
    torch.testing.assert_close([rref.to_here() for rref in rrefs], expected)


@case()
def test_one_backward_accumulates_over_several_forwards():
    plain, split = Plain(), Split()
    sum(nn.Sequential(*plain.layers)(batch(n)).square().mean() for n in range(3)).backward()
    plain.optimizer(torch.optim.SGD, lr=1).step()
    optimizer = split.optimizer(torch.optim.SGD, lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [sum(map(split.loss, range(3)))])
        optimizer.step(context_id)
    torch.testing.assert_close(split.weights(), plain.weights())


@case()
def test_groups_can_be_added_on_old_and_new_owners():
    def train(model):
        optimizer = model.optimizer(torch.optim.AdamW, model.params[:1], lr=0.05)
        model.step(optimizer, 0)
        optimizer.add_param_group({"params": model.params[1:3], "lr": 0.2})
        model.step(optimizer, 1)
        optimizer.add_param_group({"params": model.params[3]})
        model.step(optimizer, 2, clip=[0.05])
        return optimizer.state_dict()

    assert_alike(train)


@case()
def test_options_that_an_optimizer_writes_are_seen_and_can_be_edited():
    def train(model):
        optimizer, counts = model.optimizer(Counting, lr=0.5), []
        for step in range(5):
            if step == 3:
                optimizer.param_groups[0]["count"] = 0
            model.step(optimizer, step)
            counts.append(optimizer.param_groups[0]["count"])
        return counts

    assert_alike(train)


class Halving(torch.optim.SGD):
    def halve(self):
        self.param_groups[0]["lr"] /= 2


@case()
def test_an_option_that_is_set_on_the_owners_between_steps_stays():
    def train(model):
        optimizer, rates = model.optimizer(Halving, lr=0.5), []
        remote = [each.rpc_sync() for each in getattr(optimizer, "remote_optimizers", [])]
        for step in range(4):
            for each in remote or [optimizer]:
                each.halve()
            if step == 1:
                rates.append(optimizer.state_dict()["param_groups"][0]["lr"])
            if step == 2:
                optimizer.param_groups[0]["lr"] = 0.3
            model.step(optimizer, step)
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    assert_alike(train)


@case()
def test_a_group_may_be_empty():
    def train(model):
        groups = [{"params": [], "weight_decay": 0.0}, {"params": model.params}]
        optimizer = model.optimizer(torch.optim.AdamW, groups, lr=0.05)
        optimizer.add_param_group({"params": [], "lr": 0.2})
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            model.step(optimizer, step)
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer.state_dict()

    assert_alike(train)


@case(dtype=[torch.bfloat16, torch.float16])
def test_16_bit_parameters_get_the_bits_of_one_process(dtype):
    plain, split = Plain(dtype=dtype), Split(dtype=dtype)
    for model in plain, split:
        optimizer = model.optimizer(torch.optim.SGD, lr=0.5, momentum=0.9)
        for step in range(8):
            model.step(optimizer, step)
    torch.testing.assert_close(split.weights(), plain.weights(), rtol=0, atol=0)


class BySize(torch.optim.SGD):
    """Takes only a list of tensors, and makes its own groups."""

    def __init__(self, params, lr):
        sizes = sorted({param.numel() for param in params})
        super().__init__([{"params": [p for p in params if p.numel() == n]} for n in sizes], lr)


@case()
def test_an_optimizer_may_regroup_its_parameters():
    def train(model):
        optimizer = model.optimizer(BySize, lr=0.5)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            model.step(optimizer, step)
            scheduler.step()

    assert_alike(train)


@case()
def test_a_step_leaves_grad_and_frozen_parameters_as_they_were():
    layer = nn.Linear(4, 1).to(distopt.device())
    layer.bias.requires_grad_(False)
    layer.weight.grad = own = torch.full_like(layer.weight, 7)
    bias, expected = layer.bias.clone(), layer.weight - batch(0, torch.float32).sum(0)
    rrefs = distopt.remote_parameters(rpc.RRef(layer))
    optimizer = distopt.DistributedOptimizer(torch.optim.SGD, rrefs, lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [layer(batch(0, torch.float32)).sum()])
        optimizer.step(context_id)
    torch.testing.assert_close([layer.weight, layer.bias], [expected, bias])
    assert layer.weight.grad is own and own.eq(7).all()


@case()
def test_the_example_of_torchs_own_class():
    from distopt import DistributedOptimizer

    with autograd.context() as context_id:
        rref1 = rpc.remote("worker1", leaf, args=(4.0,))
        rref2 = rpc.remote("worker1", leaf, args=(2.0,))
        loss = rref1.to_here() + rref2.to_here()
        autograd.backward(context_id, [loss.sum()])
        dist_optim = DistributedOptimizer(torch.optim.SGD, [rref1, rref2], lr=0.05)
        dist_optim.step(context_id)
    assert rref1.to_here().tolist() == pytest.approx([3.95, 3.95])
    assert rref2.to_here().tolist() == pytest.approx([1.95, 1.95])


_watched = weakref.WeakSet()


def watch(optimizer_rref):
    _watched.add(optimizer_rref.local_value())


def count_watched():
    gc.collect()
    return len(_watched)


@case()
def test_the_owners_free_their_optimizers_with_the_drivers():
    optimizer = Split(["worker1"]).optimizer(torch.optim.Adam)
    rpc.rpc_sync("worker1", watch, (*optimizer.remote_optimizers,))
    assert rpc.rpc_sync("worker1", count_watched) == 1
    del optimizer
    gc.collect()
    wait_until(lambda: rpc.rpc_sync("worker1", count_watched) == 0, "the owner freed it")
