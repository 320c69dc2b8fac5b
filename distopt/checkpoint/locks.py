"""File locks. They end with the process, so a kill leaves none behind."""

import sys
from typing import BinaryIO


def try_lock(file: BinaryIO, *, shared: bool = False) -> bool:
    """False if it is taken. A system without locks counts as free."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
