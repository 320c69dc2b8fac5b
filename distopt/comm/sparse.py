"""Sums of sparse tensors, for which only the rows in use travel.

Invariant: every rank adds up the same rows in the same order, and so gets the same bits.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.comm import world
from distopt.comm.choice import resolve_group
from distopt.comm.communicator import Cargo, Communicator
from distopt.comm.fingerprint import Topic

_PHASE = "all_reduce_sparse()"
_TENSORS = Topic("their tensors", "Pass the gradient of the same parameter on every rank.")


@torch.no_grad()
def all_reduce_sparse(
    tensor: Tensor | None, *, process_group: "dist.ProcessGroup | None" = None
) -> Tensor | None:
    """Return the mean of the ranks' sparse tensors, sending only the rows that they hold.

    Every rank calls it. Each may hold other rows, and another number of them. ``tensor`` is left
    as it is. The result is coalesced, and 16-bit values are summed in fp32.

    Args:
        tensor: A sparse COO tensor, such as the gradient of ``nn.Embedding(sparse=True)``. None
            counts as zeros. If it is None on every rank, so is the result.
        process_group: The ranks to average over. By default all.

    Example:
        >>> import torch, distopt
        >>> def gradient():
        ...     table = torch.nn.Embedding(1000, 2, sparse=True)
        ...     table(torch.tensor([distopt.rank(), 7])).sum().backward()
        ...     table.weight.grad = distopt.all_reduce_sparse(table.weight.grad)
        ...     return table.weight.grad.indices().tolist(), table.weight.grad.values().tolist()
        >>> distopt.launch(gradient, world_size=2)[0]
        ([[0, 1, 7]], [[0.5, 0.5], [0.5, 0.5], [1.0, 1.0]])
    """
    advice = "A rank without a gradient passes None."
    comm = Communicator(resolve_group(process_group), _PHASE, advice)
    error, mine, kind = _objection(tensor), None, None
    if tensor is not None and error is None:
        mine = tensor.to(_sum_dtype(tensor.dtype)).coalesce().to(tensor.dtype)
        kind = (tuple(mine.shape), mine.sparse_dim(), mine.dtype, mine.device.type)
    count = 0 if mine is None else len(mine.values())
    kinds, counts = zip(*comm.check_ranks(_PHASE, share=(kind, count), error=error), strict=True)
    if not any(kinds):
        return None
    first = next(filter(None, kinds))
    if len(set(filter(None, kinds))) > 1:
        names = ("the shape", "the number of sparse dimensions", "the dtype", "the device")
        comm.check_ranks(_PHASE, same={_TENSORS: dict(zip(names, kind or first, strict=True))})
    if mine is None:
        mine = _no_rows(*first)
    return sum_rows(comm, mine, list(counts)).div_(comm.size).to(mine.dtype).coalesce()


def sum_rows(comm: Communicator, mine: Tensor, counts: list[int]) -> Tensor:
    """The coalesced sum over ranks of a sparse tensor. It is in fp32 if ``mine`` is in 16 bits.

    Args:
        comm: Counts the bytes as gradients.
        mine: Coalesced. With no rows, it still gives the shape, the dtype and the device.
        counts: ``len(mine.values())`` of each rank.
    """
    indices = gather_rows(comm, mine.indices().T, counts, "gradients").T
    values = gather_rows(comm, mine.values(), counts, "gradients").to(_sum_dtype(mine.dtype))
    return torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=False).coalesce()


def gather_rows(comm: Communicator, rows: Tensor, counts: list[int], cargo: Cargo) -> Tensor:
    """Every rank's rows, in rank order. Nothing is padded to the longest."""
    if not sum(counts) * rows.shape[1:].numel():
        return rows.new_empty(sum(counts), *rows.shape[1:])
    copies = torch.cat([rows] * comm.size)
    return swap_rows(comm, copies, [len(rows)] * comm.size, counts, cargo)


def swap_rows(
    comm: Communicator, rows: Tensor, sent: list[int], received: list[int], cargo: Cargo
) -> Tensor:
    """An all-to-all whose counts, by rank, are of rows. Returns those that arrive."""
    incoming, width = rows.new_empty(sum(received), *rows.shape[1:]), rows.shape[1:].numel()
    comm.all_to_all(
        rows.contiguous().view(-1),
        [count * width for count in sent],
        incoming.view(-1),
        [count * width for count in received],
        cargo,
    ).wait()
    return incoming


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _no_rows(shape: tuple[int, ...], sparse_dim: int, dtype: torch.dtype, kind: str) -> Tensor:
    device = world.device() if kind == world.device().type else torch.device(kind)
    indices = torch.empty(sparse_dim, 0, dtype=torch.long, device=device)
    values = torch.empty(0, *shape[sparse_dim:], dtype=dtype, device=device)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()


def _objection(tensor: object) -> Exception | None:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        return TypeError(f"tensor is a {type(tensor).__name__}. Pass a sparse tensor, or None.")
    if tensor.layout != torch.sparse_coo:
        return TypeError(
            f"tensor has the layout {tensor.layout}, and all_reduce_sparse takes "
            "torch.sparse_coo. Pass sparse=True to the embedding, or `tensor.to_sparse(1)` here."
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return TypeError(f"tensor is {tensor.dtype}, which can't hold a mean. Pass tensor.float().")
    return None
