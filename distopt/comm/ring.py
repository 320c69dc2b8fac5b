"""A bounded ring of shared memory, through which the ranks of one host pass pieces of tensors.

Each rank writes only its own segment, and signals each piece. All ranks post the same pieces.

Invariant: a rank reads piece n - DEPTH before it writes piece n. So its signal for n also says that
it has read n - DEPTH, and after 2 * DEPTH pieces a slot is free without any further message.
"""

import contextlib
import mmap
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.links import Links, all_say
from distopt.comm.peers import EVERY_RANK, WARN_SECONDS, Peers, name_ranks
from distopt.comm.timeout import timeout_seconds

# A piece is still in the cache when it is read, and a rank may run a few ahead of the others.
SLOT_BYTES = 2**19
DEPTH = 4
SEGMENT_BYTES = 2 * DEPTH * SLOT_BYTES

_DOING = "the set-up of shared memory"
_rings: "weakref.WeakKeyDictionary[Peers, Ring | None]" = weakref.WeakKeyDictionary()


class Piece(NamedTuple):
    """``write`` fills this rank's slot. Later, ``read`` gets every rank's. Slots are bytes."""

    write: Callable[[Tensor], object]
    read: Callable[[Sequence[Tensor]], object]


class Ring:
    """There is no thread: pieces are read when a slot is needed, or a handle is waited for."""

    def __init__(self, peers: Peers, links: Links, segments: Sequence[Tensor]) -> None:
        self._peers, self._links = weakref.proxy(peers), links
        self._slots = list(zip(*(each.split(SLOT_BYTES) for each in segments), strict=True))
        self._unread: deque[Callable[[Sequence[Tensor]], object]] = deque()
        self._posted = 0

    def post(self, pieces: Iterable[Piece]) -> Handle:
        """Blocks while this rank is more than ``DEPTH`` pieces ahead of another."""
        with self._whole():
            for write, read in pieces:
                self._read_up_to(self._posted + 1 - DEPTH)
                write(self._slots[self._posted % len(self._slots)][self._peers.rank])
                self._links.signal()
                self._unread.append(read)
                self._posted += 1
        return Handle(partial(self._finish, self._posted))

    def _finish(self, count: int) -> None:
        with self._whole():
            self._read_up_to(count)

    def _read_up_to(self, count: int) -> None:
        while (number := self._posted - len(self._unread)) < count:
            self._wait_for(number + 1)
            self._unread.popleft()(self._slots[number % len(self._slots)])

    def _wait_for(self, signals: int) -> None:
        peers, links = self._peers, self._links
        limit = timeout_seconds()
        warn_at = min(WARN_SECONDS, limit / 2)
        if not links.has_signals(signals, warn_at):
            who = name_ranks(links.short_of(signals))
            message = f"Rank {peers.rank} has waited {warn_at:g} seconds for {who} in a collective."
            warnings.warn(f"{message} {EVERY_RANK}", RuntimeWarning, stacklevel=1)
            if not links.has_signals(signals, limit - warn_at):
                raise peers.lost_collective()
        if elsewhere := links.short_of(signals):
            raise peers.fail(
                f"Rank {peers.rank} is in a collective that {name_ranks(elsewhere)} never started, "
                f"because a call failed halfway there, or was left out. {EVERY_RANK}"
            )

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """After half a collective the ranks' pieces no longer match, so none may follow."""
        self._peers.check_contact()
        try:
            yield
        except ConnectionError as error:
            raise self._peers.lost_collective() from error
        except BaseException as error:
            self._peers.fail(f"A collective was cut short by {type(error).__name__}.")
            raise


def ring_of(peers: Peers) -> Ring | None:
    """None on all ranks, unless all can share memory. The first call is collective."""
    if peers not in _rings:
        links = peers.link_up(_DOING)
        _rings[peers] = None if links is None else _open(peers, links)
    return _rings[peers]


def _open(peers: Peers, links: Links) -> Ring | None:
    exchange = partial(peers.exchange, doing=_DOING)
    files: dict[int, int] = {}
    segments = []
    try:
        is_reserved = False
        with contextlib.suppress(OSError, AttributeError):
            # It has no name to open or to leave behind, and doesn't count against /dev/shm.
            mine = files[peers.rank] = os.memfd_create("distopt")
            os.fchmod(mine, 0o600)
            # Without this, a lack of memory would only show at the first write, as SIGBUS.
            os.posix_fallocate(mine, 0, SEGMENT_BYTES)
            is_reserved = True
        if not all_say(is_reserved, exchange):
            return None
        files |= links.swap_files(mine, timeout_seconds())
        with contextlib.suppress(OSError), torch.inference_mode(False):
            maps = [mmap.mmap(files[rank], SEGMENT_BYTES) for rank in sorted(files)]
            segments = [torch.frombuffer(each, dtype=torch.uint8) for each in maps]
    finally:
        for file in files.values():
            os.close(file)
    return Ring(peers, links, segments) if all_say(len(segments) == peers.size, exchange) else None
