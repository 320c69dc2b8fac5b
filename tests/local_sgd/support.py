"""Every rank's training in one process, written from the papers."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import StepLR

import distopt
from distopt import DiLoCoAverager, PeriodicModelAverager
from tests.zero.support import SMALL_BUCKETS, Net, batch, sgd

#: A few dozen elements, so that most parameters are cut.
SMALL = 200 / 2**20
TEAMS = ((0, 1), (2, 3))
AVERAGERS = {
    "periodic": PeriodicModelAverager,
    "diloco": DiLoCoAverager,
    "diloco_bf16": functools.partial(DiLoCoAverager, wire_dtype=torch.bfloat16),
}


def build(dtype=torch.float64):
    torch.manual_seed(0)
    return Net().to(distopt.device(), dtype)


def all_used(dtype=torch.float64):
    model = build(dtype)
    del model.unused
    return model


def in_three_groups(model):
    params = list(model.parameters())
    groups = [{"params": params[i::3]} for i in range(3)]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def job(name, make_optimizer, **options):
    model = all_used()
    model, optimizer = distopt.post_local_sgd(
        model, make_optimizer(model), warmup_steps=1, period=4, averager=AVERAGERS[name], **options
    )
    return {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 2, 0.8)}


@functools.cache
def subgroup(ranks=TEAMS):
    return dist.new_subgroups_by_enumeration([list(each) for each in ranks])[0]


def in_team(model, make_optimizer=sgd, **options):
    options = {"process_group": subgroup(), "bucket_mb": SMALL_BUCKETS, **options}
    return distopt.ZeroOptimizer(model, make_optimizer(model), **options)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        model(batch(step, distopt.rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def trained_weights(model):
    return [param for param in model.parameters() if param.requires_grad]


class Simulation:
    """One model for each team: a list of ranks that average their gradients."""

    def __init__(self, model, make_optimizer, teams):
        self.teams = teams
        self.models = [copy.deepcopy(model) for _ in teams]
        self.optimizers = [make_optimizer(each) for each in self.models]
        self.mine = next(
            model for model, team in zip(self.models, teams, strict=True) if distopt.rank() in team
        )

    def step(self, step, *, together=False):
        everyone = [rank for team in self.teams for rank in team]
        for model, optimizer, team in zip(self.models, self.optimizers, self.teams, strict=True):
            ranks = everyone if together else team
            (sum(model(batch(step, rank)) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def means(self):
        by_weight = zip(*map(trained_weights, self.models), strict=True)
        return [torch.stack(copies).mean(0).detach() for copies in by_weight]

    @torch.no_grad()
    def set_all(self, values):
        for model in self.models:
            for weight, value in zip(trained_weights(model), values, strict=True):
                weight.copy_(value)

    def periodic(self, steps, period, warmup=0):
        for step in range(steps):
            self.step(step, together=step < warmup)
            if step >= warmup and (step - warmup) % period == 0:
                self.set_all(self.means())
        return self.mine

    def diloco(self, steps, period, warmup=0):
        for step in range(warmup):
            self.step(step, together=True)
        anchors = [nn.Parameter(mean) for mean in self.means()]
        outer = torch.optim.SGD(anchors, lr=0.7, momentum=0.9, nesterov=True)
        for done, step in enumerate(range(warmup, steps), start=1):
            self.step(step)
            if done % period == 0:
                for anchor, mean in zip(anchors, self.means(), strict=True):
                    anchor.grad = anchor.detach() - mean
                outer.step()
                self.set_all(anchors)
        return self.mine


def alone():
    return [[rank] for rank in range(distopt.world_size())]


def assert_same_model(actual, expected, **tolerance):
    actual, expected = (getattr(each, "module", each).state_dict() for each in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), check_device=False, **tolerance)
