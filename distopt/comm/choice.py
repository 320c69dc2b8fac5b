"""Which process group and which transport a caller gets."""

import os
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

from distopt.comm.control import ControlChannel
from distopt.comm.cpu import GlooTransport, open_shared_memory
from distopt.comm.native import NativeTransport
from distopt.comm.transport import Allocate, Transport
from distopt.comm.world import expected_world_size


def _shm_or_gloo(
    channel: ControlChannel, group: "dist.ProcessGroup | None", allocate: Allocate
) -> Transport:
    """Collective. Either all ranks get shared memory, or none does."""
    if (transport := open_shared_memory(channel, allocate)) is not None:
        return transport
    if forced_transport() == "shm":
        warnings.warn(
            "DISTOPT_TRANSPORT is 'shm', but gloo is used: the ranks aren't all on one Linux host "
            "and in one network namespace, or one of them is out of memory or of open files.",
            RuntimeWarning,
            stacklevel=2,
        )
    return GlooTransport(channel, group, allocate)


TRANSPORTS: dict[str, Callable[..., Transport]] = {
    "native": NativeTransport,
    "gloo": GlooTransport,
    "shm": _shm_or_gloo,
}


def resolve_group(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """The given group, else the world. ``None`` in a plain process."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"process_group is {group!r}, which is no process group that this rank belongs "
                "to. Pass each rank the group that it is a member of."
            )
        return group
    if dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    if expected_world_size() > 1:
        raise RuntimeError(
            f"This process is one of {expected_world_size()} ranks, but it has no process group, "
            "so each rank would train alone. Call distopt.init() first."
        )
    return None


def choose_transport(
    group: "dist.ProcessGroup | None", device: torch.device, *, shm: bool = True
) -> str:
    """The name of the transport for tensors on ``device``.

    ``DISTOPT_TRANSPORT`` forces one. A device that the group has no backend for, such as the CPU
    in a group of NCCL alone, takes connections of our own.
    """
    forced = forced_transport()
    if group is None:
        return "gloo"
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    backend = backends.get(device.type)
    if forced and (backend or forced != "native"):
        return forced
    # Of the other backends, MPI can't take a mean.
    if backend not in (None, "gloo", "mpi"):
        return "native"
    return "shm" if shm and device.type == "cpu" else "gloo"


def forced_transport() -> str:
    forced = os.environ.get("DISTOPT_TRANSPORT", "").strip().lower()
    if forced and forced not in TRANSPORTS:
        raise ValueError(
            f"DISTOPT_TRANSPORT is {forced!r}. Set it to {' or '.join(TRANSPORTS)}, or unset it."
        )
    return forced
