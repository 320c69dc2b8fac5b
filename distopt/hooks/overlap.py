"""Runs a bucket's two collectives behind backward, and gives DDP a future for them.

A sum in fp32 takes two trips, and the second can only start when the first has ended. Callbacks
would start it in whatever order the first trips end, which differs between ranks. On gloo a bucket
goes in pieces, so that the link is busy with one while another is rounded or summed.

Invariant: each set of connections has one thread that starts its collectives, in bucket order.
"""

import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from distopt.comm.choice import choose_transport
from distopt.comm.communicator import Communicator
from distopt.hooks.plain import finished, promise

_PHASE = "backward()"
# Elements of a piece that one rank sums.
_PIECE_SHARD = 2**20


class TwoTrips(Protocol):
    """Each part waits for what the one before it has started."""

    def scatter(self, comm: Communicator) -> None: ...

    def gather(self, comm: Communicator) -> None: ...

    def finish(self) -> None: ...


#: Makes the trips that replace a piece of the gradients with its mean.
Plan = Callable[[slice], TwoTrips]


def run_behind_backward(group: dist.ProcessGroup, gradients: Tensor, plan: Plan) -> Future[Tensor]:
    """Start to average ``gradients`` in place. The first call for a group is collective."""
    name = choose_transport(group, gradients.device)
    if name == "native":
        # NCCL's waits only order a stream, so the host can queue everything at once.
        comm = Communicator(group, _PHASE)
        with _beside_backward(gradients.device)():
            trips = plan(slice(None))
            trips.scatter(comm)
            trips.gather(comm)
            trips.finish()
            return finished(gradients)
    by_kind, kind = _threads.setdefault(group, {}), (name, gradients.device)
    if kind not in by_kind:
        by_kind[kind] = _Threads(group, gradients.device)
    return by_kind[kind].start(gradients, plan)


class _Threads:
    """gloo's waits block, so each trip has a thread that waits, and connections of its own."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._scattering = Communicator.for_a_thread(group, _PHASE, device)
        self._gathering = Communicator.for_a_thread(group, _PHASE, device)
        self._piece = _PIECE_SHARD * group.size()
        largest = self._piece * torch.float32.itemsize
        self._scattering.pool.largest = self._gathering.pool.largest = largest
        self._gatherer = futures.ThreadPoolExecutor(1, "distopt-gather")
        self._finisher = futures.ThreadPoolExecutor(1, "distopt-finish")

    def start(self, gradients: Tensor, plan: Plan) -> Future[Tensor]:
        on_stream, outcome = _beside_backward(gradients.device), promise(gradients)
        under_way: list[tuple[TwoTrips, futures.Future[None]]] = []

        def gather(trips: TwoTrips, last: futures.Future[None] | None) -> None:
            if last is not None:
                last.result()  # after one failure, don't wait out the timeout for each piece
            with on_stream():
                trips.gather(self._gathering)

        def finish() -> None:
            with on_stream():
                try:
                    while under_way:
                        trips, gathering = under_way.pop(0)
                        gathering.result()
                        trips.finish()
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(gradients)

        last = None
        for start in range(0, len(gradients), self._piece):
            with on_stream():
                trips = plan(slice(start, start + self._piece))
                trips.scatter(self._scattering)
            last = self._gatherer.submit(gather, trips, last)
            under_way.append((trips, last))
        self._finisher.submit(finish)
        # DDP would take the exception for a result. It only sees one that a callback raises.
        return outcome.then(lambda done: done.value())


_threads: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, _Threads]]" = (
    weakref.WeakKeyDictionary()
)
_streams: dict[torch.device, Any] = {}


def _beside_backward(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Makes blocks that run on a side stream, after what the current stream has been given."""
    if device.type == "cpu":
        return nullcontext
    runtime = torch.get_device_module(device)
    if device not in _streams:
        _streams[device] = runtime.Stream(device)
    _streams[device].wait_stream(runtime.current_stream(device))
    return lambda: runtime.stream(_streams[device])
