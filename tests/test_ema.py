"""``distopt.EMA`` against an average kept by hand, in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import Cases
from tests.zero import low_bit
from tests.zero.support import STAGES, Net, adamw, assert_close, assert_same, both

pytestmark = pytest.mark.slow

case = Cases(world_size=3)
DECAY = 0.8


def by_hand(plain, steps):
    """Trains the plain side, and returns a model with the averages."""
    averaged = copy.deepcopy(plain.model)
    for step in steps:
        plain.train([step])
        for average, param in zip(averaged.parameters(), plain.model.parameters(), strict=True):
            average.data = DECAY * average.data + (1 - DECAY) * param.data
    return averaged


def train(side, ema, steps):
    for step in steps:
        side.train([step])
        ema.update()


def weights_of(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


@case(stage=STAGES, offload=[False, True])
def test_it_is_the_average_of_one_process_and_training_goes_on(stage, offload):
    zero, plain = both(stage=stage, offload="all" if offload and stage == 3 else offload)
    ema, expected = distopt.EMA(zero.optimizer, DECAY), by_hand(plain, range(3))
    train(zero, ema, range(3))
    with ema.swapped():
        assert_close(weights_of(zero.model), weights_of(expected))
        assert_close(
            zero.model(torch.arange(4, device=distopt.device())),
            expected(torch.arange(4, device=distopt.device())),
        )
    zero.train([3])
    plain.train([3])
    assert_same(zero, plain)


@case(stage=[1, 3])
def test_it_is_sharded_and_an_update_sends_nothing(stage):
    zero, _ = both(stage=stage)
    ema = distopt.EMA(zero.optimizer, DECAY)
    zero.train()
    before = zero.optimizer.traffic()
    if distopt.rank() == 0:
        ema.update()
    assert zero.optimizer.traffic() == before
    held = torch.tensor(sum(len(each.values) for each in ema._averages.values()))
    torch.distributed.all_reduce(held := held.to(distopt.device()))
    assert held == sum(p.numel() for p in Net().parameters() if p.requires_grad)


@case(stage=[0, 2, 3], master_bits=[24, 32])
def test_it_follows_the_masters_which_come_back_bit_for_bit(stage, master_bits):
    model, optimizer = low_bit.wrapped(stage=stage, dtype=torch.bfloat16, master_bits=master_bits)
    ema, before = distopt.EMA(optimizer, 0.5), optimizer.state_dict()["masters"]
    low_bit.train(model, optimizer, [0])
    ema.update()
    after, weights = optimizer.state_dict()["masters"], weights_of(model)
    expected = {number: (before[number] + after[number]) / 2 for number in after}
    assert_close(ema.state_dict()["averages"], expected, rtol=1e-6, atol=1e-8)
    with pytest.raises(KeyError), ema.swapped():
        assert not torch.equal(model.state_dict()["head.bias"], weights["head.bias"])
        raise KeyError
    low_bit.assert_equal(optimizer.state_dict()["masters"], after)
    low_bit.assert_equal(weights_of(model), weights)
    assert_close(ema.state_dict()["averages"], expected, rtol=1e-6, atol=1e-8)


@case()
def test_it_is_built_after_wrapping_and_can_be_read_after_unwrapping():
    zero, plain = both(stage=3)
    ema = distopt.EMA(zero.optimizer, DECAY)
    train(zero, ema, range(2))
    expected = dict(enumerate(each.data for each in by_hand(plain, range(2)).parameters()))
    zero.optimizer.unwrap()
    found = ema.state_dict()["averages"]
    assert_close(found, {number: expected[number] for number in found})
    # Wrapping replaces each rank's weights, from which an earlier average would have started.
    early = distopt.EMA(plain.optimizer, DECAY)
    wrapper = distopt.ZeroOptimizer(plain.model, plain.optimizer)
    for each in (ema, early):
        with pytest.raises(RuntimeError, match="Build it after wrapping"):
            each.update()
    distopt.EMA(wrapper, DECAY).load_state_dict(ema.state_dict())


@case(stage=[1, 3])
def test_a_layer_that_is_unfrozen_later_joins_in(stage):
    zero, plain = both(stage=stage)
    ema = distopt.EMA(zero.optimizer, DECAY)
    for side in (zero, plain):
        side.model.blocks[1].up.requires_grad_(True)
    train(zero, ema, range(3))
    plain.train([0])
    expected = by_hand(plain, [1, 2]).blocks[1].up.weight
    with ema.swapped():
        assert_close(zero.model.state_dict()["blocks.1.up.weight"], expected.data)


def save(folder):
    zero, _ = both(optimizer=adamw, stage=3)
    ema = distopt.EMA(zero.optimizer, DECAY)
    train(zero, ema, range(2))
    distopt.save(folder, {"model": zero.model, "optimizer": zero.optimizer, "ema": ema})
    return ema.state_dict()


def load(folder, expected):
    for stage in (0, 2):
        zero, _ = both(optimizer=adamw, stage=stage)
        ema, other = (distopt.EMA(zero.optimizer, 0.1) for _ in range(2))
        distopt.load(folder, {"model": zero.model, "ema": ema})
        other.load_state_dict(expected)
        for each in (ema, other):
            low_bit.assert_equal(each.state_dict(), expected)


def test_it_is_saved_in_shards_and_loads_on_any_ranks(tmp_path):
    expected, _ = distopt.launch(save, tmp_path, world_size=2, device="cpu")
    distopt.launch(load, tmp_path, expected, world_size=3, device="cpu")

    model = Net().double()
    ema = distopt.EMA(torch.optim.SGD([*model.parameters()][::-1]), 0.1)
    distopt.load(tmp_path, {"model": model, "ema": ema})
    with ema.swapped():
        for number, average in expected["averages"].items():
            assert torch.equal([*model.parameters()][number], average)

    small = distopt.EMA(torch.optim.SGD(nn.Linear(2, 2).parameters()), 0.1)
    with pytest.raises(ValueError, match="fits no parameter"):
        distopt.load(tmp_path, {"ema": small})
    assert small.decay == 0.1


def test_a_plain_optimizer_with_any_strides_and_16_bits():
    model = nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    ema = distopt.EMA(torch.optim.SGD(model.parameters()), 0.999)
    before = model.weight.detach().float()
    model.weight.data.add_(1)
    ema.update()
    expected = before + 0.001 * (model.weight.detach().float() - before)
    assert_close(ema.state_dict()["averages"][0], expected)


def test_what_would_be_lost_inside_the_block_is_refused(tmp_path):
    for side in both():
        optimizer, ema = side.optimizer, distopt.EMA(side.optimizer, DECAY)
        train(side, ema, [0])
        things, saved = {"model": side.model, "optimizer": optimizer}, optimizer.state_dict()
        distopt.save(tmp_path, things)
        calls = [optimizer.step, optimizer.state_dict, partial(optimizer.load_state_dict, saved)]
        calls += [partial(each, tmp_path, things) for each in (distopt.save, distopt.load)]
        if side.is_zero:
            calls += [optimizer.unwrap, partial(distopt.ZeroOptimizer, side.model, optimizer)]
        before = weights_of(side.model)
        with ema.swapped():
            for call in (*calls, ema.update, ema.swapped().__enter__):
                with pytest.raises((RuntimeError, ValueError), match="Call it after the block"):
                    call()
            distopt.save(tmp_path / "averaged", {"model": side.model})
        low_bit.assert_equal(weights_of(side.model), before)
        low_bit.assert_equal(optimizer.state_dict()["state"], saved["state"])
        train(side, ema, [1])


@pytest.mark.parametrize("decay", [-0.1, 1.5, "0.9", True, float("nan")])
def test_a_wrong_decay_is_refused(decay):
    with pytest.raises(ValueError, match="from 0 to 1"):
        distopt.EMA(torch.optim.SGD(nn.Linear(1, 1).parameters()), decay)
    with pytest.raises(TypeError, match="Pass the optimizer"):
        distopt.EMA(nn.Linear(1, 1), 0.9)
