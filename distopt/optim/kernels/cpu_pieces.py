"""Cutting tensors into pieces, and running a compiled loop over those on torch's thread count."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt.optim.kernels.cpu_compiler import compiled
from distopt.optim.kernels.cpu_loops import COLUMNS, LENGTH, SCALES, WEIGHTS, Loop
from distopt.optim.kernels.cpu_threads import share
from distopt.optim.kernels.formats import GROUP

_PIECE = 1 << 16
# Less than this is done before another thread would have woken.
_LEAST_TO_SHARE = 1 << 18


class Pieces:
    """The table that a loop works through. It is the same for any number of threads.

    Args:
        columns: The tensors, by their place in a row of the table.

    Attributes:
        owners: For each piece, the row of the columns that it is a part of.
        sums: Two numbers for each piece, which a loop may read or write.
    """

    def __init__(self, columns: Mapping[int, Sequence[Tensor]]) -> None:
        self._columns = columns
        lengths = np.array(list(map(Tensor.numel, columns[WEIGHTS])), np.int64)
        counts = -(-lengths // _PIECE)
        self._firsts = np.cumsum(counts) - counts
        self._elements = int(lengths.sum())
        self.owners = np.repeat(np.arange(len(lengths)), counts)
        offsets = (np.arange(len(self.owners)) - self._firsts[self.owners]) * _PIECE
        self._table = np.zeros((len(offsets), COLUMNS), np.int64)
        self._table[:, LENGTH] = np.minimum(lengths[self.owners] - offsets, _PIECE)
        for index, column in columns.items():
            addresses = np.array(list(map(Tensor.data_ptr, column)), np.int64)
            if not addresses.all():
                raise RuntimeError("A tensor's memory has been freed, so it can't be stepped.")
            starts = offsets // GROUP if index >= SCALES else offsets
            self._table[:, index] = addresses[self.owners] + starts * column[0].element_size()
        self.sums = np.zeros((len(offsets), 2))
        self._counter = np.zeros(1, np.int64)

    def run(
        self, source: Callable[..., Loop], constants: tuple[int, ...], numbers: Sequence[float]
    ) -> None:
        loop = compiled(source, constants, len(numbers))
        narrowed = tuple(np.array(numbers, np.float32))
        work = functools.partial(loop, self._table, narrowed, self._counter.ctypes.data, self.sums)
        # A thread that outlives an interrupted step must still write to live memory.
        vars(work)["keeps_alive"] = self
        share(work, torch.get_num_threads() if self._elements >= _LEAST_TO_SHARE else 1)

    def totals(self) -> Tensor:
        """``sums``, added up for each row of the columns."""
        return torch.from_numpy(np.add.reduceat(self.sums, self._firsts))
