"""Where a rank was when it crashed or ran out of time.

``faulthandler`` writes the stack from C, so it works however stuck or broken the rank is.
"""

import faulthandler
import os
import re
import threading
import traceback
from pathlib import Path

FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U([0-9a-f]{8}))")
LAUNCHER_FOLDER = os.path.dirname(__file__)
# The functions in which a rank waits after its own has returned, and in which torch runs a request.
SERVING, ANSWERING = "serve_until_all_are_done", "_run_function"


def record_stacks(folder: Path, rank: int, *, after: float) -> None:
    """In a rank: write the stack to a file on a fatal signal, and ``after`` so many seconds."""
    file = os.open(_path(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(file)
    if after < threading.TIMEOUT_MAX:
        faulthandler.dump_traceback_later(after, file=file)


def read_stack(folder: Path, rank: int) -> str:
    """In the caller: the rank's main thread as a traceback with source lines, or ``""``.

    The threads that are answering RPC requests follow it.
    """
    try:
        dump = _path(folder, rank).read_text("ascii", "replace")
    except FileNotFoundError:
        return ""
    threads = [FRAME.findall(text) for text in dump.split("(most recent call first):")]
    main_thread = threads[-1]  # the oldest comes last
    is_done = any(function == SERVING for _, _, function in main_thread)
    stack = "  Its function has returned, and it serves RPC.\n" if is_done else _format(main_thread)
    for thread in threads[:-1]:
        if thread and thread[-1][2] == ANSWERING:
            stack += f"answering an RPC request at:\n{_format(thread[:-1])}"
    return stack


def _format(thread: list[tuple[str, str, str]]) -> str:
    frames: list[traceback.FrameSummary] = []
    for escaped_file, line, function in thread:
        file = _unescape(escaped_file)
        if os.path.dirname(file) == LAUNCHER_FOLDER and frames:
            break  # from here on it is our own code, which called the user's
        frames.append(traceback.FrameSummary(file, int(line), _unescape(function)))
    return "".join(traceback.format_list(frames[::-1]))


def _path(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.stack"


def _unescape(text: str) -> str:
    return ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text)
