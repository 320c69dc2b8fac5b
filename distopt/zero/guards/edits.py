"""Noticing changes to the weights that would leave the ranks apart, or would be lost."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from distopt.comm.fingerprint import Topic
from distopt.comm.streams import HOST
from distopt.comm.summaries import checksum, from_masks
from distopt.zero.model import ShardedModel
from distopt.zero.params import ParamInfo, mask_of

EDITED_WEIGHTS = Topic(
    "their weights",
    "The weights were changed after wrapping, and not alike on all ranks. Make the same change on "
    "every rank (with one seed, if it is random), or make it on one rank inside "
    "`with optimizer.gathered():`.",
)


class Joined(NamedTuple):
    """Under ``Join``, the ranks that are out of data, and the active rank that acts for them."""

    ranks: Sequence[int] = ()
    source: int = 0


NOBODY = Joined()


class EditWatch:
    """Each rank steps its own copy of its shard, so copies that differ would be mixed.

    A weight is compared when its version has changed, and once at the start.
    """

    def __init__(self, sharded: ShardedModel) -> None:
        self.topic = EDITED_WEIGHTS
        self._sharded = sharded
        # What wrapping has broadcast, and no step evens out, is known to be equal.
        loose = [info for info in sharded.infos if info.bucket is None]
        self._unversioned = {info for info in loose if info.param.is_inference()}
        self._known = {info: version for info, version in self._versions() if info.bucket is None}

    def report(self) -> int:
        """A mask of the parameters that this rank may have changed."""
        edited = {info for info, _ in set(self._versions()) - self._known.items()}
        return mask_of(edited | self._sharded.replaced)

    def compare(self, masks: Sequence[int], phase: str, joined: Joined) -> None:
        """Raise on every rank if anything that any rank has changed differs between ranks."""
        comm = self._sharded.comm
        infos = [self._sharded.infos[index] for index in from_masks(masks)]
        if infos and comm.size > 1:
            sums = {f"the checksum of {info.name}": checksum(info.param) for info in infos}
            if joined.ranks:
                sources = comm.check_ranks(phase, share=sums)[joined.source]
                sums = sources if comm.rank in joined.ranks else sums
            comm.check_ranks(phase, same={self.topic: sums})
        if infos:
            self.accept()

    def accept(self) -> None:
        """The weights are now equal on all ranks."""
        self._known = dict(self._versions())
        self._sharded.replaced.clear()

    def _versions(self) -> list[tuple[ParamInfo, int]]:
        infos = self._sharded.replicated()
        return [(info, info.param._version) for info in infos if info not in self._unversioned]


class _Witness(NamedTuple):
    """``alias`` shares the copy's version counter, but not its memory."""

    name: str
    copy: "weakref.ref[Tensor]"
    alias: Tensor


class StateDictCopies:
    """The weights in a state dict at stage 3. They are copies, so a change would be lost."""

    def __init__(self) -> None:
        self._of_this_call: weakref.WeakValueDictionary[ParamInfo, Tensor]
        self._witnesses: list[_Witness] = []
        self.start_call()

    def start_call(self) -> None:
        self._of_this_call = weakref.WeakValueDictionary()

    def of(self, info: ParamInfo, values: Tensor) -> Tensor:
        """On the CPU, so that the device holds one unit at a time. Tied weights stay tied."""
        copy = self._of_this_call.get(info)
        if copy is None:
            copy = self._of_this_call[info] = values.to(HOST, copy=True)
            if not copy.is_inference():
                alias = copy.detach()
                alias.data = copy.new_empty(0)
                self._witnesses.append(_Witness(info.name, weakref.ref(copy), alias))
        return copy

    def forget_changes(self) -> Exception | None:
        """Returns the objection to those that were made since the last time, if any."""
        changed = [each.name for each in self._witnesses if each.alias._version]
        self._witnesses = [
            each for each in self._witnesses if not each.alias._version and each.copy() is not None
        ]
        if not changed:
            return None
        return RuntimeError(
            f"{changed[0]} was changed in place in the result of model.state_dict(). At stage 3 "
            "that is a copy, so the model still has the old values. Pass the dict to "
            "model.load_state_dict(), or edit the model inside `with optimizer.gathered():`. If "
            "the model isn't meant to change, clone the tensor first."
        )
