"""Owners work in parallel, and each serves one trainer at a time."""

import time

import pytest
import torch
from torch import nn
from torch.distributed import autograd, rpc

import distopt
from tests.launcher.support import wait_until
from tests.rpc.support import Counting, DriverCases, Plain, Split, batch, leaf

case = DriverCases(world_size=3)
TRAINERS = ("worker0", "worker2")


class Unhurried(torch.optim.SGD):
    """Loses an update, or takes another's gradient, unless steps run one at a time."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            before = param.clone()
            time.sleep(0.005)
            param.copy_(before - self.param_groups[0]["lr"] * param.grad)


def push(optimizer_or_rref, column, lr):
    """Twenty steps, each with a gradient of 1 in this trainer's own column."""
    optimizer = optimizer_or_rref
    if not isinstance(optimizer, distopt.DistributedOptimizer):
        optimizer = distopt.DistributedOptimizer(Unhurried, [optimizer_or_rref])
    (group,) = optimizer.param_groups
    group["lr"] = lr
    for _ in range(20):
        with autograd.context() as context_id:
            autograd.backward(context_id, [group["params"][0].to_here()[column]])
            optimizer.step(context_id)


@case(shared=[False, True])
def test_steps_of_two_trainers_never_mix(shared):
    weight = rpc.remote("worker1", leaf, (0.0,))
    given = distopt.DistributedOptimizer(Unhurried, [weight]) if shared else weight
    runs = [rpc.rpc_async(name, push, (given, n, 1 + 2 * n)) for n, name in enumerate(TRAINERS)]
    torch.futures.wait_all(runs)
    assert weight.to_here().tolist() == [-20, -60]


def take_step(model, optimizer, step):
    model.step(optimizer, step)


@case(kind=[torch.optim.Adam, Counting])
def test_trainers_that_were_sent_one_optimizer_share_its_state(kind):
    plain, split = Plain(1), Split(["worker1"])
    theirs, ours = plain.optimizer(kind, lr=0.1), split.optimizer(kind, lr=0.1)
    torch.optim.lr_scheduler.StepLR(ours, 100)  # its wrapper of step() can't be pickled
    for step in range(4):
        plain.step(theirs, step)
        rpc.rpc_sync(TRAINERS[step % 2], take_step, (split, ours, step))
    torch.testing.assert_close(split.weights(), plain.weights())
    saved, expected = ours.state_dict(), theirs.state_dict()
    torch.testing.assert_close(saved["state"], expected["state"], check_device=False)
    assert saved["param_groups"][0].get("count") == expected["param_groups"][0].get("count")


@case()
def test_only_the_original_adds_groups_and_an_older_copy_steps_them_too():
    model = Split(["worker1"])
    original = model.optimizer(Counting, model.params[:1], lr=0.1)
    older = rpc.remote("worker2", list, ([original],)).to_here()[0]
    added = {"params": model.params[1:]}
    original.add_param_group(added)
    with pytest.raises(RuntimeError, match="Add the group to the original"):
        older.add_param_group(added)
    before = model.weights()
    model.step(older, 0)
    assert not any(map(torch.equal, before, model.weights()))


class Snapshot(nn.Linear):
    """Backward reads a copy of the weight, which no step changes."""

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight.clone(), self.bias)


def whole_step(layer, optimizer):
    with autograd.context() as context_id:
        inputs = batch(1, torch.float32)
        autograd.backward(context_id, [layer.rpc_sync().forward(inputs).sum()])
        optimizer.step(context_id)


@case(fused=[False, True], kind=[nn.Linear, Snapshot])
def test_a_step_that_lands_between_a_forward_and_its_backward(kind, fused):
    layer = rpc.remote("worker1", on_device, (kind, 4, 1))
    rrefs = distopt.remote_parameters(layer)
    optimizer = distopt.DistributedOptimizer(torch.optim.SGD, rrefs, lr=1, fused=fused)
    old_weight = rrefs[0].to_here().detach()
    inputs = batch(0, torch.float32).requires_grad_()
    # The other trainer's step must not inherit this thread's context.
    other = rpc.remote("worker2", torch.futures.Future)
    stepped = rpc.rpc_async("worker2", step_when_told, (other, layer, optimizer))
    with autograd.context() as context_id:
        loss = layer.rpc_sync().forward(inputs).sum()
        rpc.rpc_sync("worker2", tell, (other,))
        stepped.wait()
        if kind is nn.Linear:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                autograd.backward(context_id, [loss])
        else:
            autograd.backward(context_id, [loss])
            gradient = autograd.get_gradients(context_id)[inputs]
            torch.testing.assert_close(gradient, old_weight.expand(8, 4))
    assert not torch.equal(rrefs[0].to_here(), old_weight)


def on_device(kind, *arguments):
    return kind(*arguments).to(distopt.device())


def step_when_told(signal, layer, optimizer):
    signal.local_value().wait()
    whole_step(layer, optimizer)


def tell(signal):
    signal.local_value().set_result(None)


class Meeting(torch.optim.SGD):
    """Its step ends only when that of every other rank has begun."""

    def step(self):
        store = torch.distributed.group.WORLD.get_group_store()
        store.add("stepping", 1)
        wait_until(lambda: store.add("stepping", 0) == 3, "all owners were in their steps")
        super().step()


@case()
def test_owners_step_at_the_same_time():
    model = Split(["worker0", "worker1", "worker2"])
    before = model.weights()
    model.step(model.optimizer(Meeting, lr=1), 0)
    assert not any(map(torch.equal, before, model.weights()))
