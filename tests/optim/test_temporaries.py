"""A step's temporaries don't grow with the weights."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from distopt.optim.kernels.chunks import chunk_length
from distopt.optim.shard import FusedStepArgs
from tests.optim.support import build, each_optimizer, no_fallback

pytestmark = no_fallback
# Room for scalars and LAMB's sums.
TABLES = 1 << 16


def temporary_bytes(device, dtype):
    """The most that a foreach step holds at once, for real weights of ``dtype``."""
    # Three working tensors, or LAMB's direction and its float64 form. 16-bit operands are widened.
    tensors = 3 if dtype.itemsize >= 4 else 7
    return tensors * max(dtype.itemsize, 4) * chunk_length(device) + TABLES


def peak_inside(step, device):
    """The most bytes that torch's allocator held at once, beyond those that it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_of(case, path, form, shapes, device):
    dtype = torch.bfloat16 if form == "bf16" else torch.float32
    params = [torch.ones(shape, dtype=dtype, device=device).t() for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = build(case, path, params)
    if form == "masters":
        copies = {id(param): param.bfloat16() for param in params}
        optimizer._fused_args = FusedStepArgs(copies, torch.tensor(0.5))
    # Each kernel checks itself at first use, and SGD's second step has another than its first.
    for _ in range(2):
        optimizer.step()
    return peak_inside(optimizer.step, device)


@each_optimizer
@pytest.mark.parametrize("form", ["fp32", "bf16", "masters"])
def test_foreach_holds_one_chunks_temporaries(form, case, device):
    chunk = chunk_length(device)
    shapes = [(2, 3 * chunk // 2), *[(2, chunk // 8)] * 12]
    bound = temporary_bytes(device, torch.bfloat16 if form == "bf16" else torch.float32)
    assert 4 * chunk <= peak_of(case, "foreach", form, shapes, device) <= bound


@each_optimizer
@pytest.mark.parametrize("form", ["fp32", "bf16", "masters"])
def test_fused_holds_next_to_nothing(form, case, device):
    assert peak_of(case, "fused", form, [(1000, 1000)], device) < 50_000
