"""Optimizers with the habits of those that people install."""

import torch
from torch.optim import Optimizer


class Averaged(Optimizer):
    """Schedule-free: it trains at one point, and is evaluated at another that its state gives."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "training": True, "count": 0})

    @torch.no_grad()
    def step(self):
        self.train()
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                if param.grad is not None:
                    fast = self.state[param].setdefault("fast", param.detach().clone())
                    param.lerp_(fast, 1 / group["count"]).sub_(param.grad, alpha=0.01)
                    fast.sub_(param.grad, alpha=group["lr"])

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, training, weight):
        for group in self.param_groups:
            for param in group["params"] if group["training"] != training else ():
                if "fast" in self.state[param]:
                    param.lerp_(self.state[param]["fast"], weight)
            group["training"] = training


class Normalised(Optimizer):
    """Takes each gradient for granted, and divides by a size, as the reference Muon does."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                momentum.lerp_(param.grad, 0.1)
                aspect = max(1, param.size(0) / param.size(-1))
                param.sub_(momentum / momentum.abs().max(), alpha=group["lr"] * aspect)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            param.add_(torch.randn_like(param), alpha=0.01)


def used(model):
    return [p for name, p in model.named_parameters() if p.requires_grad and "unused" not in name]
