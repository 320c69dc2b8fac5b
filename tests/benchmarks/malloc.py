"""Settings of glibc's allocator, which decide much of a CPU step's time and memory."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8

SETTINGS = {
    "default": {},
    # Freed memory is kept, so a tensor that is made anew in each step costs no page faults.
    "fast": {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1, M_ARENA_MAX: 1},
    # A freed tensor goes back to the system at once, so holes in the heap don't count.
    "lean": {M_MMAP_THRESHOLD: 2**16},
}


def tune(name):
    for option, value in SETTINGS[name].items():
        if platform.libc_ver()[0] != "glibc" or not ctypes.CDLL(None).mallopt(option, value):
            raise RuntimeError(f"The malloc setting {name!r} needs glibc.")
