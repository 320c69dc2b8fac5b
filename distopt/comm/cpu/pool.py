"""Host buffers that are allocated once and used again and again.

On a GPU torch's allocator does this. On the host each new buffer costs page faults, and leaves a
hole in the heap.
"""

import torch

from distopt.comm.streams import HOST


class Pool:
    """A buffer is free again when the last tensor on it is gone.

    The pool holds as many buffers as have been in use at one time.

    Attributes:
        largest: A request for more bytes gets memory that isn't kept.
    """

    def __init__(self) -> None:
        self.largest = 0
        self._buffers: list[torch.UntypedStorage] = []

    def take(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A flat tensor with arbitrary contents."""
        nbytes = numel * dtype.itemsize
        if device != HOST or not 0 < nbytes <= self.largest:
            return torch.empty(numel, dtype=dtype, device=device)
        free = sorted(filter(_is_free, self._buffers), key=len)
        buffer = next((each for each in free if len(each) >= nbytes), None)
        if buffer is None:
            if free:
                self._buffers.remove(free.pop())
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=HOST).untyped_storage()
            self._buffers.append(buffer)
        return torch.empty(0, dtype=dtype, device=HOST).set_(buffer, 0, (numel,), (1,))


def _is_free(buffer: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(buffer._cdata) == 1
