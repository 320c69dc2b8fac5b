"""``launch(rpc=True)``: start torch's RPC on a rank, and serve until every rank is done."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist

from distopt.comm.timeout import timeout_seconds
from distopt.launcher.messages import Setup
from distopt.launcher.shipping import Definitions
from distopt.rpc.calls import is_running, torch_rpc

_definitions: Definitions = {}


def start_rpc(setup: Setup, definitions: Definitions) -> None:
    """Returns once all ranks have called it, so no request finds a rank without ``definitions``."""
    rpc = torch_rpc()
    _send_by_reference(definitions)

    # A file:// address can't spell every folder's name.
    def meet(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.FileStore(str(setup.folder / "rpc-store"), -1), setup.rank, setup.world_size

    dist.register_rendezvous_handler("distopt", meet)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method="distopt://",
        rpc_timeout=timeout_seconds(),
        device_maps=device_maps(setup.device, setup.rpc_devices),
    )
    with warnings.catch_warnings():
        # torch warns of how its own RPC uses a process group.
        warnings.filterwarnings("ignore", "You are using a Backend")
        rpc.init_rpc(
            worker_name(setup.rank),
            rank=setup.rank,
            world_size=setup.world_size,
            rpc_backend_options=options,
        )


def serve_until_all_are_done() -> None:
    """Answer requests until every rank has come here and none is under way. Then stop RPC."""
    if is_running():  # a function from a plain RPC script shuts down by itself
        torch_rpc().shutdown()


def worker_name(rank: int) -> str:
    """What RPC calls a rank."""
    return f"worker{rank}"


def device_maps(
    own: torch.device, devices: Sequence[torch.device]
) -> dict[str, dict[torch.device, torch.device]]:
    """A tensor on this rank's GPU arrives on the GPU of the rank that it is sent to."""
    if own.type == "cpu":
        return {}
    return {worker_name(rank): {own: theirs} for rank, theirs in enumerate(devices)}


def _send_by_reference(definitions: Definitions) -> None:
    """Let RPC name the functions and classes that came with the call, of which all have a copy.

    Its own pickler goes by name, which fails for a lambda or a decorated function from a cell.
    """
    _definitions.update(definitions)
    keys = {id(definition): key for key, definition in definitions.items()}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) in keys:
                return _definition, (keys[id(value)],)
            if isinstance(value, FunctionType | type) and "<locals>" in value.__qualname__:
                raise TypeError(
                    f"RPC can't send `{value.__qualname__}`, which only this rank has. Define it "
                    "outside the function that launch runs."
                )
            return NotImplemented

    torch_rpc().internal._pickler = Pickler


def _definition(key: int) -> Any:
    return _definitions[key]
