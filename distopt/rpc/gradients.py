"""The gradients that a distributed autograd context holds in this process."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from distopt.precision.norms import total_norm


def check_context(context_id: Any) -> None:
    """Refuse what is not the id of a context that is open here."""
    if isinstance(context_id, bool) or not isinstance(context_id, int):
        raise TypeError(
            f"context_id is of type {type(context_id).__name__}. Pass the number that `with "
            "torch.distributed.autograd.context() as context_id:` gives."
        )
    if not _is_open(context_id):
        raise RuntimeError(
            f"The autograd context {context_id} is not open in this process, and a context's "
            "gradients end with it. Make this call inside the `with "
            "torch.distributed.autograd.context()` block that ran the forward and the backward."
        )


def gradients_in(context_id: int, ids: Container[int]) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has a gradient and whose ``id`` is given, with that gradient."""
    from torch.distributed import autograd

    if not _is_open(context_id):  # the forward never came to this owner
        return []
    return [pair for pair in autograd.get_gradients(context_id).items() if id(pair[0]) in ids]


@contextmanager
def lent(found: Sequence[tuple[Tensor, Tensor]], params: Iterable[Tensor]) -> Iterator[None]:
    """For the block, ``p.grad`` is the gradient that was found, or None. Then it is what it was."""
    own = [(param, param.grad) for param in params if param.grad is not None]
    try:
        for param, _ in own:
            param.grad = None
        for param, gradient in found:
            param.grad = gradient
        yield
    finally:
        for param, _ in found:
            param.grad = None
        for param, gradient in own:
            param.grad = gradient


def norm(gradients: Iterable[Tensor], order: float) -> Tensor:
    """Of all as one vector, in float64 on the CPU."""
    # A sparse gradient may list a row twice, and the norm is that of their sum.
    pieces = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return total_norm(pieces, order, torch.device("cpu"), fused=False)


def scale(gradients: Iterable[Tensor], factor: float) -> None:
    """Multiply each, so that the context sees it."""
    for gradient in gradients:
        # Not in place: the gradients of two summed terms can be views of the same memory.
        gradient.data = gradient * factor


def _is_open(context_id: int) -> bool:
    from torch.distributed import autograd

    try:
        autograd._is_valid_context(context_id)
    except RuntimeError:
        return False
    return True
