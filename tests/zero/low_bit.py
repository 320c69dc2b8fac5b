"""Training in few bits: on the ranks, and by hand in one process."""

import copy

import torch

import distopt
from tests.zero.support import SMALL_BUCKETS, Net, batch

LEAST = {"dtype": torch.bfloat16, "grad_dtype": torch.bfloat16, "master_bits": 24}


def adamw8(params, **options):
    return distopt.AdamW(params, lr=0.01, **{"state_bits": 8, **options})


def wrapped(make=adamw8, build=Net, **options):
    torch.manual_seed(0)
    model = build().to(distopt.device())
    options = {"bucket_mb": SMALL_BUCKETS, **options}
    return model, distopt.ZeroOptimizer(model, make(model.parameters()), **options)


def train(model, optimizer, steps=range(3)):
    """Every rank has the same batch. Over 2 or 4 ranks the mean is exact, and so is all else."""
    for step in steps:
        model(batch(step, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()


def in_24_bits(master):
    """The nearest number that has 16 bits of fraction and rounds to the same bf16 weight."""
    weight = master.bfloat16().float().view(torch.int32)
    steps = torch.floor((master.view(torch.int32) - weight) / 256 + 0.5).clamp(-127, 127)
    return (weight + 256 * steps.int()).view(torch.float32)


class ByHand:
    """A plain optimizer on fp32 masters, beside a model in ``dtype``."""

    def __init__(self, make=adamw8, *, dtype=None, grad_dtype=None, master_bits=32):
        torch.manual_seed(0)
        self.masters = Net().to(distopt.device())
        self.model = copy.deepcopy(self.masters).to(dtype or torch.float32)
        self.optimizer = make(self.masters.parameters())
        self._grad_dtype, self._master_bits = grad_dtype or torch.float32, master_bits
        self._pairs = list(zip(self.masters.parameters(), self.model.parameters(), strict=True))
        self._round()

    def train(self, steps=range(3)):
        for step in steps:
            self.model.zero_grad()
            self.model(batch(step, 0)).backward()
            for master, weight in self._pairs:
                master.grad = (
                    None if weight.grad is None else weight.grad.to(self._grad_dtype).float()
                )
            self.optimizer.step()
            self._round()

    @torch.no_grad()
    def _round(self):
        for master, weight in self._pairs:
            weight.copy_(master)
            if self._master_bits == 24 and master.requires_grad:
                master.copy_(in_24_bits(master))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_trained_alike(model, optimizer, by_hand):
    assert_equal(dict(model.state_dict()), dict(by_hand.model.state_dict()))
    saved = optimizer.state_dict()
    assert_equal(saved["state"], by_hand.optimizer.state_dict()["state"])
    masters = list(by_hand.masters.parameters())
    for number, master in saved.get("masters", {}).items():
        assert_equal(master, masters[number].detach())
