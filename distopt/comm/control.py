"""The control channel: the library's own connections between the ranks of a process group.

They are apart from the user's group, so the user's collectives can't pair up with ours, and they
carry host memory, so talking never waits for a GPU.
"""

import io
import itertools
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from distopt.comm.links import Links, open_links
from distopt.comm.loopback import gloo_on_loopback, host_identity
from distopt.comm.streams import HOST
from distopt.comm.timeout import WARN_SECONDS, patience, timeout_seconds
from distopt.comm.world import has_returned

EVERY_RANK = (
    "Every rank must make the same calls in the same order: look for a call under "
    "`if rank() == 0`, or for a rank that ran out of data."
)

# Most messages fit in one frame, and so take one trip.
_FRAME_BYTES = 1024
_LENGTH = struct.Struct("<q")

#: Orders the collectives of autograd's threads, one for each GPU, with those of the main thread.
lock = threading.RLock()

_connected: "weakref.WeakKeyDictionary[dist.ProcessGroup, ControlChannel]" = (
    weakref.WeakKeyDictionary()
)


class LostContactError(RuntimeError):
    """Another rank has gone. Its own error, if it has one, is the cause."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', or 'ranks 0, 2'."""
    numbers = [str(rank) for rank in ranks]
    shown = ", ".join(numbers[:8]) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
    return f"rank {shown}" if len(numbers) == 1 else f"ranks {shown}"


def connect(group: "dist.ProcessGroup | None", doing: str) -> "ControlChannel":
    """The connections of ``group``. The first call for a group is collective."""
    if group is None or group.size() == 1:
        return ControlChannel(None, doing)
    if group not in _connected:
        _connected[group] = ControlChannel(group, doing)
    return _connected[group]


