"""Letting the optimizers update the masters, and publishing those."""

from collections.abc import Sequence

from torch import Tensor

from distopt.comm.handles import Handle
from distopt.comm.spans import span
from distopt.zero.rows import publish_changed_rows
from distopt.zero.stepping.stepper import GradientOf
from distopt.zero.stepping.wrapped import Wrapped
from distopt.zero.weights import Weights


class Update:
    """Can run again for as long as the groups, the masters and the gradients are the same tensors.

    Cutting every parameter's pieces anew would take longer than stepping small ones.

    Attributes:
        takes_factor: Whether the optimizers can multiply the gradients as they read them.
    """

    def __init__(self, weights: Weights, wrapped: Sequence[Wrapped], gradient_of: GradientOf):
        changing = {
            each.stepper: set(each.stepper.may_change(each.optimizer, gradient_of))
            for each in wrapped
        }
        by_any = set().union(*changing.values())
        by_others = set().union(*(s for stepper, s in changing.items() if not stepper.is_one_pass))
        self.takes_factor = all(stepper.is_one_pass for stepper in changing)
        self._weights = weights
        self._changes = {
            bucket: slots
            for bucket in weights.buckets
            if (slots := [slot for slot in bucket.slots if slot in by_any])
        }
        self._one_pass = {
            bucket
            for bucket in self._changes
            if bucket.has_rounded_copy() and by_others.isdisjoint(bucket.slots)
        }
        self._starts = [
            stepper.plan(optimizer, gradient_of, self._one_pass) for optimizer, stepper in wrapped
        ]

    def run(self, factor: Tensor | None = None) -> None:
        """Step bucket by bucket. A gather travels while the next bucket is stepped. Collective."""
        weights = self._weights
        tables = {b: b.shard.clone() for b in self._changes if b.row_length and weights.shards > 1}
        with span("update"):
            for bucket in self._changes.keys() - self._one_pass:
                bucket.absorb_edits()
            steps = [start(factor) for start in self._starts]
        gathers: list[Handle] = []
        for bucket, slots in self._changes.items():
            with span("update"):
                for step in steps:
                    step(bucket)
                if bucket not in self._one_pass:
                    bucket.write_shard()
            if bucket in tables:
                gathers.append(publish_changed_rows(weights, bucket, tables.pop(bucket)))
            else:
                gathers.append(weights.publish(bucket, slots, "weights"))
        for gather in gathers:
            gather.wait()
