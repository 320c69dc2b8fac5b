"""The state dict is a plain optimizer's, so it moves between owners and to one process."""

import copy
import tempfile

import pytest
import torch

import distopt
from tests.rpc.support import OWNERS, Counting, DriverCases, Plain, Split

case = DriverCases(world_size=3)

KINDS = {"Adam": torch.optim.Adam, "Lamb": distopt.Lamb, "a user's": Counting}


def start(model, kind, lr=0.05):
    # Each group spans the owners, and the last parameter comes first.
    groups = [{"params": model.params[::-2]}, {"params": model.params[::2], "lr": 2 * lr}]
    optimizer = model.optimizer(kind, groups, lr=lr)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def train(model, optimizer, scheduler, steps, skip=()):
    for step in steps:
        model.step(optimizer, step, skip=skip)
        scheduler.step()


def weights_of(model):
    if isinstance(model, Plain):
        return [copy.deepcopy(each.state_dict()) for each in model.layers]
    return [copy.deepcopy(each.rpc_sync().state_dict()) for each in model.layers]


def set_weights(model, weights):
    for each, saved in zip(model.layers, weights, strict=True):
        (each if isinstance(model, Plain) else each.rpc_sync()).load_state_dict(saved)


def assert_same_state(saved, expected):
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"], check_device=False)


@case(name=KINDS, skip=[(), (1,)], owners=[OWNERS, ("worker0", "worker1")])
def test_the_state_dict_is_a_copy_of_a_plain_optimizers(name, skip, owners):
    plain, split = Plain(), Split(owners)
    theirs, ours = start(plain, KINDS[name]), start(split, KINDS[name])
    assert_same_state(ours[0].state_dict(), theirs[0].state_dict())
    train(plain, *theirs, range(3), skip)
    train(split, *ours, range(3), skip)
    saved = ours[0].state_dict()
    train(split, *ours, [3])
    assert_same_state(saved, theirs[0].state_dict())
    assert all(value.is_cpu for state in saved["state"].values() for value in state.values())


MODELS = {"plain": Plain, "split": Split, "moved": lambda: Split(("worker2", "worker0"))}


@case(name=KINDS, route=[("split", "moved"), ("split", "plain"), ("plain", "split")])
def test_a_resumed_run_matches_one_that_never_stopped(name, route):
    unbroken, first, second = Plain(), *(MODELS[each]() for each in route)
    train(unbroken, *start(unbroken, KINDS[name]), range(6))

    before = start(first, KINDS[name])
    train(first, *before, range(3))
    after = start(second, KINDS[name], lr=9)
    train(second, *after, [7])  # loading must replace what this leaves
    set_weights(second, weights_of(first))
    for new, old in zip(after, before, strict=True):
        new.load_state_dict(old.state_dict())
    train(second, *after, range(3, 6))
    torch.testing.assert_close(second.weights(), unbroken.weights())


@case(name=KINDS)
def test_the_driver_saves_and_loads_a_checkpoint_alone(name):
    def things(model, optimizer, scheduler):
        front, back = (each.rpc_sync() for each in model.layers)
        return {"front": front, "back": back, "optimizer": optimizer, "scheduler": scheduler}

    unbroken, first, second = Plain(), Split(), MODELS["moved"]()
    train(unbroken, *start(unbroken, KINDS[name]), range(6))
    before, after = start(first, KINDS[name]), start(second, KINDS[name], lr=9)
    train(first, *before, range(3))
    with tempfile.TemporaryDirectory() as folder:
        distopt.save(folder, things(first, *before) | {"step": 3}, collective=False)
        assert distopt.load(folder, things(second, *after), collective=False) == {"step": 3}
    train(second, *after, range(3, 6))
    torch.testing.assert_close(second.weights(), unbroken.weights())


@case()
def test_a_state_that_does_not_fit_changes_nothing():
    model = Split()
    optimizer, scheduler = start(model, distopt.Lamb)
    train(model, optimizer, scheduler, [0])
    before = optimizer.state_dict()
    for saved, message in [
        (Plain().optimizer(distopt.Lamb).state_dict(), r"groups of \[4\] .* groups of \[2, 2\]"),
        (weights_of(model)[0], "not an optimizer's state dict"),
        (None, "not an optimizer's state dict"),
        (start(Plain(), torch.optim.SGD)[0].state_dict(), "On worker.: .* another optimizer's"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_same_state(optimizer.state_dict(), before)


class Summing(torch.optim.SGD):
    """Keeps, for all its parameters together, a count and (if asked) a sum over them."""

    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            if "sum" in group:
                group["sum"] += sum(param.sum().item() for param in group["params"])


@case()
def test_state_that_belongs_to_no_parameter_is_saved_if_the_owners_agree():
    model = Split()
    first, second = model.optimizer(Summing), model.optimizer(Summing)
    model.step(first, 0)
    second.load_state_dict(first.state_dict())
    model.step(second, 1)
    assert second.state_dict()["state"] == {"count": 2}

    second.param_groups[0]["sum"] = 0.0
    model.step(second, 2)
    with pytest.raises(RuntimeError, match="worker1 and worker2 .* different values of 'sum'"):
        second.state_dict()


@case()
def test_hooks_run_on_the_driver():
    model, seen = Split(), []
    optimizer = model.optimizer(torch.optim.SGD)
    optimizer.register_step_pre_hook(lambda *_: seen.append("step"))
    optimizer.register_step_post_hook(lambda *_: seen.append("stepped"))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inside": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inside"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    model.step(optimizer, 0)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step", "stepped", "save", "loaded"]
