"""A model's buffers across ranks: which are evened out, how, and which must be equal anyway."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from distopt.comm.communicator import Communicator

SyncBuffers = Literal["mean", "rank0", "none"] | None

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}


class Buffers(NamedTuple):
    """The persistent buffers of a model, by name. The others are caches, and each rank's own."""

    mode: SyncBuffers
    synced: dict[str, Tensor]
    compared: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module, mode: SyncBuffers) -> "Buffers":
        """Take them anew for each use: a forward may assign a buffer."""
        buffers, seen = cls(mode, {}, {}), set()
        # named_buffers() would take several Python calls for each module, at every step.
        modules = [] if mode == "none" else [("", model)]
        for path, module in modules:
            for name, child in module._modules.items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append((f"{path}{name}.", child))
            for name, buffer in module._buffers.items():
                is_cache = name in module._non_persistent_buffers_set
                if buffer is not None and not is_cache and id(buffer) not in seen:
                    seen.add(id(buffer))
                    chosen = buffers.synced if _is_synced(name, buffer, mode) else buffers.compared
                    chosen[path + name] = buffer
        return buffers

    def layout(self) -> dict[str, object]:
        """What the ranks must agree on before ``sync``."""
        return {name: (tuple(b.shape), b.dtype, b.is_cpu) for name, b in self.synced.items()}

    def sync(self, comm: Communicator, have_data: Sequence[bool] = ()) -> None:
        """One collective for each dtype. A mean leaves out the ranks that ran a dummy batch."""
        counted = have_data if self.mode != "rank0" and any(have_data) else [True] * comm.size
        alike = defaultdict(list)
        for buffer in self.synced.values():
            # Through .data, since a graph may have saved the buffer, and only checks its version.
            data = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
            alike[data.device, data.dtype].append(data)
        for (device, dtype), buffers in alike.items():
            sizes = [buffer.numel() for buffer in buffers]
            padding = -sum(sizes) % comm.size
            # In float64, the mean of equal values is that value again.
            wide = dtype if self.mode == "rank0" else torch.float64
            flat = torch.zeros(sum(sizes) + padding, dtype=wide, device=device)
            parts = zip(flat.split([*sizes, padding]), buffers, strict=False)
            views = [part.view(buffer.shape) for part, buffer in parts]
            if counted[comm.rank]:
                torch._foreach_copy_(views, buffers)
            if self.mode == "rank0":
                comm.broadcast(flat).wait()
            else:
                comm.all_reduce(flat, cargo="other").wait()
                flat.div_(sum(counted))
            # A buffer may have been made in that mode.
            with torch.inference_mode():
                torch._foreach_copy_(buffers, views)


def check_sync_buffers(mode: object) -> None:
    if mode not in (None, "mean", "rank0", "none"):
        raise ValueError(
            f'sync_buffers is {mode!r}. Pass "mean" to average the buffers at each step, "rank0" '
            'to take those of rank 0, "none" to leave each rank its own, or None.'
        )


def _is_synced(name: str, buffer: Tensor, mode: SyncBuffers) -> bool:
    has_mean = mode == "mean" and (buffer.is_floating_point() or buffer.is_complex())
    if not (name in _STATISTICS or has_mean or mode == "rank0"):
        return False
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_quantized:
        return False
    # An expanded tensor can't be written.
    return buffer.is_contiguous() or 0 not in buffer.stride()
