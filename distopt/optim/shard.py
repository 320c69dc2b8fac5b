"""What our optimizers can do for ZeRO in the pass that they make anyway."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class FusedStepArgs:
    """For one ``step``, whose parameters are flat pieces of the masters.

    Attributes:
        copies: A piece's 16-bit weights, by the piece's ``id``. See ``Batch``.
        gradient_factor: A scalar on any device, by which to multiply every gradient.
        sum_over_shards: Adds a float64 table up over the ranks. Collective: a step that needs it
            calls it once, with one row for each piece that has a gradient, in the groups' order.
            Pieces may be empty.
        are_cut_alike: Whether each piece's gradient and copy are known to fit it.
        corrections: What makes a bf16 piece a master of 24 bits, by the piece's ``id``.
    """

    copies: Mapping[int, Tensor] = field(default_factory=dict)
    gradient_factor: Tensor | None = None
    sum_over_shards: Callable[[Tensor], Tensor] | None = None
    are_cut_alike: bool = False
    corrections: Mapping[int, Tensor] = field(default_factory=dict)
