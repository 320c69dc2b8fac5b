"""The hosts that a job may use, and their slots: from a hostfile, or else this machine."""

import functools
import itertools
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distopt.comm.devices import survey_gpus
from distopt.comm.environment import MAX_RANKS_A_HOST, MAX_WORLD_SIZE, check_count
from distopt.launcher.cluster.lines import read_lines
from distopt.launcher.launching import DEFAULT_CPU_RANKS

LOCALHOST = "localhost"

# No name can begin with a dash, or mean anything to a shell that ssh's ProxyCommand starts.
_NAME = r"[a-z0-9_][a-z0-9_.-]*"
_LOGIN = re.compile(rf"({_NAME}@)?{_NAME}", re.ASCII | re.IGNORECASE)
# Open MPI's max_slots is a limit for other programs.
_LINE = re.compile(
    r"(?P<login>\S+)\s+slots\s*=\s*(?P<slots>[0-9]{1,99})(\s+max[-_]slots\s*=\s*[0-9]+)?\s*(#.*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Host:
    """A machine with one rank a slot. A slot is named as in ``CUDA_VISIBLE_DEVICES``."""

    login: str
    slots: tuple[str, ...]
    on_cpu: bool = False

    @property
    def name(self) -> str:
        return self.login.rpartition("@")[2]


def read_hostfile(file: Path, visible: str | None) -> list[Host]:
    """The file's hosts, in its order. ``visible`` is ``CUDA_VISIBLE_DEVICES``, for all of them."""
    hosts = []
    first_lines: dict[str, int] = {}
    for line in read_lines(file):
        found = _LINE.fullmatch(line.text)
        if not found or not int(found["slots"]):
            raise line.error("Write a host and its number of ranks, as in 'gpu1 slots=8'.")
        if not _LOGIN.fullmatch(found["login"]):
            raise line.error(
                "A host's name has only letters, digits, '.', '_' and '-', and no '-' at its start."
            )
        if int(found["slots"]) > MAX_RANKS_A_HOST:
            raise line.error(f"Write at most {MAX_RANKS_A_HOST:,} slots for a host.")
        host = Host(found["login"], _numbered(int(found["slots"])))
        first = first_lines.setdefault(host.name.lower(), line.number)
        if first != line.number:
            raise line.error(f"Line {first} has that host already. Keep one of the two.")
        hosts.append(host)
    if not hosts:
        raise ValueError(f"{str(file)!r} names no host. Add a line such as 'gpu1 slots=8'.")
    total = sum(len(host.slots) for host in hosts)
    check_count(f"The number of slots in {str(file)!r}", total, MAX_WORLD_SIZE)
    return hosts if visible is None else _limited_to(visible, hosts)


def this_machine(visible: str | None, cpu_ranks: int | None) -> Host:
    """One slot for each visible GPU. With none, ``cpu_ranks`` slots on the CPU."""
    gpus = _numbered(survey_gpus().usable) if visible is None else _listed_gpus(visible)
    if gpus:
        return Host(LOCALHOST, gpus)
    return Host(LOCALHOST, _numbered(cpu_ranks or DEFAULT_CPU_RANKS), on_cpu=True)


def are_only_here(hosts: Sequence[Host]) -> bool:
    """Whether the job has no other host than this machine, and so needs no ssh."""
    return len(hosts) == 1 and hosts[0].login.lower() in (LOCALHOST, socket.gethostname().lower())


def _limited_to(visible: str, hosts: list[Host]) -> list[Host]:
    gpus = _listed_gpus(visible)
    if not gpus:
        return [replace(host, on_cpu=True) for host in hosts]
    if len(hosts) > 1 and not all(gpu.isdecimal() for gpu in gpus):
        raise ValueError(
            f"CUDA_VISIBLE_DEVICES is {visible!r}, which can't hold on several hosts. "
            "Give the GPUs' numbers, or unset it."
        )
    return [replace(host, slots=gpus[: len(host.slots)]) for host in hosts]


def _listed_gpus(visible: str) -> tuple[str, ...]:
    """As CUDA reads the list: it ends before the first entry that can't be a GPU, such as -1."""
    entries = (entry.strip() for entry in visible.split(","))
    gpus = tuple(itertools.takewhile(re.compile(r"[0-9]+|(GPU|MIG)-.+").fullmatch, entries))
    check_count("The number of GPUs in CUDA_VISIBLE_DEVICES", len(gpus))
    return gpus


@functools.cache
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
