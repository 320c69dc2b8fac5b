"""What torchrun, Open MPI and Slurm tell a process about its job, through variables."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
# Slurm numbers its own steps (the batch script, the interactive shell) from here up.
FIRST_RESERVED_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    """One process's place in a job. ``address`` is rank 0's host, where it is known."""

    starter: str
    rank: int
    world_size: int
    local_rank: int
    address: str | None
    port: int

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(
                f"The variables of {self.starter} give rank {self.rank} in a world of "
                f"{self.world_size}. Ranks count from 0: correct or unset the variables."
            )


def read_placement(variables: Mapping[str, str]) -> Placement | None:
    """The place that a starter gave this process, or ``None`` for a plain process."""
    # Innermost first: torchrun may run under mpirun, and either inside a Slurm job.
    return _torchrun(variables) or _open_mpi(variables) or _slurm(variables)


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
    outer = {"OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_RANK", "SLURM_LOCALID": "SLURM_PROCID"}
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
    )


def _open_mpi(variables: Mapping[str, str]) -> Placement | None:
    if not variables.get("OMPI_COMM_WORLD_SIZE"):
        return None
    rank = _number(variables, "OMPI_COMM_WORLD_RANK")
    world_size = _number(variables, "OMPI_COMM_WORLD_SIZE")
    one_host = _number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE", default=1) == world_size
    job = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid", "")
    return Placement(
        starter="mpirun",
        rank=rank,
        world_size=world_size,
        local_rank=_number(variables, "OMPI_COMM_WORLD_LOCAL_RANK", default=rank),
        address=variables.get("MASTER_ADDR") or (LOOPBACK if one_host else None),
        port=_number(variables, "MASTER_PORT", default=_port_of(job)),
    )


def _slurm(variables: Mapping[str, str]) -> Placement | None:
    if not _is_slurm_task(variables):
        return None
    rank = _number(variables, "SLURM_PROCID")
    hosts = _text(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    job = f"{_text(variables, 'SLURM_JOB_ID')}.{_text(variables, 'SLURM_STEP_ID')}"
    return Placement(
        starter="Slurm",
        rank=rank,
        world_size=_number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        local_rank=_number(variables, "SLURM_LOCALID", default=rank),
        address=variables.get("MASTER_ADDR") or first_host(hosts) or None,
        port=_number(variables, "MASTER_PORT", default=_port_of(job)),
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
