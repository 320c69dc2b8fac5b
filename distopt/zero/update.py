"""One step: check for overflow, clip, let the optimizers update the masters, and publish those."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.comm.spans import span
from distopt.precision.norms import join_norms, total_norm
from distopt.zero.core import Core
from distopt.zero.slots import Slot
from distopt.zero.stepping.ours import OnePassStepper
from distopt.zero.stepping.stepper import GradientOf
from distopt.zero.stepping.wrapped import Wrapped
from distopt.zero.weights import Weights


def update(
    weights: Weights,
    wrapped: Sequence[Wrapped],
    gradient_of: GradientOf,
    factor: Tensor | None = None,
) -> None:
    """Step bucket by bucket. Each bucket's gather travels while the next is stepped. Collective.

    Only our own optimizers can apply a ``factor`` to the gradients.
    """
    changing = {stepper: set(stepper.may_change(each, gradient_of)) for each, stepper in wrapped}
    by_any = set().union(*changing.values())
    by_others = set().union(*(s for k, s in changing.items() if not isinstance(k, OnePassStepper)))
    changes = {b: slots for b in weights.buckets if (slots := [s for s in b.slots if s in by_any])}
    one_pass = {b for b in changes if b.has_rounded_copy() and by_others.isdisjoint(b.slots)}

    for bucket in changes.keys() - one_pass:
        bucket.absorb_edits()
    steps = [
        stepper.prepare(optimizer, gradient_of, one_pass, factor)
        if isinstance(stepper, OnePassStepper)
        else stepper.prepare(optimizer, gradient_of)
        for optimizer, stepper in wrapped
    ]
    gathers = []
    for bucket, slots in changes.items():
        with span("update"):
            for step in steps:
                step(bucket)
            if bucket not in one_pass:
                bucket.write_shard()
        gathers.append(weights.publish(bucket, slots, "weights"))
    for gather in gathers:
        gather.wait()


def apply_gradients(core: Core, factor: Tensor | None) -> None:
    """Step on the gradients times ``factor``, after ``core.meet``. Collective."""
    gradients = core.gradients
    if factor is not None and not all(isinstance(s, OnePassStepper) for _, s in core.wrapped):
        multiply(core, factor)
        factor = None
    gradients.in_step = True
    try:
        update(
            core.weights,
            core.wrapped,
            lambda slot: gradients.piece(slot) if slot in gradients.live else None,
            factor,
        )
    finally:
        gradients.in_step = False
        gradients.forget_norms()
    if factor is not None:
        gradients.multiply_if_kept(_stepped(core), factor)


def gradient_norm(core: Core, order: float) -> Tensor:
    """Of the optimizers' parameters, after ``core.meet``. Collective."""
    pieces = [core.gradients.piece(slot) for slot in _stepped(core)]
    fused = all(
        isinstance(stepper, OnePassStepper) and all(g["fused"] for g in optimizer.param_groups)
        for optimizer, stepper in core.wrapped
    )
    return _norm(core.weights, pieces, order, fused=fused)


def multiply(core: Core, factor: Tensor) -> None:
    core.gradients.multiply(_stepped(core), factor)


def weight_norm(core: Core) -> Tensor:
    """Of the optimizers' parameters, from the masters where there are some. Collective."""
    weights = core.weights
    pieces = []
    for bucket in weights.buckets:
        bucket.absorb_edits()
        shard = bucket.shard if bucket.master is None else bucket.master
        pieces += [bucket.piece(shard, slot) for slot in bucket.slots if slot.in_optimizer]
    # Every rank has all of a parameter that is in no bucket, so only one counts it.
    if weights.transport.rank % weights.shards == 0:
        loose = [slot for slot in weights.slots if slot.bucket is None and slot.in_optimizer]
        pieces += [slot.param.detach() for slot in loose]
    return _norm(weights, [p for p in pieces if p.is_floating_point() or p.is_complex()], 2)


def _stepped(core: Core) -> list[Slot]:
    live = core.gradients.live
    return [slot for slot in core.weights.slots if slot.in_optimizer and slot in live]


def _norm(
    weights: Weights, pieces: Sequence[Tensor], order: float, *, fused: bool = False
) -> Tensor:
    with span("norm"):
        mine = total_norm(pieces, order, weights.device, fused=fused)
    norm = join_norms(weights.share(mine.reshape(1)), order)[0]
    is_double = any(slot.dtype in (torch.float64, torch.complex128) for slot in weights.slots)
    return norm if is_double else norm.float()
