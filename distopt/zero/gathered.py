"""``gathered()``: full weights for the length of a block, and one result from the ranks' edits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from distopt.comm.control import name_ranks
from distopt.comm.fingerprint import Topic
from distopt.comm.summaries import checksum
from distopt.zero.bucket import Bucket, State
from distopt.zero.core import CORES, ZeroCore
from distopt.zero.model import ShardedModel
from distopt.zero.params import ParamInfo, mask_of

_ENTERING = "`with optimizer.gathered():`"
_LEAVING = "the end of `with optimizer.gathered():`"
_MODULES = Topic("the modules to gather", "Pass the same modules on every rank.")


class _Watched:
    """A parameter or a buffer.

    Args:
        holder: The tensor through which a user changes it.
    """

    def __init__(self, values: Callable[[], Tensor], holder: Tensor) -> None:
        self.values = values
        self.holders = [] if holder.is_inference() else [holder]
        self._before = self._fingerprint()

    def edit(self) -> int | None:
        """The checksum of its values, if they have been written to since the block began."""
        now = self._fingerprint()
        return None if now == self._before else now[0]

    def _fingerprint(self) -> tuple[int, int]:
        return checksum(self.values()), sum(each._version for each in self.holders)


@contextmanager
def gathered(core: ZeroCore, modules: Sequence[nn.Module]) -> Iterator[None]:
    sharded, stage3, modules = core.sharded, core.stage3, modules or [core.model]
    core.check_in_use()
    with core.comm.checking(_ENTERING) as same:
        sharded.refresh()
        infos = _infos_of(sharded, modules)
        buckets = {sharded.bucket_of(info) for info in infos if info.bucket is not None}
        same[_MODULES] = [hex(mask_of(infos)), sorted(bucket.index for bucket in buckets)]
        edits, objection = ({}, None) if stage3 is None else stage3.take_edits()
        same |= edits
        if objection is not None:
            raise objection

    units = {bucket.unit for bucket in buckets if bucket.state is not State.REPLICATED}
    with nullcontext() if stage3 is None else stage3.pin(units):
        if core.comm.size == 1:
            yield
            return
        buckets.update(bucket for unit in units for bucket in core.schedule.units[unit])
        whole = [bucket for bucket in sharded.buckets if bucket in buckets]
        parameters = {i.name: _watch_in_bucket(i, bucket) for bucket in whole for i in bucket.infos}
        parameters |= {info.name: _watch_loose(info) for info in infos if info.bucket is None}
        buffers = _watch_buffers(core.model, modules)
        try:
            yield
        except BaseException:
            # The other ranks may be waiting elsewhere. The next handshake compares the changes.
            for name in _edits(parameters):
                torch.autograd.graph.increment_version(parameters[name].holders)
            raise
        # Below stage 3, the block may have unwrapped the model.
        conflict = _spread_edits(sharded, parameters, buffers) if core in CORES else None
    if conflict is not None:
        raise conflict


def _infos_of(sharded: ShardedModel, modules: Sequence[nn.Module]) -> list[ParamInfo]:
    chosen = set()
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"gathered() was given a {type(module).__name__}. Pass modules of the model, or "
                "nothing for all of it."
            )
        found = [sharded.info_of(param) for param in module.parameters()]
        if found and not any(found):
            raise ValueError(f"This {type(module).__name__} is no part of the wrapped model.")
        chosen.update(found)
    return [info for info in sharded.infos if info in chosen]


def _watch_in_bucket(info: ParamInfo, bucket: Bucket) -> _Watched:
    def values() -> Tensor:
        full = bucket.wait_weights()
        address = full.data_ptr() + info.span.start * full.itemsize
        if (info.param.data_ptr(), info.param.stride()) != (address, info.strides):
            bucket.reclaim_replaced()
        return full[info.span.start : info.span.stop]

    return _Watched(values, info.param)


def _watch_loose(info: ParamInfo) -> _Watched:
    before = f"{tuple(info.param.shape)} {info.param.dtype}"

    def values() -> Tensor:
        if (now := f"{tuple(info.param.shape)} {info.param.dtype}") != before:
            raise RuntimeError(
                f"{info.name} was {before} before gathered(), and is now {now}. Cast and resize "
                "the model before wrapping it."
            )
        return info.param.detach()

    return _Watched(values, info.param)


def _watch_buffers(model: nn.Module, modules: Sequence[nn.Module]) -> dict[str, _Watched]:
    """Those of a state dict. The others are caches, which are each rank's own affair."""

    def watch(module: nn.Module, name: str, buffer: Tensor) -> _Watched:
        def values() -> Tensor:
            present = module._buffers.get(name)
            return buffer if present is None else present

        return _Watched(values, buffer)

    chosen = {each for module in modules for each in module.modules()}
    return {
        f"{path}.{name}": watch(module, name, buffer)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if module in chosen and name not in module._non_persistent_buffers_set
    }


def _edits(watched: Mapping[str, _Watched]) -> dict[str, int]:
    return {name: edit for name, each in watched.items() if (edit := each.edit()) is not None}


def _spread_edits(
    sharded: ShardedModel, parameters: Mapping[str, _Watched], buffers: Mapping[str, _Watched]
) -> Exception | None:
    """An edit counts if all the ranks that made one made the same. Returns the error if not."""
    with sharded.comm.checking(_LEAVING):
        mine = _edits(parameters), _edits(buffers)
    of_parameters, of_buffers = zip(*sharded.comm.check_ranks(_LEAVING, share=mine), strict=True)

    conflict = None
    for name, sums in _by_name(of_parameters).items():
        differ = len(set(sums.values())) > 1
        if differ or len(sums) < sharded.comm.size:
            sharded.comm.broadcast_tensor(parameters[name].values(), min(sums))
        if differ and conflict is None:
            conflict = RuntimeError(
                f"Inside gathered(), {name_ranks(sums)} changed {name} in different ways. Make "
                "the change on one rank only, or alike on all (with one seed, if it is random)."
            )
    _spread_buffers(sharded, buffers, _by_name(of_buffers))
    return conflict


def _spread_buffers(
    sharded: ShardedModel, buffers: Mapping[str, _Watched], edits: Mapping[str, Mapping[int, int]]
) -> None:
    """Buffers may differ by rank, as batch statistics do, and may change their shape."""
    channel = sharded.comm.channel
    sources = {
        name: min(sums)
        for name, sums in edits.items()
        if len(set(sums.values())) == 1 and len(sums) < channel.size
    }
    if sources:
        mine = {name: buffers[name].values() for name in sources if sources[name] == channel.rank}
        for theirs in channel.collect(mine, _LEAVING):
            for name in theirs.keys() & buffers.keys() - mine.keys():
                buffer = buffers[name].values()
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data = theirs[name].to(buffer.device, copy=True)


def _by_name(by_rank: Sequence[Mapping[str, int]]) -> dict[str, dict[int, int]]:
    names = dict.fromkeys(name for edits in by_rank for name in edits)
    return {
        name: {rank: edits[name] for rank, edits in enumerate(by_rank) if name in edits}
        for name in names
    }
