"""Ranks settle, round by round, which units to gather.

In a round each rank names the units that it lacks and the gradient buckets that it has ready, and
all ranks then serve all requests, in one order. A rank that has finished goes on serving until the
others have too. So ranks may take different paths through the model, such as different experts.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple, Protocol

from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.transport import Cargo
from distopt.zero.bucket import Bucket
from distopt.zero.weights import Weights

FORWARD = "a forward of the model"
BACKWARD = "a backward through the model"


class Sender(Protocol):
    """Gradients travel in the same rounds, because all collectives must be in one order."""

    def ready_buckets(self) -> list[int]: ...

    def send(self, index: int) -> None: ...


class Gathered(NamedTuple):
    bucket: Bucket
    full: Tensor
    handle: Handle


class Request(NamedTuple):
    units: list[int]
    buckets: list[int]
    finished: bool
    edited: bool


class Rounds:
    """Holds the gathered units: those in use, and one that is on its way.

    Attributes:
        exposed: Units that a user's code got hold of during backward, and so may have edited.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.exposed: set[int] = set()
        self._present: dict[int, list[Gathered]] = {}
        # For each phase, the unit that last came after each unit.
        self._successors: dict[str, dict[int | None, int | None]] = defaultdict(dict)
        self._previous: dict[str, int] = {}
        self._buckets: dict[int, list[Bucket]] = defaultdict(list)
        for bucket in weights.buckets:
            self._buckets[bucket.unit].append(bucket)

    def fetch(
        self, unit: int, phase: str, keep: Collection[int], sender: Sender | None = None
    ) -> list[Gathered]:
        """The unit's full buckets. Units other than those to ``keep`` are dropped."""
        if unit not in keep or unit not in self._present:
            successors, previous = self._successors[phase], self._previous.get(phase)
            if previous != unit:
                successors[previous], self._previous[phase] = unit, unit
            wanted = [each for each in (unit, successors.get(unit)) if each is not None]
            self.drop_all_but({*keep, *wanted})
            if missing := [each for each in wanted if each not in self._present]:
                self.round(phase, missing, sender)
        for gathered in self._present[unit]:
            gathered.handle.wait()
        return self._present[unit]

    def finish(
        self,
        phase: str,
        keep: Collection[int],
        sender: Sender | None = None,
        *,
        edited: bool = False,
    ) -> bool:
        """Serve the other ranks until all have finished. Returns whether any has ``edited``."""
        self._successors[phase][self._previous.pop(phase, None)] = None
        self.drop_all_but(keep)
        while True:
            requests = self.round(phase, [], sender, finished=True, edited=edited)
            if all(request.finished for request in requests):
                return any(request.edited for request in requests)

    def round(
        self,
        phase: str,
        units: list[int],
        sender: Sender | None,
        *,
        finished: bool = False,
        edited: bool = False,
    ) -> list[Request]:
        ready = [] if sender is None else sender.ready_buckets()
        shares = self.weights.agreement.reach(phase, share=(units, ready, finished, edited))
        requests = [Request(*share) for share in shares]
        # What a rank is waiting for goes ahead of what it only expects to need.
        urgent = [request.units[0] for request in requests if request.units]
        for unit in dict.fromkeys([*urgent, *(u for request in requests for u in request.units)]):
            gathered = self._gather(unit, phase)
            if unit in units:
                self._present[unit] = gathered
            else:
                _wait(gathered)
        for index in dict.fromkeys(index for request in requests for index in request.buckets):
            assert sender is not None
            sender.send(index)
        return requests

    def drop_all_but(self, keep: Collection[int]) -> None:
        for unit in [unit for unit in self._present if unit not in keep]:
            gathered = self._present.pop(unit)
            _wait(gathered)
            if unit in self.exposed:
                self.exposed.remove(unit)
                for bucket, full, _ in gathered:
                    bucket.write_back(full)

    def _gather(self, unit: int, phase: str) -> list[Gathered]:
        cargo: Cargo = "weights" if phase in (FORWARD, BACKWARD) else "other"
        return [
            Gathered(bucket, *self.weights.gather(bucket, bucket.shard, bucket.dtype, cargo))
            for bucket in self._buckets[unit]
        ]


def _wait(unit: list[Gathered]) -> None:
    for gathered in unit:
        gathered.handle.wait()
