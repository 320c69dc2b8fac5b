"""Names for our phases in a trace of torch's profiler.

Every span nests properly in its thread, or trace viewers would drop it. So a collective has two:
``distopt::gather`` where it starts, and ``distopt::wait for gather`` where it is finished. Those of
one kind are finished in the order in which they started, near enough to be paired by it.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

PREFIX = "distopt::"
WAIT = "wait for "
COLLECTIVES = ("reduce", "all_reduce", "gather", "all_to_all", "broadcast")

_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[object]:
    """Costs nothing unless a profiler is running."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(PREFIX + name)
    return _NOTHING
