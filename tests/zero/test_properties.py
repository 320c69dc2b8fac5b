"""Drawn models, groups, bucket sizes and loops match one process. The seed is the test's name."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt
from distopt.zero.layout import ALIGNMENT_BYTES, Item, plan_buckets, shard_range
from tests import transports
from tests.ranks import Cases
from tests.zero.support import compare


class Leaf(nn.Module):
    def __init__(self, draw):
        super().__init__()
        shapes = [[draw.randint(1, 6) for _ in range(draw.randint(0, 3))] for _ in range(3)]
        tensors = [torch.randn(shape) for shape in shapes[: draw.randint(1, 3)]]
        turned = (t.transpose(0, -1) if draw.random() < 0.3 else t for t in tensors)
        self.params = nn.ParameterList(nn.Parameter(t, draw.random() < 0.8) for t in turned)

    def forward(self, x):
        for param in self.params:
            ramp = torch.arange(param.numel(), device=x.device).view(param.shape)
            x = x + torch.sin(param * x + ramp).mean()
        return x


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.gain = nn.Parameter(torch.ones(()))
        self.leaves = nn.ModuleList(Leaf(draw) for _ in range(draw.randint(1, 6)))
        for _ in range(draw.randint(0, 2)):
            draw.choice(self.leaves).params.append(draw.choice(self.leaves).params[0])

    def forward(self, path):
        """Each path uses its own leaves, in its own order, some twice and some checkpointed."""
        draw = random.Random(path)
        x = self.gain * draw.random()
        for leaf in draw.choices(self.leaves, k=draw.randint(0, 5)):
            how = draw.choice([None, None, True, False])
            x = leaf(x) if how is None else checkpoint(leaf, x, use_reentrant=how)
        return (x - 1).square()


def drawn_optimizer(seed, model):
    draw = random.Random(seed)
    groups = [{"params": [], "lr": draw.uniform(0.001, 0.05)} for _ in range(draw.randint(1, 3))]
    for param in model.parameters():
        if param is model.gain or draw.random() < 0.9:
            draw.choice(groups)["params"].append(param)
    kind = draw.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
    return kind(groups, weight_decay=0.1)


def drawn_loop(seed, side):
    draw, norms = random.Random(seed), []
    for step in range(4):
        if draw.random() < 0.3:
            param = draw.choice(list(side.model.leaves.parameters()))
            param.requires_grad_(not param.requires_grad)
        for micro in range(draw.randint(1, 3)):
            quiet, same_path = draw.random() < 0.4, draw.random() < 0.3
            paths = {rank: f"{seed} {step} {micro} {same_path or rank}" for rank in side.ranks}
            with side.optimizer.no_sync() if quiet and side.is_zero else contextlib.nullcontext():
                side.mean(lambda rank, paths=paths: side.model(paths[rank])).backward()
        if draw.random() < 0.5 and not quiet:
            norms.append(nn.utils.clip_grad_norm_(side.model.parameters(), 0.5))
        side.optimizer.step()
        if draw.random() < 0.9:
            draw.choice([side.model, side.optimizer]).zero_grad(draw.random() < 0.7)
    return norms


def check_drawn(seed):
    seed = f"{seed} of {distopt.world_size()}"
    draw = random.Random(seed)
    with transports.using(draw.choice(transports.NAMES)):
        compare(
            lambda side: drawn_loop(f"loop {seed}", side),
            lambda: Drawn(f"model {seed}"),
            lambda model: drawn_optimizer(f"optimizer {seed}", model),
            stage=draw.randint(0, 3),
            offload=draw.random() < 0.3,
            bucket_mb=2 ** draw.uniform(-18, -8),
        )


test_on_one_rank = Cases(1)(seed=range(10))(check_drawn)
test_on_two_ranks = pytest.mark.slow(Cases(2)(seed=range(30))(check_drawn))
test_on_three_ranks = pytest.mark.slow(Cases(3)(seed=range(20))(check_drawn))
test_on_five_ranks = pytest.mark.slow(Cases(5)(seed=range(10))(check_drawn))


@pytest.mark.parametrize("seed", range(30))
def test_the_layout(seed):
    draw = random.Random(seed)
    widths = [draw.choice([1, 2, 4, 8]) for _ in range(draw.randint(1, 40))]
    items = [Item(draw.randint(0, 300), width, max(width, 4), width) for width in widths]
    world_size = draw.randint(1, 9)
    plans = plan_buckets(items, world_size, draw.randint(1, 4000))
    assert sorted(position for plan in plans for position in plan.offsets) == [*range(len(items))]
    for plan in plans:
        (width,) = {widths[position] for position in plan.offsets}
        shards = [shard_range(plan.length, world_size, rank) for rank in range(world_size)]
        assert [element for shard in shards for element in shard] == [*range(plan.length)]
        assert len(set(map(len, shards))) == 1
        starts = [*plan.offsets.values(), *(shard.start for shard in shards)]
        assert all(start * width % ALIGNMENT_BYTES == 0 for start in starts)
        used = [start + i for p, start in plan.offsets.items() for i in range(items[p].numel)]
        assert len(set(used)) == len(used)
        assert all(element < plan.length for element in used)
