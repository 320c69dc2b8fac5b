"""One step, on the ranks that have gradients and on those that have run out of data."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt.comm.agreement import Topic
from distopt.zero.bucket import checksum
from distopt.zero.layout import shard_range
from distopt.zero.redundancy.parameters import named_parameters
from distopt.zero.redundancy.replicas import Replicas, cut, elements
from distopt.zero.redundancy.shards import Shards
from distopt.zero.slots import Slot, from_masks, to_mask
from distopt.zero.stepping.wrapped import parameters_of
from distopt.zero.update import Update

PHASE = "step()"

GRADIENTS = Topic(
    "which parameters have a gradient",
    "Wrap the model in DistributedDataParallel, with find_unused_parameters=True if a rank may "
    "skip a layer, and run the last backward before a step outside no_sync().",
)
WEIGHTS = Topic(
    "their weights",
    "They were changed outside step(), and not alike on all ranks. Make the same change on every "
    "rank, with one seed if it is random.",
)


class Joined(NamedTuple):
    """The ranks that are out of data, and the active rank that acts for them."""

    ranks: Sequence[int] = ()
    source: int = 0


def without_gradient(shards: Shards) -> list[int]:
    """By position in the groups."""
    return [n for n, param in enumerate(parameters_of(shards.optimizer)) if param.grad is None]


@torch.no_grad()
def step(shards: Shards, missing: list[int], arguments: Mapping[str, Any], joined: Joined) -> None:
    """Collective. A joined rank passes the source's ``missing`` and ``arguments``."""
    optimizer, is_joined = shards.optimizer, shards.agreement.peers.rank in joined.ranks
    touched = 0 if is_joined else to_mask(slot.index for slot in shards.weights.touched())
    skipped = set(missing)
    present = {
        f"that of {name}": "None" if number in skipped else "a tensor"
        for number, (name, _) in enumerate(named_parameters(optimizer))
    }
    masks = shards.meet(
        PHASE,
        {GRADIENTS: present},
        share=touched,
        error=_objection_to(arguments, shards),
    )
    weights, stepper = shards.weights, shards.wrapped.stepper
    _compare_weights(weights, [weights.slots[index] for index in from_masks(masks)], joined)
    live = [slot for number, slot in enumerate(shards.slots()) if number not in skipped]
    weights.trained.update(live)
    stepper.place(optimizer)
    whole = {} if is_joined else {slot: g for slot in live if (g := slot.param.grad) is not None}
    if not shards.has_stepped:
        _warn_unless_averaged(weights, whole, joined)

    shards.has_stepped = True
    shards.drop_consolidated(PHASE)
    with weights.stepping():
        pieces = {s: elements(s, g, weights.bucket_of(s).own) for s, g in whole.items()}
        if joined.ranks:
            pieces |= _relay(weights, set(live), whole, joined)
        stepper.arguments = dict(arguments)
        try:
            Update(weights, [shards.wrapped], pieces.get).run()
        finally:
            stepper.arguments = {}


def _objection_to(arguments: Mapping[str, Any], shards: Shards) -> Exception | None:
    kind = type(shards.optimizer)
    try:
        if arguments:
            inspect.signature(kind.step).bind(shards.optimizer, **arguments)
    except TypeError as error:
        return TypeError(f"{kind.__name__}.step() {error}. Pass only keywords that it takes.")
    return None


def _compare_weights(weights: Replicas, slots: Sequence[Slot], joined: Joined) -> None:
    """Each rank steps its own copy of its shard, so copies that differ would be mixed."""
    agreement = weights.agreement
    if not slots or agreement.peers.size == 1:
        return
    sums = {f"the checksum of {slot.name}": checksum(slot.param) for slot in slots}
    if joined.ranks:
        sources = agreement.reach(PHASE, share=sums)[joined.source]
        sums = sources if agreement.peers.rank in joined.ranks else sums
    agreement.reach(PHASE, same={WEIGHTS: sums})


def _warn_unless_averaged(weights: Replicas, whole: Mapping[Slot, Tensor], joined: Joined) -> None:
    """Reads every gradient, so only the first step does it."""
    if weights.transport.size == 1:
        return
    by_rank = weights.agreement.reach(PHASE, share=[checksum(each) for each in whole.values()])
    active = [sums for rank, sums in enumerate(by_rank) if rank not in joined.ranks]
    if any(sums != active[0] for sums in active):
        warnings.warn(
            "The gradients differ between ranks, and ZeroRedundancyOptimizer doesn't average "
            "them: each shard follows one rank's batch. Wrap the model in "
            "DistributedDataParallel and call the wrapper, or use ZeroOptimizer.",
            RuntimeWarning,
            stacklevel=1,
        )


def _relay(
    weights: Replicas, live: set[Slot], whole: Mapping[Slot, Tensor], joined: Joined
) -> dict[Slot, Tensor]:
    """Send each joined rank its shard of the gradients, which it returns by slot.

    The weights go along, because the loop that a joined rank has left may clamp them.
    """
    transport = weights.transport
    pieces: dict[Slot, Tensor] = {}
    is_source, is_joined = transport.rank == joined.source, transport.rank in joined.ranks
    for bucket in weights.trained_buckets():
        sent, received, parts = [0] * transport.size, [0] * transport.size, [bucket.empty(0)]
        for rank in joined.ranks if is_source else ():
            shard = shard_range(bucket.length, transport.size, rank)
            parts.append(cut(bucket, ((s, s.param) for s in bucket.slots), shard))
            parts.append(cut(bucket, ((s, whole[s]) for s in bucket.slots if s in whole), shard))
            sent[rank] = 2 * len(shard)
        if is_joined:
            received[joined.source] = 2 * len(bucket.own)
        incoming = bucket.empty(sum(received))
        transport.all_to_all(torch.cat(parts), sent, incoming, received, "gradients").wait()
        if is_joined:
            bucket.shard.copy_(incoming[: len(bucket.own)])
            gradients = incoming[len(bucket.own) :].clone()
            pieces |= {s: bucket.piece(gradients, s) for s in bucket.slots if s in live}
    return pieces
