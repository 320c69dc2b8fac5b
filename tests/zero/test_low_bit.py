"""8-bit state, 24-bit masters, bf16 gradients and offloaded weights, under ZeRO."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import Cases
from tests.zero.low_bit import (
    LEAST,
    ByHand,
    adamw8,
    assert_equal,
    assert_trained_alike,
    train,
    wrapped,
)
from tests.zero.support import STAGES, Net, assert_close, batch, both, sgd

case, on_three = Cases(world_size=2), Cases(world_size=3)
BF16 = torch.bfloat16


def fused8(params):
    return adamw8(params, fused=True, amsgrad=True)


def sgd8(params):
    return distopt.SGD(params, lr=0.05, momentum=0.9, state_bits=8)


def two_groups(params):
    first, *rest = params
    return adamw8([{"params": [first], "state_bits": 32}, {"params": rest}], foreach=False)


class Subclass(distopt.AdamW):
    pass


def stepped_whole(params):
    return Subclass(params, lr=0.01, state_bits=8)


def torchs(params):
    return torch.optim.AdamW(params, lr=0.01, foreach=True)


def adafactor(params):
    return torch.optim.Adafactor(params)


# The optimizer, the formats, the stage and the offload. Each pair of choices comes about once.
ROWS = [
    (adamw8, {}, 0, False),
    (adamw8, LEAST, 1, True),
    (adamw8, {"dtype": BF16}, 2, False),
    (adamw8, LEAST, 3, "all"),
    (fused8, LEAST, 0, False),
    (fused8, {"dtype": BF16, "grad_dtype": BF16}, 1, False),
    (fused8, LEAST, 2, False),
    (fused8, LEAST, 3, False),
    (fused8, {"dtype": BF16}, 3, "all"),
    (fused8, {"dtype": BF16, "grad_dtype": BF16}, 2, True),
    (sgd8, {"grad_dtype": BF16}, 1, False),
    (sgd8, {"dtype": BF16, "master_bits": 24}, 3, True),
    (sgd8, {}, 3, "all"),
    (two_groups, LEAST, 2, False),
    (stepped_whole, {"dtype": BF16, "grad_dtype": BF16}, 2, False),
    (torchs, {"dtype": BF16, "grad_dtype": BF16}, 0, True),
    (torchs, {"grad_dtype": BF16}, 3, "all"),
    (adafactor, {"grad_dtype": BF16}, 0, False),
]


@case(row=range(len(ROWS)))
def test_the_bits_are_those_of_one_process(row):
    make, formats, stage, offload = ROWS[row]
    # An offloaded step runs on the host, whose last bits are not those of a GPU.
    offload = offload if distopt.device().type == "cpu" else False
    model, optimizer = wrapped(make, stage=stage, offload=offload, **formats)
    by_hand = ByHand(make, **formats)
    train(model, optimizer)
    by_hand.train()
    assert_trained_alike(model, optimizer, by_hand)

    saved = optimizer.state_dict()
    weights = model.state_dict()
    model, optimizer = wrapped(make, stage=3 - stage, **formats)
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(3, 5))
    by_hand.train(range(3, 5))
    assert_trained_alike(model, optimizer, by_hand)
    plain = optimizer.unwrap()
    trained = {name: each for name, each in plain.named_parameters() if each.requires_grad}
    assert_equal(trained, {name: by_hand.masters.get_parameter(name) for name in trained})


@case(stage=[1, 3])
def test_lamb_steps_masters_of_24_bits(stage):
    model, optimizer = wrapped(distopt.Lamb, stage=stage, **LEAST)
    by_hand = ByHand(distopt.Lamb, **LEAST)
    train(model, optimizer, [0])
    by_hand.train([0])
    masters = list(by_hand.masters.parameters())
    for number, master in optimizer.state_dict()["masters"].items():
        assert_close(master, masters[number].detach(), rtol=2**-15, atol=1e-8)


@pytest.mark.slow
@on_three(stage=STAGES, offload=[False, True])
def test_bf16_gradients_are_the_fp32_mean_rounded_once(stage, offload):
    options = {"precision": torch.float32, "stage": stage, "offload": offload}
    zero, plain = both(
        Net, lambda m: torch.optim.SGD(m.parameters(), 1.0), grad_dtype=BF16, **options
    )
    before = copy.deepcopy(plain.model.state_dict())
    for side in (zero, plain):
        side.train([0])
    for name, weight in zero.model.state_dict().items():
        exact = before[name] - plain.model.state_dict()[name]
        assert_close(before[name] - weight.to(exact), exact, rtol=2**-8, atol=3e-7)


@pytest.mark.slow
@on_three(stage=STAGES, syncs=[False, True])
def test_bf16_gradients_accumulate_and_are_clipped(stage, syncs):
    zero, plain = both(Net, sgd, precision=torch.float32, stage=stage, grad_dtype=BF16)
    norms = []
    for side in (zero, plain):
        for step in range(3):
            if side.is_zero and not syncs and step < 2:
                with side.optimizer.no_sync():
                    side.loss(step).backward()
            else:
                side.loss(step).backward()
        norms.append(nn.utils.clip_grad_norm_(side.model.parameters(), 0.5))
        side.finish_step()
    assert norms[1] > 1
    assert_close(*norms, rtol=2**-8, atol=0)
    assert_close(dict(zero.model.state_dict()), dict(plain.model.state_dict()), rtol=0, atol=2e-4)


@case()
def test_a_grad_scaler_unscales_bf16_gradients():
    zero, plain = both(Net, sgd, precision=torch.float32, stage=2, grad_dtype=BF16)
    for side in (zero, plain):
        scaler = torch.amp.GradScaler(distopt.device().type)
        for step, factor in enumerate([torch.inf, 1]):
            scaler.scale(side.loss(step) * factor).backward()
            scaler.step(side.optimizer)
            scaler.update()
            side.optimizer.zero_grad()
    assert_close(dict(zero.model.state_dict()), dict(plain.model.state_dict()), rtol=0, atol=5e-4)


@case(stage=[1, 3], offload=[False, True])
def test_an_edited_weight_is_its_master_rounded_and_a_zero_stays_zero(stage, offload):
    offload = "all" if offload and stage == 3 else offload
    model, optimizer = wrapped(stage=stage, offload=offload, **LEAST)
    train(model, optimizer)
    with optimizer.gathered(), torch.no_grad():
        model.blocks[0].up.weight.zero_()
        model.blocks[2].down.weight.mul_(-3)
        edited = model.blocks[2].down.weight.clone()
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [3])
    plain = optimizer.unwrap()
    assert not plain.blocks[0].up.weight.any()
    assert_equal(plain.blocks[2].down.weight.bfloat16(), edited)


@case(stage=[2, 3])
def test_a_layer_that_is_unfrozen_later_gets_its_corrections(stage):
    model, optimizer = wrapped(stage=stage, offload="all" if stage == 3 else False, **LEAST)
    train(model, optimizer)
    before = model.state_dict()["blocks.1.up.weight"].float()
    model.blocks[1].up.requires_grad_(True)
    optimizer.param_groups[0]["lr"] = 1e-4
    train(model, optimizer, [3])
    moved = (optimizer.unwrap().blocks[1].up.weight - before).abs()
    # Adam's first step moves each element by the rate, which is less than bf16 would show.
    assert_close(moved, torch.full_like(moved, 1e-4), rtol=0, atol=1e-5)


@pytest.mark.slow
@on_three.pairs(stage=STAGES, formats=[0, 1, 2], offload=[False, True])
def test_memory_is_the_estimate(stage, formats, offload):
    options = [LEAST, {"dtype": BF16, "grad_dtype": BF16}, {"master_bits": 32}][formats]
    options = {**options, "offload": "all" if offload and stage == 3 else offload}

    def build():
        net = Net()
        del net.unused
        return net

    model, optimizer = wrapped(build=build, stage=stage, **options)
    train(model, optimizer, [0])
    size = {"world_size": 3, "stage": stage, "bucket_mb": 400 / 2**20, "state_bits": 8}
    expected = distopt.estimate_memory(build(), **size, **options)
    if distopt.rank() == 0:
        assert optimizer.memory() == expected
        assert (expected.weights == 0) == (options["offload"] == "all")


@pytest.mark.parametrize(
    ("options", "each"),
    [({}, 18), ({"grad_dtype": BF16}, 16), ({**LEAST, "state_bits": 8}, 7 + 6 / 32)],
)
def test_the_bytes_for_a_parameter(options, each):
    options = {"dtype": BF16, **options}
    model = nn.Linear(64, 64, bias=False, device="meta")
    memory = distopt.estimate_memory(model, world_size=1, stage=1, **options)
    assert memory.total - memory.buffers == each * 64 * 64
    memory = distopt.estimate_memory(model, world_size=4, stage=3, offload="all", **options)
    assert memory.offloaded == each * 64 * 64 / 4


@case(as_views=[False, True])
def test_beside_ddp(as_views):
    torch.manual_seed(0)
    model, by_hand = Net().to(distopt.device()), ByHand()
    optimizer = distopt.ZeroRedundancyOptimizer(
        model.parameters(), distopt.AdamW, parameters_as_bucket_view=as_views, lr=0.01, state_bits=8
    )
    train(model, optimizer)
    optimizer.optim.load_state_dict(copy.deepcopy(optimizer.optim.state_dict()))
    train(model, optimizer, [3])
    by_hand.train(range(4))
    assert_equal(dict(model.state_dict()), dict(by_hand.model.state_dict()))


@case(stage=[0, 2])
def test_the_state_can_be_reset(stage):
    model, optimizer = wrapped(stage=stage)
    by_hand = ByHand()
    train(model, optimizer)
    by_hand.train()
    for each, net in ((optimizer, model), (by_hand.optimizer, by_hand.masters)):
        state = each.state[net.blocks[0].up.weight]
        assert state["exp_avg_scales"].shape == (3,)
        state["exp_avg_codes"].zero_()
        state["exp_avg_sq_scales"].mul_(torch.tensor([1.0, 2.0, 4.0], device=distopt.device()))
    train(model, optimizer, [3])
    by_hand.train([3])
    assert_trained_alike(model, optimizer, by_hand)


@case()
def test_local_sgd_averages_all_24_bits():
    alone, _ = torch.distributed.new_subgroups(1)
    model, optimizer = wrapped(stage=1, process_group=alone, **LEAST)
    model(batch(0, distopt.rank())).backward()
    optimizer.step()
    mine = torch.cat([each.flatten() for each in optimizer.state_dict()["masters"].values()])
    distopt.PeriodicModelAverager(period=1).average_parameters(model.parameters())
    mean = mine.to(distopt.device()) / 2
    torch.distributed.all_reduce(mean)
    found = torch.cat([each.flatten() for each in optimizer.state_dict()["masters"].values()])
    assert_close(found, mean, rtol=2**-15, atol=0)


@case()
def test_an_8_bit_group_that_comes_too_late_is_refused():
    model, optimizer = wrapped(lambda params: distopt.AdamW([next(params)]), stage=2)
    with pytest.raises(ValueError, match="none had when the optimizer was wrapped"):
        optimizer.add_param_group({"params": model.blocks.parameters(), "state_bits": 8})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (torchs, LEAST, "torch.optim.adamw.AdamW can't step masters of 24 bits"),
        (adamw8, {"master_bits": 24}, "Pass dtype=torch.bfloat16"),
        (adamw8, {"master_bits": 24, "dtype": torch.float16}, "Pass dtype=torch.bfloat16"),
        (adamw8, {"master_bits": 16}, "Pass 32 or 24"),
        (adamw8, {"grad_dtype": torch.float16}, "small gradients would vanish"),
        (adamw8, {"offload": "all", "stage": 2}, "Pass stage=3"),
        (adamw8, {"offload": "weights"}, "Pass True or False"),
        (partial(adamw8, state_bits=4), {}, "takes 32 or 8"),
        (lambda params: distopt.Lamb([{"params": params, "state_bits": 8}]), {}, "Lamb takes 32"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrapped(make, **options)
