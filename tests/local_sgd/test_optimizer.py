import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR

import distopt
from distopt import PeriodicModelAverager, post_local_sgd
from distopt import PostLocalSGDOptimizer as Wrapper
from tests.hooks.support import assert_same_on_all_ranks
from tests.local_sgd.support import (
    AVERAGERS,
    Simulation,
    all_used,
    alone,
    assert_same_model,
    build,
    in_three_groups,
    job,
    train,
)
from tests.ranks import Cases
from tests.zero.support import adamw, batch, sgd

case = Cases(world_size=4)
slow = pytest.mark.slow


@slow
@case(name=["periodic", "diloco"], size=[1, 2])
def test_post_local_sgd_matches_a_simulation(name, size):
    model = all_used()
    simulation = Simulation(model, sgd, alone() if size == 1 else [[0, 1], [2, 3]])
    expected = getattr(simulation, name)(steps=10, period=3, warmup=2)
    model.head.bias.data += distopt.rank()  # rank 0's weights count
    model, optimizer = post_local_sgd(
        model, sgd(model), warmup_steps=2, period=3, subgroup_size=size, averager=AVERAGERS[name]
    )
    train(model, optimizer, range(10))
    assert_same_model(model, expected)


@slow
@case()
def test_a_moving_average_can_copy_the_model():
    model = all_used()
    model, optimizer = post_local_sgd(model, sgd(model), warmup_steps=1, period=2)
    moving = torch.optim.swa_utils.AveragedModel(model)
    train(model, optimizer, range(3))
    moving.update_parameters(model)
    assert_same_model(moving.module.module, model.module)


@slow
@case()
def test_with_the_world_as_its_subgroup_it_is_ddp():
    model, plain = all_used(), all_used()
    model, optimizer = post_local_sgd(
        model, in_three_groups(model), warmup_steps=3, period=2, subgroup_size=4
    )
    ddp, plain_optimizer = DistributedDataParallel(plain), in_three_groups(plain)
    schedulers = [OneCycleLR(each, [0.01, 0.02, 0.03], 9) for each in (optimizer, plain_optimizer)]
    for step in range(8):
        train(model, optimizer, [step], schedulers[0])
        train(ddp, plain_optimizer, [step], schedulers[1])
        assert_same_model(model, plain)


@slow
@case(no_sync=[False, True])
def test_accumulation_does_not_move_the_switch(no_sync):
    model = all_used()
    expected = Simulation(model, sgd, alone()).periodic(steps=6, period=2, warmup=3)
    model, optimizer = post_local_sgd(model, sgd(model), warmup_steps=3, period=2)
    for step in range(6):
        with model.no_sync() if no_sync else contextlib.nullcontext():
            (model(batch(step, distopt.rank())) / 2).backward()
        (model(batch(step, distopt.rank())) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_model(model, expected)


@slow
@case()
def test_after_the_warmup_buffers_are_averaged_and_not_broadcast():
    norm = nn.BatchNorm1d(1, momentum=0.5).to(distopt.device())
    model, optimizer = post_local_sgd(norm, sgd(norm), warmup_steps=2, period=2)
    seen, rank = [], distopt.rank()
    for _ in range(4):
        model(torch.full((2, 1), 8.0 * rank, device=distopt.device())).sum().backward()
        optimizer.step()
        seen.append(norm.running_mean.item())
    assert seen == [4 * rank, 4 * rank, 9, 4.5 + 4 * rank]


@slow
@case()
def test_another_ranks_diloco_state_is_refused_and_nothing_changes():
    model, optimizer, _ = job("diloco", adamw).values()
    train(model, optimizer, range(3))
    saved = [None] * 4
    dist.all_gather_object(saved, optimizer.state_dict())
    train(model, optimizer, [3])
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=f"can't be loaded on rank {distopt.rank()} of 4"):
        optimizer.load_state_dict(saved[distopt.rank() - 1])
    with pytest.raises(ValueError, match="different number of parameter groups"):
        optimizer.load_state_dict(saved[distopt.rank()] | {"param_groups": []})
    assert optimizer.averager.step == 4
    after = optimizer.state_dict()["state"]
    torch.testing.assert_close(after.pop("outer")["states"], before.pop("outer")["states"])
    torch.testing.assert_close(after, before)
    del saved[0]["state"]["outer"]
    with pytest.warns(UserWarning, match="no outer momentum"):
        optimizer.load_state_dict(saved[0])
    train(model, optimizer, [3, 4])
    assert_same_on_all_ranks(model.module.head.bias)


