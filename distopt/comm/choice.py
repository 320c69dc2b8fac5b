"""Which process group and which transport a caller gets."""

import os
import warnings
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from distopt.comm.gloo import GlooTransport
from distopt.comm.native import NativeTransport
from distopt.comm.peers import Peers
from distopt.comm.ring import ring_of
from distopt.comm.shm import ShmTransport
from distopt.comm.transport import Transport
from distopt.comm.world import expected_world_size


def _shm_or_gloo(peers: Peers, group: "dist.ProcessGroup | None") -> Transport:
    """Collective. Either all ranks get shared memory, or none does."""
    if peers.size == 1:
        return GlooTransport(peers, group)
    if (ring := ring_of(peers)) is not None:
        return ShmTransport(peers, group, ring)
    if _forced() == "shm":
        warnings.warn(
            "DISTOPT_TRANSPORT is 'shm', but gloo is used: the ranks aren't all on one Linux host "
            "and in one network namespace, or one of them is out of memory or of open files.",
            RuntimeWarning,
            stacklevel=2,
        )
    return GlooTransport(peers, group)


TRANSPORTS: dict[str, Callable[[Peers, "dist.ProcessGroup | None"], Transport]] = {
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


def choose_transport(group: "dist.ProcessGroup | None", devices: Iterable[torch.device]) -> str:
    """The name of the transport for tensors on ``devices``. ``DISTOPT_TRANSPORT`` forces one."""
    if (forced := _forced()) or group is None:
        return forced or "gloo"
    kinds = {device.type for device in devices}
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    in_use = [backends.get(kind) for kind in kinds]
    if all(in_use) and set(in_use) - {"gloo"}:
        return "native"
    return "shm" if kinds == {"cpu"} else "gloo"


def _forced() -> str:
    forced = os.environ.get("DISTOPT_TRANSPORT", "").strip().lower()
    if forced and forced not in TRANSPORTS:
        raise ValueError(
            f"DISTOPT_TRANSPORT is {forced!r}. Set it to {' or '.join(TRANSPORTS)}, or unset it."
        )
    return forced
