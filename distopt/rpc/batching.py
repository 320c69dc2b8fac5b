"""Choose torch's foreach path for small tensors, where the user has left the choice open.

On the CPU torch's optimizers default to a Python loop, which for small tensors costs more than
their arithmetic. torch's ``DistributedOptimizer`` avoids that cost with TorchScript.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, optim

# On the CPU, both paths of these run the same arithmetic. A subclass's might not.
_KNOWN = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.Adadelta, optim.RMSprop)
# Above this many elements the loop's cost is lost in the rest, and it uses the cache better.
_SMALL = 2**16


@contextmanager
def small_tensors_batched(optimizer: optim.Optimizer) -> Iterator[None]:
    """For the block, ``foreach`` is True in each group that gains by it."""
    groups = list(filter(_gains, optimizer.param_groups)) if type(optimizer) in _KNOWN else []
    for group in groups:
        group["foreach"] = True
    try:
        yield
    finally:
        for group in groups:
            group["foreach"] = None


def _gains(group: dict[str, Any]) -> bool:
    if group["foreach"] is not None or group.get("fused") is not None:
        return False
    # The foreach path refuses these, or, for Nesterov, overwrites the gradients.
    numbers = (*group.values(), *group.get("betas", ()))
    if group["differentiable"] or group.get("nesterov") or Tensor in map(type, numbers):
        return False
    # In 16 bits it also rounds a factor, such as the momentum, to the tensors' dtype.
    return all(param.numel() <= _SMALL and param.itemsize > 2 for param in group["params"])
