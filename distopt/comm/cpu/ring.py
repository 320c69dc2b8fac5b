"""A bounded ring of shared memory, through which the ranks of one host pass pieces of tensors.

Each rank writes only its own segment, and signals each piece. All ranks post the same pieces.

Invariant: a rank reads piece n - DEPTH before it writes piece n. So its signal for n also says that
it has read n - DEPTH, and after 2 * DEPTH pieces a slot is free without any further message.
"""

import contextlib
import functools
import mmap
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from distopt.comm.control import EVERY_RANK, ControlChannel, name_ranks
from distopt.comm.handles import Handle
from distopt.comm.links import Links, all_say
from distopt.comm.timeout import patience, timeout_seconds

# A piece is still in the cache when it is read, and a rank may run a few ahead of the others.
SLOT_BYTES = 2**20
DEPTH = 2
SEGMENT_BYTES = 2 * DEPTH * SLOT_BYTES

_T = TypeVar("_T")
_VIEWS_KEPT = 1024
_DOING = "the set-up of shared memory"
_rings: "weakref.WeakKeyDictionary[ControlChannel, Ring | None]" = weakref.WeakKeyDictionary()


class Piece(NamedTuple):
    """Both get a slot's number: ``write`` to fill this rank's, and later ``read`` the others'."""

    write: Callable[[int], object]
    read: Callable[[int], object]


class Ring:
    """There is no thread: pieces are read when a slot is needed, or a handle is waited for.

    Attributes:
        view: Gives a tensor on ``(slot, rank, first byte, bytes, dtype)``.
    """

    def __init__(self, channel: ControlChannel, links: Links, segments: Sequence[Tensor]) -> None:
        self._channel, self._links = weakref.proxy(channel), links
        # Every step asks for the same views, and making one takes a tenth of a piece's time.
        self.view = functools.lru_cache(_VIEWS_KEPT)(functools.partial(_view, segments))
        self._unread: deque[Callable[[int], object]] = deque()
        self._posted = 0

    def post(self, pieces: Iterable[Piece]) -> Handle:
        """Blocks while this rank is more than ``DEPTH`` pieces ahead of another."""
        self._whole(self._post, pieces)
        return Handle(functools.partial(self._whole, self._read_up_to, self._posted))

    def _post(self, pieces: Iterable[Piece]) -> None:
        for write, read in pieces:
            self._read_up_to(self._posted + 1 - DEPTH)
            write(self._posted % (2 * DEPTH))
            self._links.signal()
            self._unread.append(read)
            self._posted += 1

    def _read_up_to(self, count: int) -> None:
        while (number := self._posted - len(self._unread)) < count:
            if not self._links.has_signals_now(number + 1):
                self._wait_for(number + 1)
            self._unread.popleft()(number % (2 * DEPTH))

    def _wait_for(self, signals: int) -> None:
        channel, links, (warn_at, limit) = self._channel, self._links, patience()
        if not links.has_signals(signals, warn_at):
            who = name_ranks(links.short_of(signals))
            message = (
                f"Rank {channel.rank} has waited {warn_at:g} seconds for {who} in a collective."
            )
            warnings.warn(f"{message} {EVERY_RANK}", RuntimeWarning, stacklevel=1)
            if not links.has_signals(signals, limit - warn_at):
                raise channel.lost_collective()
        if elsewhere := links.short_of(signals):
            raise channel.fail(
                f"Rank {channel.rank} is in a collective that {name_ranks(elsewhere)} never "
                f"started, because a call failed halfway there, or was left out. {EVERY_RANK}"
            )

    def _whole(self, work: Callable[[_T], None], argument: _T) -> None:
        """After half a collective the ranks' pieces no longer match, so none may follow."""
        self._channel.check_contact()
        try:
            work(argument)
        except ConnectionError as error:
            raise self._channel.lost_collective() from error
        except BaseException as error:
            self._channel.fail(f"A collective was cut short by {type(error).__name__}.")
            raise


def _view(
    segments: Sequence[Tensor], slot: int, rank: int, start: int, nbytes: int, dtype: torch.dtype
) -> Tensor:
    # It is kept, and one that was made in inference mode could not be written outside.
    with torch.inference_mode(False):
        return segments[rank].narrow(0, slot * SLOT_BYTES + start, nbytes).view(dtype)


def ring_of(channel: ControlChannel) -> Ring | None:
    """None on all ranks, unless all can share memory. The first call is collective."""
    if channel not in _rings:
        links = channel.link_up(_DOING)
        _rings[channel] = None if links is None else _open(channel, links)
    return _rings[channel]


def _open(channel: ControlChannel, links: Links) -> Ring | None:
    exchange = functools.partial(channel.exchange, doing=_DOING)
    files: dict[int, int] = {}
    segments = []
    try:
        is_reserved = False
        with contextlib.suppress(OSError, AttributeError):
            # It has no name to open or to leave behind, and doesn't count against /dev/shm.
            mine = files[channel.rank] = os.memfd_create("distopt")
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
    return (
        Ring(channel, links, segments) if all_say(len(segments) == channel.size, exchange) else None
    )
