"""What Linux sees of this process: its memory, and the bytes that it writes."""

import re
from pathlib import Path


def _number(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def _status(field):
    return 1024 * _number("status", field)


def now():
    return _status("VmRSS")


def peak():
    """Since the last ``reset_peak``."""
    return _status("VmHWM")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def own_peak():
    """As ``peak``, without mapped files, and with shared pages divided among their users.

    That is anonymous RSS plus shared PSS. Linux keeps a peak only of the whole, so this holds
    where files and shared pages have stayed mapped since the peak.
    """
    shared = 1024 * _number("smaps_rollup", "Pss_Shmem")
    return peak() - _status("RssFile") - _status("RssShmem") + shared


def written():
    """To files, pipes and gloo's sockets, so far."""
    return _number("io", "wchar")
