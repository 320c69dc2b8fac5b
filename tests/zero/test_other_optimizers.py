"""Optimizers that we don't know: ``register_elementwise``, and what is refused at wrapping."""

import pytest
import torch
from torch import nn, optim

import distopt
from tests.ranks import Cases
from tests.zero.support import Net, assert_same, both

case = Cases(world_size=3)


class Signum(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = 0.9 * state.get("mean", 0) + param.grad
                param.sub_(self.direction(group, param, state), alpha=group["lr"])

    def direction(self, group, param, state):
        return state["mean"].tanh() / state["count"]


def wrap(kind, **options):
    return both(Net, lambda model: kind(model.parameters()), **options)


def registered(base):
    return distopt.register_elementwise(type(base.__name__, (base,), {}))


@pytest.mark.slow
@case(stage=[0, 2, 3], base=[optim.AdamW, distopt.AdamW, Signum])
def test_a_registered_class_is_one_process_and_sends_what_adamw_sends(stage, base):
    sent = []
    for kind in (optim.AdamW, registered(base), type("Unknown", (base,), {})):
        zero, plain = wrap(kind, stage=stage)
        zero.train()
        plain.train()
        sent.append(zero.optimizer.traffic().total)
        zero.optimizer.load_state_dict(zero.optimizer.state_dict())
        zero.train([3])
        plain.train([3])
        assert_same(zero, plain)
    assert sent[1] == sent[0]
    assert stage == 0 or sent[2] > sent[0]


class Normalised(Signum):
    def direction(self, group, param, state):
        return state["mean"] / state["mean"].norm()


class CountsInTheGroup(Signum):
    def direction(self, group, param, state):
        group["calls"] = group.get("calls", 0) + 1
        return state["mean"] / group["calls"]


class SparesVectors(Signum):
    def direction(self, group, param, state):
        return state["mean"] + (param if param.dim() > 1 else 0)


class NeedsMatrices(Signum):
    def direction(self, group, param, state):
        return state["mean"] * (param.shape[1] > 0)


class KeepsAScalar(Signum):
    def direction(self, group, param, state):
        state["product"] = 0.9 * state.get("product", torch.ones(()))
        return state["mean"] * state["product"]


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (Normalised, "otherwise than the whole"),
        (CountsInTheGroup, "otherwise than the whole"),
        (SparesVectors, "otherwise than the whole"),
        (NeedsMatrices, "failed on flat slices"),
        (KeepsAScalar, "kept the state 'product'"),
    ],
)
@pytest.mark.parametrize("lr", [1e-2, 1e-8])
def test_a_wrong_declaration_is_refused(base, cause, lr):
    model = Net()
    optimizer = registered(base)(model.parameters())
    optimizer.param_groups[0]["lr"] = lr
    with pytest.raises(TypeError, match=cause):
        distopt.ZeroOptimizer(model, optimizer)


def test_only_a_class_without_modes_can_be_registered():
    with pytest.raises(TypeError, match="Pass the optimizer's class"):
        distopt.register_elementwise(Signum(nn.Linear(1, 1).parameters()))
    with pytest.raises(TypeError, match=r"has eval\(\)"):
        distopt.register_elementwise(type("Modal", (Signum,), {"eval": lambda self: None}))


class HoldsAnother(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = optim.AdamW(self.param_groups)

    def step(self):
        self.base.step()


class HoldsSeveral(HoldsAnother):
    def __init__(self, params):
        super().__init__(params)
        self.base = [self.base]


class Packed(torch.Tensor):
    pass


class PacksLargeTensors(Signum):
    def direction(self, group, param, state):
        if param.numel() >= 4096:
            state["packed"] = state["mean"].as_subclass(Packed)
        return state["mean"]


class SavesAnAttribute(Signum):
    calls = 0

    def step(self):
        self.calls += 1
        super().step()

    def direction(self, group, param, state):
        return state["mean"] / self.calls

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (HoldsAnother, "in another optimizer that it holds"),
        (HoldsSeveral, "in another optimizer that it holds"),
        (PacksLargeTensors, "keeps state in a Packed"),
        (SavesAnAttribute, "were not enough to resume from"),
    ],
)
def test_what_could_not_be_resumed_is_refused_when_it_is_wrapped(kind, cause):
    model = nn.Linear(100, 100)
    with pytest.raises(TypeError, match=cause):
        distopt.ZeroOptimizer(model, kind(model.parameters()))
    with pytest.raises(TypeError, match=cause):
        distopt.ZeroRedundancyOptimizer(nn.LayerNorm(5000).parameters(), kind)


class EstimatesItsRate(Signum):
    """The estimate acts only after more steps than a trial takes."""

    def direction(self, group, param, state):
        group["distance"] = group.get("distance", 0.0) + param.grad.abs().sum().item()
        return state["mean"] * (group["distance"] if state["count"] > 100 else 1)


@pytest.mark.slow
@case()
def test_a_statistic_of_all_tensors_in_the_groups_is_refused_when_it_is_wrapped():
    with pytest.raises(TypeError, match="set values in its groups from all the tensors"):
        wrap(EstimatesItsRate, stage=1)
    wrap(EstimatesItsRate, stage=0)[0].train()
