"""The streams of a device. On the CPU the same lines run, and nothing is concurrent."""

import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from distopt.comm.handles import Handle

HOST = torch.device("cpu")

_T = TypeVar("_T")
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


class MainStreams:
    """The streams that were current on some devices when this was built.

    A hook runs on the stream of the layer that it belongs to, and a model may use several. So all
    work on buckets goes through ``run``, and is in one order.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        runtimes = {device: torch.get_device_module(device) for device in devices}
        self._mains = [
            (runtime, device, runtime.current_stream(device))
            for device, runtime in runtimes.items()
            if hasattr(runtime, "current_stream")  # Apple's has only one
        ]

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        """Call ``work`` on the main streams, as if it ran on the current ones."""
        for runtime, device, main in self._mains:
            if runtime.current_stream(device) != main:
                return self._run_from_elsewhere(work, args)
        return work(*args)

    def _run_from_elsewhere(self, work: Callable[..., _T], args: tuple[Any, ...]) -> _T:
        currents = [runtime.current_stream(device) for runtime, device, _ in self._mains]
        with ExitStack() as stack:
            for (runtime, device, main), current in zip(self._mains, currents, strict=True):
                main.wait_stream(current)
                stack.callback(current.wait_stream, main)
                stack.enter_context(runtime.stream(main))
                _record(args, device, main)
            result = work(*args)
        for (_, device, _), current in zip(self._mains, currents, strict=True):
            _record(result, device, current)
        return result


def _record(values: object, device: torch.device, stream: Any) -> None:
    """Keep the allocator from reusing these tensors' memory until ``stream`` is done with it."""
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor) and leaf.device == device != HOST:
            for part in (leaf._indices(), leaf._values()) if leaf.is_sparse else (leaf,):
                part.record_stream(stream)


class SideStream:
    """Copies between a device and pinned host memory, beside the computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream() if device == HOST else self._runtime.Stream(device)
        self._unawaited: list[Handle] = []

    def host_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """For a moment. torch keeps such buffers for the next use, in powers of two."""
        return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=self._device != HOST)

    def lasting_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Pinned to the page, where torch would round up to as much as twice the size."""
        if self._device.type != "cuda" or not numel:
            return self.host_buffer(numel, dtype)
        with torch.cuda.device(self._device):
            return pinned(numel, dtype, self._stream)

    def copy(
        self, target: torch.Tensor, source: torch.Tensor, then: Callable[[], Handle] = Handle
    ) -> Handle:
        """Start the copy after all work that the current stream has been given.

        Args:
            then: Starts work that needs the copy, such as a collective. The computation goes on.
        """
        self._stream.wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(self._stream):
            target.copy_(source, non_blocking=True)
            following = then()
        copied = self._stream.record_event()

        def finish() -> None:
            self._runtime.current_stream(self._device).wait_event(copied)
            following.wait()

        return Handle(finish, target, source)

    def copy_unawaited(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """For a target that only this stream reads, and the host after ``synchronize``."""
        self._unawaited.append(self.copy(target, source))

    def wait_for_unawaited(self) -> None:
        """Let go of their sources. The current stream waits, and the host doesn't."""
        while self._unawaited:
            self._unawaited.pop().wait()

    def synchronize(self) -> None:
        """Block until the host may touch the memory of every copy so far."""
        self.wait_for_unawaited()
        if self._device != HOST:
            self._stream.synchronize()

    def to_host(self, source: torch.Tensor) -> torch.Tensor:
        target = self.host_buffer(source.numel(), source.dtype)
        self.copy(target, source).wait()
        self.synchronize()
        return target


class _PinnedPages(mmap.mmap):
    """They are unpinned before they go back to the system."""

    unpin: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unpin is not None:
            self.unpin()


def pinned(numel: int, dtype: torch.dtype, stream: Any) -> torch.Tensor:
    """Host memory that only ``stream`` copies from and to."""
    pages = _PinnedPages(-1, numel * dtype.itemsize, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(pages, dtype=dtype)
    runtime, address, owner = torch.cuda.cudart(), tensor.data_ptr(), os.getpid()
    torch.cuda.check_error(runtime.cudaHostRegister(address, tensor.nbytes, _FOR_ALL_DEVICES))

    def unpin() -> None:
        # A forked worker of a DataLoader must not call CUDA.
        if os.getpid() == owner:
            stream.synchronize()
            runtime.cudaHostUnregister(address)

    pages.unpin = unpin
    return tensor
