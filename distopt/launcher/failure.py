"""Say why a launch failed: the first cause, not the errors that followed from it."""

import os
import re
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence

from distopt.comm.control import LostContactError
from distopt.launcher.messages import Exited, Outcome, Raised, Returned
from distopt.launcher.notebook import name_cells
from distopt.launcher.stacks import LAUNCHER_FOLDER

# How gloo, NCCL and RPC's TensorPipe say that the other end has gone.
LOST_PEER = re.compile(
    r"(gloo|nccl).*(connection (closed|reset|refused)|broken pipe|socket (unexpectedly )?closed"
    r"|remote process exit)|originated at tensorpipe",
    re.IGNORECASE | re.DOTALL,
)
# torch's RPC starts a remote exception's text with a line that only says where.
REMOTE_ERROR = re.compile(r"^(?:\w+: )?On WorkerInfo\(id=\d+, name=(.*)\):\n")
SIGNAL_HINTS = {
    "SIGKILL": (
        "That is how the system ends a process when it runs out of memory. "
        "Try fewer ranks, a smaller model or batch, or a higher ZeRO stage."
    ),
    "SIGSEGV": "That is a segmentation fault: compiled code used memory that isn't its own.",
    "SIGBUS": "That is a bus error. Most often shared memory (/dev/shm) is full.",
    "SIGABRT": "Compiled code gave up. The rank's last output may say why.",
}


class WorkerError(RuntimeError):
    """A rank raised, crashed, left early or ran out of time, and ``launch`` stopped them all.

    The first line of the text gives the first cause. The rest shows where, with source lines.

    Attributes:
        rank: The rank that failed first, or ``None`` after a timeout.

    Example:
        >>> import distopt
        >>> try:
        ...     distopt.launch(lambda: 1 / distopt.rank(), world_size=2)
        ... except distopt.WorkerError as error:
        ...     print(str(error).splitlines()[0])
        rank 0 raised ZeroDivisionError: division by zero
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def describe_exception(error: BaseException, time: float) -> Raised:
    """In a rank: turn an exception into text, because not every exception can be pickled."""
    frames = error.__traceback__
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == LAUNCHER_FOLDER:
        frames = frames.tb_next
    first_line = REMOTE_ERROR.sub(r"On \1: ", _message(error)).strip().partition("\n")[0]
    if len(first_line) > 300:  # the traceback has all of it
        first_line = first_line[:300] + "..."
    return Raised(
        time=time,
        summary=f"{type(error).__name__}: {first_line}".removesuffix(": "),
        traceback="".join(traceback.format_exception(type(error), error, frames)),
        lost_peer=_lost_peer(error),
    )


def _lost_peer(error: BaseException | None) -> bool:
    for _ in range(10):  # a chain of causes may be a loop
        if error is None:
            break
        if isinstance(error, LostContactError):
            return True
        if isinstance(error, RuntimeError) and LOST_PEER.search(_message(error)[:2000]):
            return True
        error = error.__cause__ or error.__context__
    return False


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def is_cause(outcome: Outcome) -> bool:
    """Whether an outcome is a failure that needs no other to explain it."""
    return isinstance(outcome, Exited) or (isinstance(outcome, Raised) and not outcome.lost_peer)


def explain_failure(outcomes: Mapping[int, Outcome], stack_of: Callable[[int], str]) -> WorkerError:
    """Pick the first cause from the ``outcomes``, which are in the order of their arrival."""
    raised = sorted(
        ((rank, outcome) for rank, outcome in outcomes.items() if isinstance(outcome, Raised)),
        key=lambda item: (item[1].lost_peer, item[1].time),
    )
    for rank, outcome in outcomes.items():
        if isinstance(outcome, Exited):
            return _error(_describe_exit(rank, outcome.code), stack_of(rank), rank)
        if is_cause(outcome):
            break
    rank, first = raised[0]
    returned = [peer for peer, outcome in outcomes.items() if isinstance(outcome, Returned)]
    if first.lost_peer and returned:
        headline = (
            f"{_ranks(returned)} returned while rank {rank} still waited in a collective. Every "
            "rank must make the same collective calls: look for an early return, or for loops "
            "of different lengths."
        )
        return _error(headline, f"On rank {rank}:\n{first.traceback}", returned[0])
    return _error(f"rank {rank} raised {first.summary}", first.traceback, rank)


def explain_timeout(
    seconds: float, stacks: Mapping[int, str], outcomes: Mapping[int, Outcome]
) -> WorkerError:
    """Show where each rank is. ``stacks`` holds those that have no outcome."""
    ranks_at: dict[str, list[int]] = {}
    for rank in sorted({*stacks, *outcomes}):
        outcome = outcomes.get(rank)
        if isinstance(outcome, Raised):
            place = f"raised:\n{outcome.traceback}"
        elif outcome is not None:
            place = "had returned.\n"
        elif stacks[rank]:
            place = f"stuck at:\n{stacks[rank]}"
        else:
            place = "gave no stack: still starting, or suspended.\n"
        ranks_at.setdefault(place, []).append(rank)
    places = "\n".join(f"{_ranks(ranks)} {place}" for place, ranks in ranks_at.items())
    return _error(f"The launch timed out: it ran past its timeout of {seconds:g} s.", places, None)


def _describe_exit(rank: int, code: int) -> str:
    if code >= 0:
        return f"rank {rank} exited with code {code} before its function returned."
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(-code, f"signal {-code}")
    return f"rank {rank} was killed by {name}. {SIGNAL_HINTS.get(name, '')}".rstrip()


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def _error(headline: str, details: str, rank: int | None) -> WorkerError:
    return WorkerError(f"{headline}\n\n{name_cells(details)}".rstrip(), rank)
