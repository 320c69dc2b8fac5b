"""Saving and loading need little memory beyond the state, however large that is."""

import gc
import os
import sys

import pytest
import torch
from torch import nn

import distopt
from tests.benchmarks import resident

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

LAYERS, WIDTH = 32, 512
TENSOR_BYTES = 4 * WIDTH**2


def extra_bytes(call):
    resident.reset_peak()
    before = resident.now()
    call()
    return resident.peak() - before


def measure(folder, stage):
    gc.disable()  # or a cycle that keeps the old state alive would show only now and then

    def trained(width):
        torch.manual_seed(0)
        layers = (nn.Linear(width, width, bias=False) for _ in range(LAYERS))
        model = nn.Sequential(*layers).to(distopt.device())
        optimizer = torch.optim.AdamW(model.parameters())
        if stage is not None:
            units = [nn.Linear] if stage == 3 else None
            optimizer = distopt.ZeroOptimizer(model, optimizer, stage=stage, units=units)
        model(torch.ones(width, device=distopt.device())).sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    def all_calls(things):
        file = os.path.join(folder, f"{distopt.rank()}.safetensors")
        return [
            extra_bytes(lambda: distopt.save(folder, things)),
            extra_bytes(lambda: distopt.load(folder, things)),
            extra_bytes(lambda: distopt.export(folder, file, dtype=torch.bfloat16)),
        ]

    all_calls(trained(8))  # which pages in the code
    return all_calls(trained(WIDTH))


@pytest.mark.parametrize("stage", [None, 1, 3])
def test_the_peak_is_a_few_tensors_above_the_state(stage, tmp_path):
    # A second copy of even one rank's share of the weights would take 16 tensors, and the
    # heap may keep 8 MiB of holes.
    for peaks in distopt.launch(measure, tmp_path, stage, world_size=2):
        assert max(peaks) < 4 * TENSOR_BYTES + 2**23
