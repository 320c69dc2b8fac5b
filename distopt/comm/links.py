"""Unix sockets between ranks on one Linux host.

A message takes microseconds and no helper thread, a rank's end is seen at once, and an open file
can be handed over. The addresses are abstract: they leave no file, and end at the network
namespace.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable

#: Sends a few bytes to every rank by other means, and returns theirs.
Exchange = Callable[[bytes], list[bytes]]

_SIGNAL = b"!"
_LONGEST_BYTES = 4096
_CREDENTIALS = struct.Struct("iII")


class Links:
    """Carries signals, which are only counted, and records, which are longer than one byte.

    A rank that has closed its end raises ``ConnectionError`` here, once all that it sent is read.
    """

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets = sockets
        self._signals = dict.fromkeys(sockets, 0)
        self._records: dict[int, deque[bytes]] = {rank: deque() for rank in sockets}
        self.close = weakref.finalize(self, _close, list(sockets.values()), os.getpid())

    def send(self, record: bytes) -> None:
        for link in self._sockets.values():
            link.send(record, socket.MSG_NOSIGNAL)

    def signal(self) -> None:
        self.send(_SIGNAL)

    def has_records(self, seconds: float) -> bool:
        """Whether every other rank's next record arrives in time."""
        return self._read_until(lambda rank: bool(self._records[rank]), seconds)

    def take_records(self) -> dict[int, bytes]:
        return {rank: records.popleft() for rank, records in self._records.items()}

    def has_signals_now(self, count: int) -> bool:
        """Whether every other rank has sent so many. The quick way, for when they usually have."""
        for rank, signals in self._signals.items():
            if signals < count and not self._records[rank]:
                self._read_one(rank)
        return min(self._signals.values()) >= count

    def has_signals(self, count: int, seconds: float) -> bool:
        """Whether every other rank has sent so many in time, or has sent a record instead."""
        return self._read_until(
            lambda rank: self._signals[rank] >= count or bool(self._records[rank]), seconds
        )

    def short_of(self, count: int) -> list[int]:
        """The ranks that have sent fewer signals."""
        return [rank for rank, signals in self._signals.items() if signals < count]

    def swap_files(self, mine: int, seconds: float) -> dict[int, int]:
        """Hand a file descriptor to every rank. A rank is left out if its own can't be opened."""
        for link in self._sockets.values():
            socket.send_fds(link, [_SIGNAL], [mine], socket.MSG_NOSIGNAL)
        theirs = {}
        for rank, link in self._sockets.items():
            if _readable([link], seconds) and (files := socket.recv_fds(link, 1, 1)[1]):
                os.set_inheritable(files[0], False)
                theirs[rank] = files[0]
        return theirs

    def _read_until(self, is_ready: Callable[[int], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while late := [link for r, link in self._sockets.items() if not self._read(r, is_ready)]:
            if not _readable(late, deadline - time.monotonic()):
                return False
        return True

    def _read(self, rank: int, is_ready: Callable[[int], bool]) -> bool:
        while not is_ready(rank):
            if not self._read_one(rank):
                return False
        return True

    def _read_one(self, rank: int) -> bool:
        """False if nothing has arrived."""
        try:
            message = self._sockets[rank].recv(_LONGEST_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            # Linux reports this ahead of the messages that are still queued.
            return True
        if not message:
            raise ConnectionError(f"Rank {rank} has closed its link.")
        if message == _SIGNAL:
            self._signals[rank] += 1
        else:
            self._records[rank].append(message)
        return True


def open_links(rank: int, size: int, exchange: Exchange) -> Links | None:
    """Link every pair of ranks. None on all ranks, if any pair can't be. Collective."""
    sockets: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as stack:
        address = b""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                listener = stack.enter_context(_new_socket())
                listener.bind(f"\0distopt-{secrets.token_hex(16)}")
                listener.listen(size)
                address = listener.getsockname()
        addresses = exchange(address)
        if not all(addresses):
            return None
        with contextlib.suppress(OSError):
            _call_lower_ranks(rank, addresses, sockets)
        if all_say(len(sockets) == rank, exchange):
            with contextlib.suppress(OSError):
                _answer_higher_ranks(listener, sockets)
            if all_say(len(sockets) == size - 1, exchange):
                for link in sockets.values():
                    link.setblocking(True)
                return Links(dict(sorted(sockets.items())))
    _close(list(sockets.values()), os.getpid())
    return None


def all_say(yes: bool, exchange: Exchange) -> bool:
    return all(exchange(b"yes" if yes else b""))


def _new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.setblocking(False)
    return link


def _call_lower_ranks(rank: int, addresses: list[bytes], sockets: dict[int, socket.socket]) -> None:
    for other in range(rank):
        with _new_socket() as link:
            link.connect(addresses[other])
            if not _is_same_user(link):
                return
            link.send(str(rank).encode())
            sockets[other] = link.dup()


def _answer_higher_ranks(listener: socket.socket, sockets: dict[int, socket.socket]) -> None:
    """All have called by now, so this ends in ``BlockingIOError``."""
    while True:
        # An abstract address has no permissions: anyone on the host may have called.
        with listener.accept()[0] as link, contextlib.suppress(BlockingIOError, ValueError):
            if _is_same_user(link):
                caller = int(link.recv(16, socket.MSG_DONTWAIT))
                sockets[caller] = link.dup()


def _is_same_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _readable(links: list[socket.socket], seconds: float) -> bool:
    poll = select.poll()
    for link in links:
        poll.register(link, select.POLLIN)
    return bool(poll.poll(min(max(seconds, 0) * 1000, 2**31 - 1)))


def _close(links: list[socket.socket], owner: int) -> None:
    for link in links:
        # A forked child, such as a DataLoader's, holds the same link, and would keep it open.
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        link.close()
