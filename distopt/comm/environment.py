"""What torchrun, an MPI's launcher and Slurm tell a process about its job, through variables."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distopt.comm.loopback import LOOPBACK, is_loopback

DEFAULT_PORT = 29500
# Far above any real job. A larger count is a slip, and would exhaust the memory before it failed.
MAX_WORLD_SIZE = 2**20
MAX_RANKS_A_HOST = 1024
# Slurm numbers its own steps (the batch script, the interactive shell) from here up.
FIRST_RESERVED_SLURM_STEP = 0xFFFFFFF0


class _Mpi(NamedTuple):
    """An MPI's launcher, and the names of its variables. ``hint`` shows how to pass one."""

    starter: str
    hint: str
    rank: str
    size: str
    local_rank: str
    local_size: str


def _comm_world(prefix: str) -> list[str]:
    return [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]


_OPEN_MPI = _Mpi("mpirun", " (mpirun -x MASTER_ADDR=...)", *_comm_world("OMPI"))
_MVAPICH = [
    _Mpi("mpirun_rsh", " (mpirun_rsh ... MASTER_ADDR=... python)", *_comm_world(prefix))
    for prefix in ("MV2", "MVP")
]
# Hydra is the mpiexec of MPICH, Intel MPI and MVAPICH.
_HYDRA = _Mpi(
    "mpiexec",
    " (mpiexec -genv MASTER_ADDR ...)",
    *("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_OTHER_PMI = _Mpi("mpiexec", "", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
# Launchers that give only these leave it to an MPI library to ask for the world size.
_BARE_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")
# Hydra has no number for its job, so that of the batch system stands in.
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


@dataclass(frozen=True)
class Placement:
    """One process's place in a job.

    Attributes:
        address: Rank 0's host, where it is known.
        local_size: The ranks on this host, or 0 if the starter doesn't say.
        hint: How to give the starter a ``MASTER_ADDR``.
    """

    starter: str
    rank: int
    world_size: int
    local_rank: int
    address: str | None
    port: int
    local_size: int = 0
    hint: str = ""

    def __post_init__(self) -> None:
        check_count(f"The world size from {self.starter}", self.world_size, MAX_WORLD_SIZE)
        if self.rank >= self.world_size:
            raise ValueError(
                f"The variables of {self.starter} give rank {self.rank} in a world of "
                f"{self.world_size}. Ranks count from 0: correct or unset the variables."
            )

    @property
    def is_on_one_host(self) -> bool:
        """Whether the variables show it. Ranks can share a host without that."""
        return self.local_size == self.world_size if self.local_size else is_loopback(self.address)


def check_count(what: str, count: int, most: int = MAX_RANKS_A_HOST) -> None:
    """Refuse a number of ranks before anything is made for each of them."""
    if count > most:
        where = "on one host" if most == MAX_RANKS_A_HOST else "in a job"
        raise ValueError(f"{what} is above the limit of {most:,} ranks {where}. Lower it.")


def read_placement(variables: Mapping[str, str]) -> Placement | None:
    """The place that a starter gave this process, or ``None`` for a plain process."""
    # Innermost first: torchrun may run under mpirun, and either inside a Slurm job.
    return _torchrun(variables) or _mpi(variables) or _slurm(variables) or _other_mpi(variables)


def read_local_rank(variables: Mapping[str, str], world_size: int) -> int | None:
    """The local rank that the variables give a member of an open group, if they give one."""
    placement = read_placement(variables)
    # A starter that announced fewer ranks has started our parent, whose variables these are.
    is_ours = placement is not None and placement.world_size >= world_size
    if placement is not None and placement.starter == "torchrun":
        names = _local_names(variables, placement.rank) if is_ours else []
    elif placement is not None and is_ours:
        return placement.local_rank
    else:
        names = ["LOCAL_RANK"]
    return _number(variables, *names) if _text(variables, *names).strip() else None


def _local_names(variables: Mapping[str, str], rank: int) -> list[str]:
    """An outer starter's local rank counts unless it gave its process another rank than ours."""
    outer = {mpi.local_rank: mpi.rank for mpi in (_OPEN_MPI, *_MVAPICH, _HYDRA)}
    outer["SLURM_LOCALID"] = "SLURM_PROCID"
    ours = (local for local, name in outer.items() if _text(variables, name) in ("", str(rank)))
    return ["LOCAL_RANK", *ours]


def _torchrun(variables: Mapping[str, str]) -> Placement | None:
    if not (variables.get("RANK") and variables.get("WORLD_SIZE")):
        return None
    rank, world_size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    return Placement(
        starter="torchrun",
        rank=rank,
        world_size=world_size,
        local_rank=_number(variables, *_local_names(variables, rank), default=rank),
        address=variables.get("MASTER_ADDR") or None,
        port=_number(variables, "MASTER_PORT", default=DEFAULT_PORT),
        local_size=_number(variables, "LOCAL_WORLD_SIZE", default=0),
    )


def _mpi(variables: Mapping[str, str]) -> Placement | None:
    for mpi in (_OPEN_MPI, *_MVAPICH):
        if variables.get(mpi.size):
            return _from_mpi(variables, mpi)
    # srun can set PMI_SIZE too, but never this.
    if not variables.get(_HYDRA.local_size):
        return None
    if not variables.get(_HYDRA.size):
        raise _no_world_size(_HYDRA.local_size)
    return _from_mpi(variables, _HYDRA)


def _other_mpi(variables: Mapping[str, str]) -> Placement | None:
    if variables.get(_OTHER_PMI.size):
        return _from_mpi(variables, _OTHER_PMI)
    for name in _BARE_RANKS:
        # A process that is alone, such as a batch system's shell, may be called rank 0 too.
        if variables.get(name, "") not in ("", "0"):
            raise _no_world_size(name)
    return None


def _no_world_size(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} shows that an MPI launcher started this process, but no variable gives the number "
        "of ranks, so each would train alone. Leave out mpiexec's -pmi-port, or set RANK, "
        "WORLD_SIZE and MASTER_ADDR for each rank. To run alone, set RANK=0 WORLD_SIZE=1."
    )


def _from_mpi(variables: Mapping[str, str], mpi: _Mpi) -> Placement:
    rank, world_size = _number(variables, mpi.rank), _number(variables, mpi.size)
    local_size = _number(variables, mpi.local_size, default=0)
    return Placement(
        starter=mpi.starter,
        rank=rank,
        world_size=world_size,
        local_rank=_number(variables, mpi.local_rank, default=rank),
        address=variables.get("MASTER_ADDR") or (LOOPBACK if local_size == world_size else None),
        port=_number(variables, "MASTER_PORT", default=_port_of(_text(variables, *_JOB_NAMES))),
        local_size=local_size,
        hint=mpi.hint,
    )


def _slurm(variables: Mapping[str, str]) -> Placement | None:
    if not _is_slurm_task(variables):
        return None
    rank = _number(variables, "SLURM_PROCID")
    hosts = _text(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    job = f"{_text(variables, 'SLURM_JOB_ID')}.{_text(variables, 'SLURM_STEP_ID')}"
    world_size = _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return Placement(
        starter="Slurm",
        rank=rank,
        world_size=world_size,
        local_rank=_number(variables, "SLURM_LOCALID", default=rank),
        address=variables.get("MASTER_ADDR") or first_host(hosts) or None,
        port=_number(variables, "MASTER_PORT", default=_port_of(job)),
        local_size=world_size if hosts and first_host(hosts) == hosts else 0,
    )


def _is_slurm_task(variables: Mapping[str, str]) -> bool:
    """Whether srun started this process as one of its tasks.

    A batch script and an interactive shell also see the job's task count, but run alone.
    """
    counted = _text(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if not (counted and variables.get("SLURM_PROCID")):
        return False
    if step := variables.get("SLURM_STEP_ID"):
        return step.isdecimal() and int(step) < FIRST_RESERVED_SLURM_STEP
    return variables.get("ENVIRONMENT") != "BATCH"


def first_host(hosts: str) -> str:
    """The first name in a Slurm host list: ``gpu[03-05,09],login`` gives ``gpu03``."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _port_of(job: str) -> int:
    """A port on which a job's ranks agree, below the range that the system hands out."""
    return 20000 + zlib.crc32(job.encode()) % 10000


def _text(variables: Mapping[str, str], *names: str) -> str:
    return next((variables[name] for name in names if variables.get(name)), "")


def _number(variables: Mapping[str, str], *names: str, default: int | None = None) -> int:
    """The first of ``names`` that is set, as a whole number."""
    for name in names:
        if text := variables.get(name, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
            return int(text)
    if default is None:
        raise ValueError(f"{names[0]} is not set, though the job's other variables are. Set it.")
    return default
