"""Pass the hosts' output on in whole lines, so that two hosts never share one."""

import os
import selectors
from dataclasses import dataclass
from typing import IO

_READ_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20


@dataclass
class _Stream:
    target: IO[bytes]
    prefix: bytes
    unfinished: bytes = b""

    def write(self, data: bytes) -> None:
        data = self.unfinished + data
        # A carriage return ends a line too, or a progress bar would show only when it is full.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _LONGEST_LINE:
            end = len(data)
        lines, self.unfinished = data[:end].splitlines(keepends=True), data[end:]
        self.target.write(b"".join(self.prefix + line for line in lines))
        self.target.flush()


class LineMerger:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, source: IO[bytes], target: IO[bytes], prefix: str = "") -> None:
        self._selector.register(source, selectors.EVENT_READ, _Stream(target, prefix.encode()))

    def pump(self, seconds: float) -> bool:
        """Pass on what arrives within ``seconds``, and tell whether anything did."""
        ready = self._selector.select(seconds)
        for source, _ in ready:
            if data := os.read(source.fd, _READ_BYTES):
                source.data.write(data)
            else:
                self._selector.unregister(source.fileobj)
                source.data.write(b"\n" if source.data.unfinished else b"")
        return bool(ready)

    def close(self) -> None:
        self._selector.close()
