"""Comparing tensors between ranks without making the host wait for a device.

The device sums them and copies the sums to the host. A later handshake takes those along.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.comm.streams import HOST
from distopt.comm.summaries import bytes_of, device_checksum

#: A sample that is this many steps old is waited for. The device then has two steps to work on.
MAX_LAG = 2
_SMALL_BYTES = 2**16

Sums = tuple[int, ...]


class _Sample:
    """One checksum for each of a few sets of tensors, on its way to the host."""

    def __init__(self, sums: Sequence[Sequence[Tensor]]) -> None:
        self._parts: list[list[Tensor]] = [[] for _ in sums]
        self._events: list[Any] = []
        for parts, some in zip(self._parts, sums, strict=True):
            for device in dict.fromkeys(each.device for each in some):
                total = device_checksum(torch.stack([s for s in some if s.device == device]))
                on_host = torch.empty((), dtype=total.dtype, device=HOST, pin_memory=total.is_cuda)
                parts.append(on_host.copy_(total, non_blocking=True))
                runtime = torch.get_device_module(device)
                self._events.append(runtime.Event())
                self._events[-1].record(runtime.current_stream(device))

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> Sums:
        for event in self._events:
            event.synchronize()
        return tuple([sum(map(int, parts)) for parts in self._parts])


class Samples:
    """A queue that is equally long on every rank, though their devices run at their own pace."""

    def __init__(self) -> None:
        self._queue: deque[_Sample] = deque()

    def add(self, *sums: Sequence[Tensor]) -> None:
        self._queue.append(_Sample(sums))

    def clear(self) -> None:
        self._queue.clear()

    def report(self) -> list[Sums]:
        """The oldest ones, as far as they have arrived."""
        arrived = []
        for position, sample in enumerate(self._queue):
            if position >= len(self._queue) - MAX_LAG and not sample.has_arrived():
                break
            arrived.append(sample.read())
        return arrived

    def differences(self, reports: Iterable[list[Sums]]) -> set[int]:
        """Drop the samples that all ranks have reported. Returns which of their sums differ."""
        found = set()
        for by_rank in zip(*reports, strict=False):
            self._queue.popleft()
            found |= {n for n, sums in enumerate(zip(*by_rank, strict=True)) if len(set(sums)) > 1}
        return found


def can_be_summed(tensor: Tensor) -> bool:
    return type(tensor.data) is Tensor and not (tensor.is_meta or tensor.is_quantized)


def quick_sums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """For every step: a few kernels for all small tensors, and one read of each large one."""
    sums: list[Tensor] = []
    small: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if not tensor.numel():
            continue
        data = bytes_of(tensor)
        if len(data) < _SMALL_BYTES:
            small.setdefault(data.device, []).append(data)
            continue
        start = -int(data.storage_offset()) % 8
        stop = len(data) - (len(data) - start) % 8
        sums.append(data[start:stop].view(torch.int64).sum())
        small.setdefault(data.device, []).extend([data[:start], data[stop:]])
    return sums + [device_checksum(torch.cat(parts)) for parts in small.values()]