@slow
@case(name=["periodic", "diloco"], unscale_first=[False, True], skipped=[2, 3, 4])
def test_a_step_that_a_scaler_skips_on_one_rank_still_counts(name, unscale_first, skipped):
    def run(scaler):
        model = all_used(torch.float32)
        model, optimizer = post_local_sgd(
            model, sgd(model), warmup_steps=1, period=3, averager=AVERAGERS[name]
        )
        for step in range(7):
            overflows = step == skipped and distopt.rank() == 1
            loss = model(batch(step, distopt.rank()))
            scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            if overflows and not scaler.is_enabled():
                optimizer.zero_grad()  # a step without gradients changes nothing
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model

    scaler = torch.amp.GradScaler(distopt.device().type, init_scale=1024.0)
    assert_same_model(run(scaler), run(torch.amp.GradScaler(enabled=False)))
    assert scaler.get_scale() == (512 if distopt.rank() == 1 else 1024)


@slow
@case()
def test_a_rank_that_leaves_out_a_step_by_hand_averages_one_batch_later():
    model = all_used()
    model, optimizer = post_local_sgd(model, sgd(model), warmup_steps=2, period=3)
    for step in range(7 if distopt.rank() == 1 else 6):
        model(batch(step, distopt.rank())).backward()
        if (step, distopt.rank()) != (3, 1):
            optimizer.step()
        optimizer.zero_grad()
    assert_same_on_all_ranks(model.module.head.bias)


@slow
@case()
def test_post_local_sgd_refuses_on_every_rank_and_leaves_the_model_usable():
    model, rank = all_used(), distopt.rank()
    other = all_used()
    zero = distopt.ZeroOptimizer(other, sgd(other))
    good = {"model": model, "optimizer": sgd(model), "warmup_steps": 0, "period": 2}
    for wrong, message in [
        ({"period": 0}, "period is 0"),
        ({"subgroup_size": 3}, "doesn't divide 4 ranks"),
        ({"subgroup_size": 2}, "subgroup_size is 1 on ranks 0, 2, 3"),
        ({"warmup_steps": 1}, "warmup_steps is 0 on ranks 0, 2, 3"),
        ({"optimizer": zero}, "Give it a subgroup"),
        ({"optimizer": sgd(all_used())}, "none of the model's parameters"),
        ({"optimizer": torch.optim.SGD}, "Pass a built optimizer"),
        ({"averager": PeriodicModelAverager(2)}, "Pass its class"),
        ({"model": DistributedDataParallel(all_used())}, "Pass model.module"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            post_local_sgd(**good | (wrong if rank == 1 else {}))
    train(*post_local_sgd(**good), range(3))
    assert_same_on_all_ranks(model.head.bias)


@slow
@case()
def test_a_second_optimizer_is_warned_of_and_can_have_its_own_averager():
    model = all_used()
    expected = Simulation(model, sgd, alone()).periodic(steps=5, period=2, warmup=1)
    rest = sgd(nn.ModuleList([model.embedding, model.head]))
    with pytest.warns(UserWarning, match="embedding.weight is trainable but not in the optimizer"):
        model, optimizer = post_local_sgd(model, sgd(model.blocks), warmup_steps=1, period=2)
    rest = Wrapper(rest, PeriodicModelAverager(2, warmup_steps=1))
    for step in range(5):
        train(model, optimizer, [step])
        rest.step()
        rest.zero_grad()
    assert_same_model(model, expected)


@slow
def test_a_rank_that_stops_early_makes_the_other_raise():
    def run():
        model = build()
        train(model, Wrapper(sgd(model), PeriodicModelAverager(2)), range(2 + distopt.rank()))

    with pytest.raises(distopt.WorkerError, match="at the averaging of weights"):
        distopt.launch(run, world_size=2)


def test_closures_reach_the_optimizer_inside():
    def fit(wrap):
        model = build()
        optimizer = wrap(torch.optim.LBFGS(model.head.parameters(), max_iter=3))

        def closure():
            optimizer.zero_grad()
            loss = model(batch(0, 0))
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)], model.head.weight

    wrapped = fit(lambda inner: Wrapper(inner, PeriodicModelAverager(2)))
    torch.testing.assert_close(wrapped, fit(lambda inner: inner))


def test_it_is_a_whole_optimizer():
    model, calls = build(), []
    inner = torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9)
    optimizer = Wrapper(inner, PeriodicModelAverager(2))
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{name}_{when}_hook")
            register(lambda *_, call=f"{when} {name}": calls.append(call))
    optimizer.add_param_group({"params": model.blocks.parameters()})
    train(model, optimizer, [0])
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert calls == [
        f"{w} {n}" for n in ("step", "state_dict", "load_state_dict") for w in ("pre", "post")
    ]
    assert saved["step"] == 1
    assert optimizer.param_groups is inner.param_groups and len(inner.param_groups) == 2
    assert optimizer.state is inner.state and optimizer.defaults["momentum"] == 0.9
    with pytest.warns(UserWarning, match="no step counter"):
        optimizer.load_state_dict(inner.state_dict())
    assert optimizer.averager.step == 0
    with pytest.raises(TypeError, match="Save its state_dict"):
        copy.deepcopy(optimizer)
    with pytest.raises(TypeError, match="has an averager already"):
        Wrapper(optimizer, PeriodicModelAverager(2))
    with pytest.raises(TypeError, match="averager is 4"):
        Wrapper(inner, 4)
