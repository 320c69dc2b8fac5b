"""Bad input and failing owners give errors that name the cause, and leave the rest working."""

import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed import autograd, rpc

import distopt
from distopt import DistributedOptimizer
from tests.launcher.support import PATIENCE, child_environment
from tests.rpc.support import DriverCases, Split, assert_alike

case = DriverCases(world_size=3)


def not_a_leaf():
    return torch.ones(2, requires_grad=True) * 2


@case(owner=["worker0", "worker1"])
def test_an_rref_that_holds_no_leaf_tensor(owner):
    good = rpc.remote(owner, torch.ones, ([2],))
    module = rpc.remote(owner, nn.Linear, (2, 2))
    with pytest.raises(TypeError, match=f"On {owner}: .* 1 holds a Linear.*remote_parameters"):
        DistributedOptimizer(torch.optim.SGD, [good, module])
    with pytest.raises(ValueError, match=f"On {owner}: .* 0 holds the result of MulBackward0"):
        DistributedOptimizer(torch.optim.SGD, [rpc.remote(owner, not_a_leaf)])
    with pytest.raises(TypeError, match=f"On {owner}: The RRef holds a Tensor, not a module"):
        distopt.remote_parameters(good)


def two_rates(params):
    return torch.optim.SGD([{"params": params[:1], "lr": 1}, {"params": params[1:], "lr": 2}])


@case()
def test_bad_arguments():
    model = Split()
    rrefs, again = model.params, distopt.remote_parameters(model.layers[0])
    sgd = torch.optim.SGD
    for arguments, error, message in [
        ((rrefs, sgd), TypeError, "Pass the class first"),
        ((sgd, []), ValueError, "is empty"),
        ((sgd, [{"params": []}]), ValueError, "is empty"),
        ((sgd, set(rrefs)), TypeError, "are a set"),
        ((sgd, model.layers[0]), TypeError, "remote_parameters"),
        ((sgd, nn.Linear(2, 2).parameters()), TypeError, r"got a Parameter.*RRef\(parameter\)"),
        ((sgd, [{"lr": 1}]), TypeError, "RRefs under 'params'"),
        ((sgd, [{"params": rrefs[:1]}, rrefs[1]]), TypeError, "A group must be a dict"),
        ((sgd, rrefs + again), ValueError, "On worker1: Parameters 0 and 4 are the same tensor"),
        ((sgd, rrefs, -1), ValueError, "On worker1: Invalid learning rate"),
        ((torch.optim.LBFGS, rrefs), TypeError, "can't use LBFGS"),
        ((list, rrefs), TypeError, "made a list"),
        ((two_rates, rrefs), ValueError, "Make those groups yourself"),
    ]:
        with pytest.raises(error, match=message):
            DistributedOptimizer(*arguments)
    with pytest.raises(TypeError, match=r"got a Linear.*RRef\(module\)"):
        distopt.remote_parameters(nn.Linear(2, 2))
    with pytest.raises(AttributeError, match="lives on the owners"):
        model.optimizer(sgd).state.clear()


@case()
def test_bad_clipping_arguments():
    optimizer = Split().optimizer(torch.optim.SGD)
    with autograd.context() as context_id:
        for arguments in [(-1,), (math.nan,), (None,), (1, 0), (1, -2)]:
            with pytest.raises(ValueError, match=r"(max_norm|norm_type) is"):
                optimizer.clip_grad_norm_(context_id, *arguments)


@case()
def test_a_stale_context():
    model = Split()
    optimizer, before = model.optimizer(torch.optim.SGD, lr=1), model.weights()
    with autograd.context() as context_id:
        autograd.backward(context_id, [model.loss(0)])
    with pytest.raises(RuntimeError, match=f"context {context_id} is not open"):
        optimizer.step(context_id)
    with pytest.raises(RuntimeError, match=f"context {context_id} is not open"):
        optimizer.clip_grad_norm_(context_id, 1)
    with pytest.raises(TypeError, match="context_id is of type function"):
        optimizer.step(lambda: model.loss(0))
    assert all(map(torch.equal, before, model.weights()))


