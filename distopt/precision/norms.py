"""Norms of vectors that lie in pieces, and the factor that clips them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from distopt.optim.kernels.choice import kernels_for
from distopt.precision.masters import master_dtype


def piece_norms(pieces: Sequence[Tensor | None], order: float, device: torch.device) -> Tensor:
    """Each piece's norm, in float64. A missing or empty piece changes nothing in ``join_norms``."""
    norms = [_neutral(order, device)] * len(pieces)
    for alike in _by_kind(pieces):
        found = _norms(list(alike.values()), order, fused=False).to(device, torch.float64)
        for position, norm in zip(alike, found.unbind(), strict=True):
            norms[position] = norm
    return torch.stack(norms)


def total_norm(
    pieces: Sequence[Tensor], order: float, device: torch.device, *, fused: bool
) -> Tensor:
    """The norm of all pieces as one vector, in float64. ``fused`` takes it from our kernels."""
    neutral = _neutral(order, device).reshape(1)
    found = [_norms(list(alike.values()), order, fused=fused) for alike in _by_kind(pieces)]
    return join_norms(torch.cat([neutral, *(each.to(neutral) for each in found)]), order)


def join_norms(norms: Tensor, order: float) -> Tensor:
    """The norm of a vector, from the norms of its pieces along the first dimension."""
    if order == 0 or len(norms) == 0:
        return norms.sum(dim=0)
    joined: Tensor = torch.linalg.vector_norm(norms, order, dim=0)
    return joined


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What ``torch.nn.utils.clip_grad_norm_`` multiplies gradients by."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def _neutral(order: float, device: torch.device) -> Tensor:
    return torch.full((), math.inf if order < 0 else 0.0, dtype=torch.float64, device=device)


def _by_kind(pieces: Sequence[Tensor | None]) -> Iterable[dict[int, Tensor]]:
    """The pieces that have elements, by position, for each device and dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for position, piece in enumerate(pieces):
        if piece is not None and piece.numel():
            kinds[piece.device, piece.dtype][position] = piece
    return kinds.values()


def _norms(alike: list[Tensor], order: float, *, fused: bool) -> Tensor:
    if fused and order == 2 and alike[0].dtype in (torch.float32, torch.bfloat16):
        return kernels_for(alike[0].device, fused=True).sums_of_squares(alike).sqrt()
    return torch.stack(torch._foreach_norm(alike, order, dtype=master_dtype(alike[0].dtype)))
