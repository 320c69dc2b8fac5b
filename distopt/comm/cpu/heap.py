"""Keeping the holes in the host's heap from adding up.

glibc rarely fits one of torch's aligned tensors into the hole that another of the same size has
left. Dropping gradients one by one can so hold on to hundreds of megabytes that nothing uses.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

_LEAST_SLACK_BYTES = 2**26
_PAGES = Path("/proc/self/statm")


class HeapTrimmer:
    """Acts only when the process is larger than it has ever had to be.

    Pages that are given back cost a fault when they are used again. A loop with large activations
    still trims a few times a step. Without glibc this does nothing.
    """

    def __init__(self) -> None:
        self._needed, self._slack = 0, _LEAST_SLACK_BYTES
        self._trim: Callable[[int], int] | None = None
        if sys.platform == "linux" and _PAGES.exists():
            self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def trim_if_grown(self) -> None:
        if self._trim is None or (before := _resident_bytes()) <= self._needed + self._slack:
            return
        self._trim(0)
        after = _resident_bytes()
        self._needed = max(self._needed, after)
        # A loop that frees much, as large activations do, will soon want it back.
        self._slack = max(self._slack, (before - after) // 2)


def _resident_bytes() -> int:
    return int(_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE
