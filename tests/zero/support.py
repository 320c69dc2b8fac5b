"""A small model, and the same training twice: on the ranks, and in one plain process."""

import copy

import torch
from torch import nn

import distopt

STAGES = [0, 1, 2, 3]
WIDTH = 7
#: A few hundred bytes, so that even this model has many buckets.
SMALL_BUCKETS = 400 / 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 13)
        self.down = nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Odd shapes, a tied head, a frozen and an unused layer. Returns its loss."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[1].up.requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.head = nn.Linear(WIDTH, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, call=lambda block, x: block(x)):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = call(block, x)
        logits = self.head(x)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return nn.functional.cross_entropy(wide, (3 * tokens + 1) % 11)


def batch(step, rank, rows=5):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(11, (rows,), generator=generator).to(distopt.device())


def sgd(model):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


class Side:
    """One of the two trainings. A loop is written once, against this.

    Attributes:
        ranks: Those whose batches this side runs: its own, or all of them.
    """

    def __init__(self, model, optimizer, inner, ranks):
        self.model, self.optimizer, self.inner, self.ranks = model, optimizer, inner, ranks
        self.is_zero = optimizer is not inner

    def mean(self, loss_of_rank):
        return sum(loss_of_rank(rank) for rank in self.ranks) / len(self.ranks)

    def loss(self, step, **options):
        return self.mean(lambda rank: self.model(batch(step, rank), **options))

    def finish_step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=range(3), **options):
        for step in steps:
            self.loss(step, **options).backward()
            self.finish_step()


def both(build=Net, optimizer=sgd, *, precision=torch.float64, **options):
    """The wrapped side and the plain one. In float64, they must agree to about seven digits."""
    torch.manual_seed(0)
    plain = build().to(distopt.device(), precision)
    model = copy.deepcopy(plain)
    inner, plain_optimizer = optimizer(model), optimizer(plain)
    wrapper = distopt.ZeroOptimizer(model, inner, **{"bucket_mb": SMALL_BUCKETS, **options})
    return (
        Side(model, wrapper, inner, [distopt.rank()]),
        Side(plain, plain_optimizer, plain_optimizer, list(range(distopt.world_size()))),
    )


def assert_close(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerance)


def assert_same_weights(zero, plain):
    assert_close(dict(zero.model.state_dict()), dict(plain.model.state_dict()))


def assert_same(zero, plain):
    """The weights, and the optimizer's state with its step counts."""
    assert_same_weights(zero, plain)
    assert_close(state_of(zero), state_of(plain))


def state_of(side):
    """In torch, looking a parameter up leaves an empty entry."""
    return {key: each for key, each in side.optimizer.state_dict()["state"].items() if each != {}}


def compare(loop, build=Net, optimizer=sgd, **options):
    """Run ``loop(side)`` on both sides. What it returns must agree too."""
    zero, plain = both(build, optimizer, **options)
    assert_close(loop(zero), loop(plain))
    assert_same(zero, plain)
    return zero, plain
