"""Keeps a job on one host off the network. Neither torch's store nor gloo authenticates a peer."""

import contextlib
import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "127.0.0.1"

_GLOO, _NCCL, _RPC = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"

_served: set[int] = set()


def is_loopback(address: str | None) -> bool:
    """By its spelling alone: many hosts resolve their own name to loopback."""
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def host_identity() -> str:
    """Equal for two processes only if they can reach each other over loopback."""
    try:
        # Containers can share a name and a kernel, and still have a network each.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        network = str(uuid.getnode())
    return f"{socket.gethostname()}/{network}"


def keep_on_loopback() -> None:
    """For all that gloo, NCCL and RPC open from now on, unless the user chose an interface."""
    if interface := _loopback_interface():
        for name in (_GLOO, _RPC) if _nccl_is_configured() else (_GLOO, _RPC, _NCCL):
            os.environ[name] = os.environ.get(name) or interface


@contextlib.contextmanager
def gloo_on_loopback(is_one_host: bool) -> Iterator[None]:
    """Only for the groups opened in this block: the process may also be part of a larger job."""
    interface = _loopback_interface() if is_one_host and not os.environ.get(_GLOO) else None
    if interface:
        os.environ[_GLOO] = interface
    try:
        yield
    finally:
        if interface:
            os.environ.pop(_GLOO, None)


def serve_store(port: int) -> dist.TCPStore:
    """A store that listens on loopback alone, where torch's own listens on every interface.

    While it lives, torch's rendezvous in this process shares it, and opens no other on that port.
    Port 0 is a free one.
    """
    if sys.platform == "win32":  # a socket is no file descriptor there
        return dist.TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True)
    try:
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        if port in _served:
            # Most likely ours still, held by a group that was closed. If not, this raises.
            return dist.TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True)
        raise RuntimeError(
            f"The ranks can't meet on port {port}: {os.strerror(error.errno or 0)}. "
            "If another job has that port, choose a different MASTER_PORT or --master_port."
        ) from error
    port = listener.getsockname()[1]
    _served.add(port)
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _loopback_interface() -> str | None:
    if sys.platform == "win32":  # gloo can't bind by interface name there
        return None
    names = (name for _, name in socket.if_nameindex())
    return next((name for name in names if name in ("lo", "lo0")), None)  # Linux, macOS


def _nccl_is_configured() -> bool:
    """NCCL also takes settings from files, which a variable of ours would override."""
    for file in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with contextlib.suppress(OSError), open(os.path.expanduser(file), "rb") as lines:
            if any(line.startswith(_NCCL.encode()) for line in lines):
                return True
    return bool(os.environ.get("NCCL_COMM_ID"))