class ControlChannel:
    """Moves bytes between ranks. No wait outlasts the timeout, and a long one says who is missing.

    Attributes:
        is_on_one_host: Whether all its ranks can reach each other over loopback.
        collectives: Counts the collectives that transports have started. Equal on every rank.
        serial_numbers: Numbers the objects that the ranks build together.
        promised: Issues the collectives that the other ranks expect of this one. They can't
            come to a handshake before it has.
    """

    def __init__(self, group: "dist.ProcessGroup | None", doing: str) -> None:
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.is_on_one_host = True
        self.collectives = 0
        self.serial_numbers = itertools.count(1)
        self.promised: Callable[[], None] | None = None
        self._waits = itertools.count()
        self._failure: str | None = None
        self._links: Links | None = None
        # torch's fake group plays one rank of many, to time it. All the others agree with it.
        self._is_alone = group is None or dist.get_backend(group) == "fake"
        if group is None or self._is_alone:
            return
        # A store can outlive its group, so each generation gets keys of its own.
        store = group.get_group_store()
        generation = store.add(f"distopt/generation/{self.rank}", 1)
        self._store = dist.PrefixStore(f"distopt/{generation}", store)
        self._roll_call(group, doing)
        with gloo_on_loopback(self.is_on_one_host):
            self._messages: Any = self._open("messages")
            self._bulk: list[Any] = [self._open("downward"), self._open("upward")]

    def bulk(self, source: int = 0, target: int = 0) -> Any:
        """The connections for the gloo transport's tensors.

        gloo locks a connection while it reads or writes. So each direction has its own.
        """
        return self._bulk[source < target]

    def issue_promised(self) -> None:
        with lock:
            promised, self.promised = self.promised, None
            if promised is not None and self._failure is None:
                promised()

    def exchange(self, message: bytes, doing: str) -> list[bytes]:
        """Send a short message to all ranks, and return theirs."""
        if self._is_alone:
            return [message] * self.size
        frame = (_LENGTH.pack(len(message)) + message)[:_FRAME_BYTES].ljust(_FRAME_BYTES)
        if self._links is None:
            frames = self._all_to_all([frame] * self.size, [_FRAME_BYTES] * self.size, doing)
        else:
            frames = self._over_links(self._links, frame, doing)
        lengths = [_LENGTH.unpack_from(frame)[0] for frame in frames]
        if max(lengths) > _FRAME_BYTES - _LENGTH.size:
            return self._all_to_all([message] * self.size, lengths, doing)
        return [f[_LENGTH.size : _LENGTH.size + n] for f, n in zip(frames, lengths, strict=True)]

    def collect(self, value: Any, doing: str, *, to: int | None = None) -> list[Any]:
        """Every rank's value, tensors and all, on rank ``to`` or on all. Elsewhere, ``[]``."""
        if self._is_alone:
            return [value] * self.size
        file = io.BytesIO()
        torch.save(value, file)
        message = file.getvalue()
        lengths = [_LENGTH.unpack(n)[0] for n in self.exchange(_LENGTH.pack(len(message)), doing)]
        outgoing = [message if to in (None, rank) else b"" for rank in range(self.size)]
        if to not in (None, self.rank):
            self._all_to_all(outgoing, [0] * self.size, doing)
            return []
        return [
            torch.load(io.BytesIO(received), map_location=HOST, weights_only=False)
            for received in self._all_to_all(outgoing, lengths, doing)
        ]

    def link_up(self, doing: str) -> Links | None:
        """If all ranks are on one host, send short messages over links from now on. Collective."""
        if self._links is None:
            self._links = open_links(self.rank, self.size, partial(self.exchange, doing=doing))
        return self._links

    def fail(self, message: str, kind: type[RuntimeError] = RuntimeError) -> RuntimeError:
        """Note that the connections are unusable, so that no later call waits on them."""
        self._failure = self._failure or message
        if self._links is not None:
            self._links.close()
        return kind(message)

    def lost_collective(self) -> RuntimeError:
        return self.fail(
            f"Rank {self.rank} couldn't finish a collective: another rank has ended, failed, or "
            f"sent nothing for {timeout_seconds():g} seconds. Look for that rank's error. If it "
            "is only slow, raise DISTOPT_TIMEOUT.",
            LostContactError,
        )

    def check_contact(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"The ranks lost contact earlier. Restart the job. {self._failure}")

    def _open(self, name: str) -> "dist.ProcessGroupGloo":
        store = dist.PrefixStore(name, self._store)
        timeout = timedelta(seconds=max(timeout_seconds(), WARN_SECONDS))
        return dist.ProcessGroupGloo(store, self.rank, self.size, timeout)

    def _roll_call(self, group: "dist.ProcessGroup", doing: str) -> None:
        keys = [f"present/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], host_identity())

        def all_present(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not self._store.check(keys):
                for rank, key in enumerate(keys):
                    gone = has_returned(dist.get_global_rank(group, rank))
                    if gone and not self._store.check([key]):
                        raise self.fail(f"Rank {rank} ended without calling {doing}. {EVERY_RANK}")
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
            return True

        self._wait(all_present, doing)
        self.is_on_one_host = len({self._store.get(key) for key in keys}) == 1

    def _over_links(self, links: Links, frame: bytes, doing: str) -> list[bytes]:
        self.check_contact()
        try:
            links.send(frame)
            self._wait(links.has_records, doing)
        except ConnectionError as error:
            raise self._lost_at(doing) from error
        except BaseException as error:
            # The next handshake would take the answers to this one.
            self.fail(f"{doing} was cut short by {type(error).__name__}.")
            raise
        frames = links.take_records()
        return [frames.get(rank, frame) for rank in range(self.size)]

    def _all_to_all(self, outgoing: list[bytes], lengths: list[int], doing: str) -> list[bytes]:
        self.check_contact()
        # torch.frombuffer refuses an empty buffer, so both get a spare byte.
        sent, received = bytearray().join([*outgoing, b" "]), bytearray(sum(lengths) + 1)
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=timeout_seconds() + 1)
        work = self._messages.alltoall_base(
            torch.frombuffer(received, dtype=torch.uint8)[:-1],
            torch.frombuffer(sent, dtype=torch.uint8)[:-1],
            lengths,
            [len(message) for message in outgoing],
            options,
        )
        self._wait(lambda seconds: self._finished(work, seconds, doing), doing)
        ends = itertools.accumulate(lengths)
        view = memoryview(received)
        return [bytes(view[end - n : end]) for end, n in zip(ends, lengths, strict=True)]

    def _finished(self, work: "dist.Work", seconds: float, doing: str) -> bool:
        try:
            # A zero timeout would mean no timeout.
            return work.wait(timedelta(seconds=max(seconds, 0.002)))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()
        except RuntimeError as error:
            raise self._lost_at(doing) from error

    def _lost_at(self, doing: str) -> RuntimeError:
        return self.fail(
            f"Rank {self.rank} lost its connection to another rank at {doing}: that rank has "
            f"ended, failed or given up waiting. {EVERY_RANK}",
            LostContactError,
        )

    def _wait(self, finished_within: Callable[[float], bool], doing: str) -> None:
        number, (warn_at, limit) = next(self._waits), patience()
        if finished_within(warn_at / 4):
            return
        # Only a slow wait pays for the store, where the ranks that have arrived find each other.
        self._store.set(f"waiting/{number}/{self.rank}", "")
        if finished_within(warn_at * 3 / 4):
            return
        warnings.warn(self._describe_wait(number, warn_at, doing), RuntimeWarning, stacklevel=2)
        if not finished_within(limit - warn_at):
            advice = "If a rank is only slow, raise DISTOPT_TIMEOUT."
            raise self.fail(f"{self._describe_wait(number, limit, doing)} {advice}")

    def _describe_wait(self, number: int, seconds: float, doing: str) -> str:
        missing = [r for r in range(self.size) if not self._store.check([f"waiting/{number}/{r}"])]
        who = name_ranks(missing) if missing else "the other ranks"
        return (
            f"Rank {self.rank} has waited {seconds:g} seconds for {who} at {doing}, "
            f"which every rank must call. {EVERY_RANK}"
        )
