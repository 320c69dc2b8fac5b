"""Four ranks as two ZeRO subgroups of two."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt import DiLoCoAverager, HierarchicalModelAverager, PeriodicModelAverager
from distopt import PostLocalSGDOptimizer as Wrapper
from tests.local_sgd.support import (
    TEAMS,
    Simulation,
    assert_same_model,
    build,
    in_team,
    subgroup,
    train,
)
from tests.ranks import Cases
from tests.zero.support import STAGES, adamw, batch, sgd

pytestmark = pytest.mark.slow

case = Cases(world_size=4)
ACROSS = ((0, 2), (1, 3))


@case(stage=STAGES, name=["periodic", "diloco"], over=["world", "across"])
def test_it_matches_a_simulation(stage, name, over):
    model = build()
    expected = getattr(Simulation(model, adamw, TEAMS), name)(steps=5, period=2)
    kind = PeriodicModelAverager if name == "periodic" else DiLoCoAverager
    averager = kind(2, process_group=subgroup(ACROSS) if over == "across" else None)
    train(model, Wrapper(in_team(model, adamw, stage=stage), averager), range(5))
    assert_same_model(model, expected)


@case(stage=[1, 3])
def test_a_hierarchy_whose_first_level_is_the_subsubgroup(stage):
    model = build()
    expected = Simulation(model, sgd, TEAMS).periodic(steps=5, period=3)
    averager = HierarchicalModelAverager({1: 2, 3: 4})
    train(model, Wrapper(in_team(model, stage=stage), averager), range(5))
    assert_same_model(model, expected)


@case(stage=STAGES, offload=[False, True])
def test_the_masters_are_averaged(stage, offload):
    model = build(torch.float32)
    zero = in_team(model, stage=stage, dtype=torch.bfloat16, offload=offload)
    averager = PeriodicModelAverager(2)
    train(model, zero, range(2))
    before = [None] * 4
    dist.all_gather_object(before, zero.state_dict()["masters"])
    averager.average_now(model.parameters())
    expected = {key: (before[0][key] + before[2][key]) / 2 for key in before[0]}
    assert any(not torch.equal(before[0][key], before[2][key]) for key in expected)
    torch.testing.assert_close(zero.state_dict()["masters"], expected, rtol=0, atol=0)
    assert torch.equal(model.state_dict()["embedding.weight"].cpu(), expected[0].bfloat16())


@case(stage=[1, 2, 3])
def test_only_this_ranks_shard_crosses_between_subgroups(stage):
    model = torch.nn.Linear(64, 64, bias=False).to(distopt.device())
    zero, averager = in_team(model, stage=stage), PeriodicModelAverager(2)
    averager.average_parameters(zero.param_groups)
    assert averager.traffic().total == 64 * 64 * 4 / 2


@case(stage=STAGES)
def test_a_scaler_that_skips_in_one_subsubgroup(stage):
    def run(scaler):
        model = build(torch.float32)
        optimizer = Wrapper(in_team(model, stage=stage), PeriodicModelAverager(2))
        for step in range(4):
            overflow = torch.inf if (step, distopt.rank()) == (2, 3) else 1
            scaler.scale(overflow * model(batch(step, distopt.rank()))).backward()
            if step == 2 and distopt.rank() >= 2 and not scaler.is_enabled():
                optimizer.zero_grad()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model

    scaler = torch.amp.GradScaler(distopt.device().type, init_scale=64.0)
    assert_same_model(run(scaler), run(torch.amp.GradScaler(enabled=False)))


@case(views=[False, True])
def test_around_zero_beside_ddp(views):
    model = build()
    del model.unused
    expected = Simulation(model, adamw, TEAMS).periodic(steps=4, period=2)
    zero = distopt.ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, subgroup(), views, lr=0.01, weight_decay=0.1
    )
    ddp = DistributedDataParallel(model, process_group=subgroup())
    train(ddp, Wrapper(zero, PeriodicModelAverager(2)), range(4))
    assert_same_model(model, expected)


@case()
def test_shards_that_do_not_correspond_are_refused():
    model = build()
    zero = in_team(model, stage=2)
    crosswise = PeriodicModelAverager(2, process_group=subgroup(((0, 3), (1, 2))))
    with pytest.raises(ValueError, match="different shards of different ZeRO subgroups"):
        crosswise.average_parameters(zero.param_groups)
    model = build()
    zero = in_team(model, stage=distopt.rank() // 2)
    with pytest.raises(RuntimeError, match="wrap it in the same way"):
        PeriodicModelAverager(2).average_parameters(zero.param_groups)
