"""SparseAdam: elementwise, but only on the rows that some rank has used."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.zero.slots import Slot
from distopt.zero.stepping.slices import Pieces, SliceStepper


class SparseStepper(SliceStepper):
    def _step(self, optimizer: Optimizer, pieces: Pieces) -> None:
        dense = [master.grad for master in pieces.masters]
        try:
            for slot, master in zip(pieces.slots, pieces.masters, strict=True):
                assert master.grad is not None
                master.grad = self._in_used_rows(slot, master.grad)
            super()._step(optimizer, pieces)
        finally:
            for master, gradient in zip(pieces.masters, dense, strict=True):
                master.grad = gradient

    def _in_used_rows(self, slot: Slot, gradient: Tensor) -> Tensor:
        """Zeros in a used row count: they decay its moments."""
        bucket = self.weights.bucket_of(slot)
        assert bucket.used_rows is not None
        columns = torch.arange(bucket.row_length, device=gradient.device)
        places = (bucket.used_rows.nonzero() * bucket.row_length + columns).view(1, -1)
        return torch.sparse_coo_tensor(
            places, gradient[places[0]], gradient.shape, is_coalesced=True, check_invariants=False
        )
