"""The time of ``DistributedOptimizer.step``, as a ratio to that of torch's class in the same run.

    python -m tests.benchmarks.rpc_step [--owners 2] [--rounds 200]

Each contender trains its own copy of one model. They take turns, step by step, in shuffled
order. Forward and backward are the same for all, so they are not timed.
"""

import argparse
import random
import statistics
import time

import torch
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

import distopt

WARM_UP = 10  # TorchScript compiles during the first steps
# For each owner: layers, and their width.
SIZES = {"small": (2, 32), "many tensors": (50, 32), "large": (4, 1024)}
OPTIMIZERS = {"SGD": (torch.optim.SGD, {"momentum": 0.9}), "AdamW": (torch.optim.AdamW, {})}


class EmptyCall:
    """The least that a step in Python can cost. torch's is TorchScript, and never enters Python."""

    def __init__(self, kind, rrefs, **options):
        self._owners = {rref.owner_name() for rref in rrefs}

    def step(self, context_id):
        torch.futures.wait_all([rpc.rpc_async(owner, int) for owner in self._owners])


# torch's class has no CUDA, and can't take fused=True.
CONTENDERS = {
    "torch's": (DistributedOptimizer, {}),
    "ours": (distopt.DistributedOptimizer, {}),
    "ours, fused=True": (distopt.DistributedOptimizer, {"fused": True}),
    "an empty call": (EmptyCall, {}),
}


class Layers(nn.ModuleList):
    def __init__(self, layers, width):
        super().__init__(nn.Linear(width, width) for _ in range(layers))

    def forward(self):
        """Side by side: a deep chain's gradients would shrink to denormals, which are slow."""
        return sum(layer(torch.randn(4, layer.in_features)).square().mean() for layer in self)


def time_in_turns(size, optimizer, rounds):
    if distopt.rank() != 0:
        return None
    kind, options = OPTIMIZERS[optimizer]
    parts, optimizers = [], {}
    for name, (front, extra) in CONTENDERS.items():
        own = [rpc.remote(owner, Layers, SIZES[size]) for owner in range(1, distopt.world_size())]
        rrefs = [rref for part in own for rref in distopt.remote_parameters(part)]
        optimizers[name] = front(kind, rrefs, lr=1e-4, **options, **extra)
        parts.append(own)
    names, times = list(CONTENDERS), {name: [] for name in CONTENDERS}
    for number in range(WARM_UP + rounds):
        for index in random.Random(number).sample(range(len(names)), len(names)):
            with autograd.context() as context_id:
                loss = sum(part.rpc_sync().forward() for part in parts[index])
                autograd.backward(context_id, [loss])
                start = time.perf_counter()
                optimizers[names[index]].step(context_id)
                times[names[index]].append(time.perf_counter() - start)
    return {name: seconds[WARM_UP:] for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--owners", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, metavar="SIZE")
    arguments = parser.parse_args()
    options = {"world_size": 1 + arguments.owners, "device": "cpu", "rpc": True}

    print("| model | optimizer | torch's | ours (quartiles) | ours, fused=True | an empty call |")
    print("|---|---|---|---|---|---|")
    for size in arguments.sizes:
        for optimizer in OPTIMIZERS:
            times, *_ = distopt.launch(time_in_turns, size, optimizer, arguments.rounds, **options)
            baseline = times.pop("torch's")
            cells = [size, optimizer, f"{statistics.median(baseline) * 1e3:.2f} ms"]
            for seconds in times.values():
                ratios = [ours / theirs for ours, theirs in zip(seconds, baseline, strict=True)]
                low, median, high = statistics.quantiles(ratios)
                cells.append(f"{median:.2f} ({low:.2f} to {high:.2f})")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