@case()
def test_zero_grad_is_harmless_unless_the_loop_relies_on_it():
    model = Split()
    optimizer = model.optimizer(torch.optim.SGD)
    for step in range(2):
        optimizer.zero_grad()
        model.step(optimizer, step)
    with autograd.context() as context_id:
        autograd.backward(context_id, [model.loss(0)])
        optimizer.step(context_id)
        optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="Open a new"):
            optimizer.step(context_id)


@case()
def test_a_step_without_any_gradient_warns():
    weight = rpc.remote("worker1", nn.Parameter, (torch.ones(2),))
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight])
    with autograd.context() as context_id:
        autograd.backward(context_id, [weight.to_here().sum()])
        with pytest.warns(UserWarning, match="a Parameter that RPC returns is a copy") as caught:
            optimizer.step(context_id)
    assert caught[0].filename == __file__


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Failing(torch.optim.SGD):
    def step(self):
        class Local(ArithmeticError):
            pass

        errors = {"plain": ValueError("déjà\\vu"), "picky": Picky(1, 2), "local": Local("mine")}
        if distopt.rank() == 2 and (name := self.param_groups[0].get("fail")):
            raise errors[name]
        super().step()


@case()
def test_an_owners_exception_reaches_the_caller_with_its_name():
    model = Split()
    optimizer = model.optimizer(Failing, lr=0.1)
    for name, kind, message in [
        ("plain", ValueError, "On worker2: déjà\\vu"),
        ("picky", RuntimeError, "On worker2: Picky: 1 and 2"),
        ("local", ArithmeticError, "On worker2: mine"),
    ]:
        optimizer.param_groups[0]["fail"] = name
        with pytest.raises(kind) as caught:
            model.step(optimizer, 0)
        assert str(caught.value) == message
        assert "raise errors[name]" in caught.value.__notes__[0]
    optimizer.param_groups[0]["fail"], before = None, model.weights()
    model.step(optimizer, 0)
    assert not any(map(torch.equal, before, model.weights()))


@case()
def test_a_group_that_one_owner_refuses_is_added_on_none():
    def train(model):
        optimizer = model.optimizer(torch.optim.Adam, model.params[::2], lr=0.1)
        for rejected in (model.params[1:3], [model.params[0], model.params[3]]):
            with pytest.raises(ValueError):
                optimizer.add_param_group({"params": rejected})
        model.step(optimizer, 0)
        optimizer.add_param_group({"params": model.params[1::2]})
        model.step(optimizer, 1)
        return optimizer.state_dict()

    assert_alike(train)


def test_without_running_rpc():
    with pytest.raises(RuntimeError, match=r"RPC is not running.*launch\(fn, rpc=True\)"):
        DistributedOptimizer(torch.optim.SGD, [])


# Without launch, which would stop the driver as soon as its owner had died.
PLAIN_RPC = """
import json, os, sys, time, torch, distopt
from torch.distributed import autograd, rpc

class Dying(torch.optim.SGD):
    def step(self):
        os._exit(3)

rank = int(sys.argv[1])
options = rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[2], rpc_timeout=600)
rpc.init_rpc(["driver", "server"][rank], rank=rank, world_size=2, rpc_backend_options=options)
if rank == 1:
    time.sleep(600)
optimizer = distopt.DistributedOptimizer(Dying, [rpc.remote("server", torch.ones, ([2],))])
errors = []
with autograd.context() as context_id:
    for call in (lambda: optimizer.step(context_id), optimizer.state_dict):
        try:
            call()
        except RuntimeError as error:
            errors.append(str(error))
    print(json.dumps(errors), flush=True)
    os._exit(0)
"""


@pytest.mark.slow
def test_a_dead_owner_is_named_without_waiting_for_the_timeout(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = child_environment(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", PLAIN_RPC, str(rank), (tmp_path / "store").as_uri()],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        during, after = json.loads(workers[0].communicate(timeout=PATIENCE)[0])
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert during.startswith("server gave no answer") and after.startswith("server gave no answer")
