"""Bring what the ranks print to the caller's streams, each line marked with its rank.

Output goes through files, so a print never blocks, and the last words of a crash survive.
Python's prints from all ranks share one journal, which keeps their order: a line printed before
a barrier comes before a line printed after it. What C code and subprocesses write to
descriptors 1 and 2 goes to a file a rank.
"""

import codecs
import io
import itertools
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STREAMS = {1: "stdout", 2: "stderr"}
RECORD_HEADER = struct.Struct("<IBQ")  # rank, descriptor, length
APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


def _journal_path(folder: Path) -> Path:
    return folder / "journal"


def _descriptor_path(folder: Path, rank: int, descriptor: int) -> Path:
    return folder / f"{rank}.{STREAMS[descriptor]}"


def capture_output(folder: Path, rank: int) -> None:
    """In a rank: send everything that it prints to the files that ``OutputForwarder`` reads."""
    for descriptor, name in STREAMS.items():
        file = os.open(_descriptor_path(folder, rank, descriptor), APPEND)
        os.dup2(file, descriptor)
        os.close(file)
        raw: Any
        if os.name == "posix":
            raw = _JournalWriter(os.open(_journal_path(folder), APPEND), rank, descriptor)
        else:  # appends from several processes can overwrite each other on Windows
            raw = io.FileIO(descriptor, "w", closefd=False)
        text = io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, name, text)


class _JournalWriter(io.RawIOBase):
    def __init__(self, journal: int, rank: int, descriptor: int) -> None:
        self._journal, self._rank, self._descriptor = journal, rank, descriptor
        self.name = f"<{STREAMS[descriptor]}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        data = bytes(data)
        header = RECORD_HEADER.pack(self._rank, self._descriptor, len(data))
        os.write(self._journal, header + data)  # one write, so that records never interleave
        return len(data)


class _Lines:
    """Turns the bytes of one rank's stream into whole, marked lines."""

    def __init__(self, rank: int, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mark = f"[rank {rank}] "
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> str:
        text = self._unfinished + self._decoder.decode(data)
        # A lone \r ends a line too, so that a rank's own progress bar redraws in place.
        *pieces, self._unfinished = re.split(r"(\r\n|\n|\r)", text)
        return "".join(
            end if end == "\r" and not line else self._mark + line + end.replace("\r\n", "\n")
            for line, end in zip(pieces[::2], pieces[1::2], strict=True)
        )

    def finish(self) -> str:
        return self.feed(b"\n") if self._unfinished else ""


class OutputForwarder:
    """In the caller: copies the ranks' new output to ``sys.stdout`` and ``sys.stderr``."""

    def __init__(self, folder: Path, world_size: int, before_printing: Callable[[], None]) -> None:
        sources = [(rank, descriptor) for rank in range(world_size) for descriptor in STREAMS]
        self._before_printing = before_printing
        self._journal = _journal_path(folder).open("x+b", buffering=0)
        self._unread = b""
        self._journal_lines = {source: _Lines(*source) for source in sources}
        self._files = {
            _Lines(*source): _descriptor_path(folder, *source).open("x+b", buffering=0)
            for source in sources
        }

    def forward(self) -> None:
        """Print every line that has been completed since the last call."""
        pieces = [*self._records(), *((lines, file.read()) for lines, file in self._files.items())]
        self._print([(lines.descriptor, lines.feed(data)) for lines, data in pieces if data])

    def close(self) -> None:
        """Print what is left, unfinished lines too."""
        try:
            self.forward()
            every = (*self._journal_lines.values(), *self._files)
            self._print([(lines.descriptor, lines.finish()) for lines in every])
        finally:
            for file in (self._journal, *self._files.values()):
                file.close()

    def _records(self) -> Iterator[tuple[_Lines, bytes]]:
        data, start = self._unread + self._journal.read(), 0
        while (body := start + RECORD_HEADER.size) <= len(data):
            rank, descriptor, length = RECORD_HEADER.unpack_from(data, start)
            if body + length > len(data):
                break
            start = body + length
            yield self._journal_lines[rank, descriptor], data[body:start]
        self._unread = data[start:]

    def _print(self, texts: list[tuple[int, str]]) -> None:
        # One write for each run of a stream: in Jupyter every flush is a message.
        for descriptor, run in itertools.groupby(texts, key=lambda item: item[0]):
            stream = getattr(sys, STREAMS[descriptor])
            if stream is not None and (text := "".join(text for _, text in run)):
                self._before_printing()
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()
