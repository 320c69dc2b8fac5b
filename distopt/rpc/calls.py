"""Call several owners at once, and name the one that failed."""

import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Answer = TypeVar("Answer")


def torch_rpc() -> Any:
    """``torch.distributed.rpc``, or an error where this torch has none."""
    if not hasattr(torch._C, "_rpc_init"):
        raise RuntimeError(
            f"This build of torch, on {sys.platform}, has no RPC. Use Linux (on Windows, under "
            "WSL), or shard the model with distopt.ZeroOptimizer, which needs no RPC."
        )
    from torch.distributed import rpc

    return rpc


def is_running() -> bool:
    """Whether this process has started RPC, and not yet shut it down."""
    return bool(torch_rpc()._is_current_rpc_agent_set())


def own_name() -> str:
    """This process's name among the workers."""
    if not is_running():
        raise RuntimeError(
            "RPC is not running in this process. Start the ranks with distopt.launch(fn, "
            "rpc=True), or call torch.distributed.rpc.init_rpc first."
        )
    return str(torch_rpc().get_worker_info().name)


def ask(function: Callable[..., Answer], arguments: Mapping[str, tuple]) -> dict[str, Answer]:
    """Run ``function`` on each named worker with its arguments, in parallel.

    It raises only when every worker has answered or is lost, so no call is left under way.
    """
    rpc, here = torch_rpc(), own_name()
    futures, answers = {}, {}
    try:
        for name, given in arguments.items():
            if name != here:
                futures[name] = rpc.rpc_async(name, _answer, (function, given))
        if here in arguments:
            answers[here] = _answer(function, arguments[here])
    finally:
        answers |= {name: _wait(name, future) for name, future in futures.items()}
    for name in arguments:
        if isinstance(answers[name], _Raised):
            raise answers[name].rebuild(name)
        if isinstance(answers[name], Exception):
            raise answers[name]
    return {name: answers[name] for name in arguments}


@dataclass(frozen=True)
class _Raised:
    """An owner's exception as text. torch's own copy has no message on its first line."""

    kind: type[Exception]
    message: str
    traceback: str

    def rebuild(self, owner: str) -> Exception:
        message = f"On {owner}: {self.message}"
        try:
            error = self.kind(message)
        except Exception:  # its constructor takes something else
            error = RuntimeError(f"On {owner}: {self.kind.__name__}: {self.message}")
        error.add_note(f"\n{self.traceback.rstrip()}")
        return error


def _answer(function: Callable[..., Any], arguments: tuple) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        # A class that was made inside a function can't be pickled.
        kinds = (kind for kind in type(error).__mro__ if issubclass(kind, Exception))
        kind = next(kind for kind in kinds if "<locals>" not in kind.__qualname__)
        return _Raised(kind, str(error), traceback.format_exc())


def _wait(owner: str, future: Any) -> Any:
    try:
        return future.wait()
    except Exception as cause:
        reason = str(cause).strip().partition("\n")[0]
        error = RuntimeError(
            f"{owner} gave no answer: {reason}. If it has died, start again from a checkpoint. If "
            "it is only slow, allow more time: DISTOPT_TIMEOUT under launch, else rpc_timeout."
        )
        error.__cause__ = cause
        return error
