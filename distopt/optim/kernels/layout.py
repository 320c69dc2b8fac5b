"""Which tensors a fused kernel can take as a mere address and length."""

from collections.abc import Callable, Sequence

from torch import Tensor

from distopt.optim.kernels.interface import Batch


def sort_rows(columns: Sequence[Sequence[Tensor]]) -> tuple[Sequence[int], Sequence[int]]:
    """The rows that are flat, and those that need their strides. Empty ones are in neither.

    The tensors of a row have one shape. It is flat if they are dense, and in one order in memory.
    """
    count = len(columns[0])
    contiguous = all(all(map(Tensor.is_contiguous, column)) for column in columns)
    if contiguous and all(map(Tensor.numel, columns[0])):
        return range(count), ()
    flat: list[int] = []
    strided: list[int] = []
    for index, row in enumerate(zip(*columns, strict=True)):
        if row[0].numel():
            (flat if _is_flat(row) else strided).append(index)
    return flat, strided


def columns_of(batch: Batch) -> list[Sequence[Tensor]]:
    """Those with the weights' shapes."""
    return [batch.weights, batch.gradients, *batch.states, *batch.beside_weights()]


def select(batch: Batch, rows: Sequence[int]) -> Batch:
    if len(rows) == len(batch.weights):
        return batch
    return map_columns(batch, lambda column: [column[i] for i in rows])


def map_columns(batch: Batch, change: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Batch:
    return Batch(
        change(batch.weights),
        change(batch.gradients),
        list(map(change, batch.states)),
        None if batch.copies is None else change(batch.copies),
        batch.gradient_factor,
        list(map(change, batch.scales)),
        None if batch.corrections is None else change(batch.corrections),
    )


def _is_flat(row: Sequence[Tensor]) -> bool:
    if all(map(Tensor.is_contiguous, row)):
        return True
    first = row[0]
    # The stride of a dimension of size 1 means nothing.
    dims = sorted((d for d, size in enumerate(first.shape) if size > 1), key=first.stride)
    dense_stride = 1
    for dim in dims:
        if any(tensor.stride(dim) != dense_stride for tensor in row):
            return False
        dense_stride *= first.size(dim)
    return True
