"""How many of the host's cores a rank may use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch


def within_quota(cores: int) -> int:
    """A container, such as Binder's, sees all the host's cores but may use only its quota."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@contextlib.contextmanager
def share_of_the_cores() -> Iterator[None]:
    """For heavy work on the host. torchrun gives each rank one thread, however many cores idle."""
    share = _share_under_torchrun() if torch.get_num_threads() == 1 else 1
    if share == 1:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@functools.cache
def _share_under_torchrun() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1") if "TORCHELASTIC_RUN_ID" in os.environ else "1"
    # With one rank torchrun sets nothing, so a single thread is the user's own choice.
    if ranks == "1" or os.environ.get("OMP_NUM_THREADS") != "1":
        return 1
    cores = within_quota(os.cpu_count() or 1)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(cores // int(ranks), allowed))
