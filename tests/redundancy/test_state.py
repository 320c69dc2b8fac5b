"""Consolidated state dicts, and each rank's own."""

import copy

import pytest
import torch
from torch import optim

import distopt
from tests.ranks import Cases
from tests.redundancy.support import (
    VIEWS,
    assert_close,
    ddp,
    net,
    ours,
    outcome,
    plain,
    theirs,
    train,
    whole_state,
)

pytestmark = pytest.mark.slow
case = Cases(world_size=3)

BUILDERS = {"ours": ours, "theirs": theirs, "plain": plain}
KINDS = {"adamw": optim.AdamW, "adafactor": optim.Adafactor}


@case.pairs(
    route=["ours-theirs", "ours-plain", "theirs-ours", "plain-ours", "ours-ours"],
    name=list(KINDS),
    dtype=[torch.float64, torch.bfloat16],
    steps=[0, 2],
)
def test_training_goes_on_in_another_class(route, name, dtype, steps):
    saver, loader = (BUILDERS[each] for each in route.split("-"))
    reference = ddp(dtype)
    unbroken = KINDS[name](reference.parameters(), lr=0.02)
    train(reference, unbroken, range(4))

    model = ddp(dtype)
    first = saver(model.parameters(), KINDS[name], lr=0.02)
    train(model, first, range(steps))
    second = loader(model.parameters(), KINDS[name], lr=0.5)
    second.load_state_dict(whole_state(first))
    train(model, second, range(steps, 4))
    assert_close(outcome(model, second), outcome(reference, unbroken))


@case(to=[0, 2])
def test_the_state_dict_is_a_plain_optimizers_on_one_rank(to):
    model, reference = ddp(), ddp()
    optimizer = ours(model.named_parameters(), optim.AdamW, lr=0.02)
    expected = optim.AdamW(reference.named_parameters(), lr=0.02)
    train(model, optimizer)
    train(reference, expected)
    optimizer.consolidate_state_dict(to=to)
    optimizer.param_groups[0]["lr"] = expected.param_groups[0]["lr"] = 0.007
    if distopt.rank() != to:
        with pytest.raises(RuntimeError, match=f"not been consolidated on rank {distopt.rank()}"):
            optimizer.state_dict()
        return
    saved = optimizer.state_dict()
    assert saved.keys() == {"state", "param_groups"}
    assert saved["param_groups"] == expected.state_dict()["param_groups"]
    assert {t.device.type for state in saved["state"].values() for t in state.values()} == {"cpu"}
    saved["state"][0] = None
    assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


@case(change=["step", "load_state_dict", "add_param_group", "optim.load_state_dict", "groups"])
def test_a_state_that_is_out_of_date_is_refused(change):
    model = ddp()
    optimizer = ours(model.module.up.parameters(), optim.Adam)
    train(model, optimizer, range(1))
    saved, group = whole_state(optimizer), {"params": model.module.down.parameters()}
    {
        "step": optimizer.step,
        "load_state_dict": lambda: optimizer.load_state_dict(saved),
        "add_param_group": lambda: optimizer.add_param_group(group),
        "optim.load_state_dict": lambda: optimizer.optim.load_state_dict(
            optimizer.optim.state_dict()
        ),
        "groups": lambda: optimizer.optim.add_param_group(group),
    }[change]()
    if distopt.rank() == 0:
        with pytest.raises(RuntimeError, match=f"since .*{change}.* out of date"):
            optimizer.state_dict()
    assert whole_state(optimizer)["state"][0]["step"] == 1 + (change == "step")


@case(name=list(KINDS), view=VIEWS)
def test_each_rank_saves_and_loads_its_own_shard(name, view):
    reference = ddp()
    unbroken = KINDS[name](reference.parameters(), lr=0.02)
    train(reference, unbroken, range(4))

    model = ddp()
    first = ours(model.parameters(), KINDS[name], parameters_as_bucket_view=view, lr=0.02)
    train(model, first, range(2))
    second = ours(model.parameters(), KINDS[name], parameters_as_bucket_view=view, lr=0.5)
    second.optim.load_state_dict(copy.deepcopy(first.optim.state_dict()))
    train(model, second, range(2, 4))
    assert_close(outcome(model, second), outcome(reference, unbroken))


@case()
def test_a_shard_and_a_whole_state_are_not_mixed_up():
    model = ddp()
    optimizer = ours(model.parameters(), optim.Adam)
    train(model, optimizer, range(1))
    shards = [None] * 3
    torch.distributed.all_gather_object(shards, optimizer.optim.state_dict())
    neighbour = (distopt.rank() + 1) % 3
    with pytest.raises(ValueError, match=f"this state dict is the shard of rank {neighbour} of 3"):
        optimizer.optim.load_state_dict(shards[neighbour])
    with pytest.raises(ValueError, match="this state dict is no shard"):
        optimizer.optim.load_state_dict(whole_state(optimizer))
    with pytest.raises(ValueError, match="Load it with optimizer.optim.load_state_dict"):
        optimizer.load_state_dict(shards[distopt.rank()])


@case()
def test_a_dict_that_does_not_fit_changes_nothing():
    model = ddp()
    optimizer = ours(model.parameters(), optim.Adam)
    train(model, optimizer, range(1))
    before = whole_state(optimizer)
    erased, reshaped = copy.deepcopy(before), copy.deepcopy(before)
    theirs(model.parameters(), optim.Adam).load_state_dict(erased)
    reshaped["state"][1]["exp_avg"] = torch.zeros(2)
    for saved, message in [
        (None, "load the file on every rank"),
        (erased, "erases the other ranks' parts"),
        (reshaped, r"has the shape \(2,\)"),
        (optim.Adam(net().up.parameters()).state_dict(), r"groups have \[2\] parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_close(whole_state(optimizer)["state"], before["state"])


@case()
def test_a_scheduler_still_sets_the_rate_after_a_load():
    results = []
    for build in (ours, plain):
        model = ddp()
        optimizer = build(model.parameters(), optim.SGD, lr=0.1, momentum=0.9)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(model, optimizer, [step])
            optimizer.load_state_dict(whole_state(optimizer))
            scheduler.step()
        results.append(outcome(model, optimizer))
    assert_close(*results)
