"""Transports that hold the core to what a GPU would demand of it."""

import contextlib

import pytest
import torch

from distopt.comm import choice
from distopt.comm.cpu import GlooTransport, gloo
from distopt.comm.handles import Handle

#: "staged" is gloo's path for ranks that share a GPU.
NAMES = ["native", "gloo", "shm", "staged", "strict"]


class StrictTransport(GlooTransport):
    """Behaves as a CUDA stream may: the operation has only happened once it has been waited for.

    Until then the outputs hold NaN, and any write to an input or an output fails. The bytes
    travel for real, in copies. What an operation leaves arbitrary stays NaN.
    """

    unfinished = 0

    def reduce_scatter(self, full, mean):
        twin = full.clone()
        handle = super().reduce_scatter(twin, mean)
        return self._late(
            handle, [full], [], lambda: self.own_part(full).copy_(self.own_part(twin))
        )

    def reduce_scatter_into(self, shard, copy_in):
        twin = torch.empty_like(shard)
        return self._late(
            super().reduce_scatter_into(twin, copy_in), [shard], [], lambda: shard.copy_(twin)
        )

    def all_reduce(self, full, mean):
        twin = full.clone()
        return self._late(super().all_reduce(twin, mean), [full], [], lambda: full.copy_(twin))

    def all_gather(self, full):
        twin = full.clone()
        parts = list(full.view(self.size, -1))
        own = parts.pop(self.rank)
        return self._late(super().all_gather(twin), parts, [own], lambda: full.copy_(twin))

    def all_to_all(self, outgoing, sent, incoming, received):
        twin = torch.empty_like(incoming)
        handle = super().all_to_all(outgoing.clone(), sent, twin, received)
        return self._late(handle, [incoming], [outgoing], lambda: incoming.copy_(twin))

    def broadcast(self, flat, source):
        twin = flat.clone()
        outputs, inputs = ([], [flat]) if self.rank == source else ([flat], [])
        return self._late(
            super().broadcast(twin, source), outputs, inputs, lambda: flat.copy_(twin)
        )

    def _late(self, handle, outputs, inputs, deliver):
        for output in outputs:
            output.view(torch.uint8).fill_(0xFF)  # NaN in every floating-point dtype
        watched = [(t, t.data_ptr(), t.view(torch.uint8).clone()) for t in (*outputs, *inputs)]
        StrictTransport.unfinished += 1

        def finish():
            handle.wait()
            for tensor, address, bits in watched:
                assert tensor.untyped_storage().nbytes() >= tensor.nbytes, "freed before wait()"
                assert tensor.data_ptr() == address, "moved before wait()"
                assert torch.equal(tensor.view(torch.uint8), bits), "changed before wait()"
            deliver()
            StrictTransport.unfinished -= 1

        return Handle(finish)


@contextlib.contextmanager
def using(name):
    """Wrappers that are built inside the block take this transport."""
    before = StrictTransport.unfinished
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(choice.TRANSPORTS, "strict", StrictTransport)
        patch.setenv("DISTOPT_TRANSPORT", "gloo" if name == "staged" else name)
        if name == "staged":
            patch.setattr(gloo, "needs_staging", lambda tensor: True)
        yield
    assert StrictTransport.unfinished == before, "an operation was never waited for"
