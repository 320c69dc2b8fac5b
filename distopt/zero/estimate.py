"""``estimate_memory``: the layout that a wrapper would make, with nothing allocated."""

import math

import torch
from torch import nn

from distopt.precision.masters import master_dtype
from distopt.zero.checks import check_model
from distopt.zero.layout import overlap, shard_range
from distopt.zero.memory import Memory, Outline, add_up, buffer_bytes
from distopt.zero.options import Options, is_number
from distopt.zero.slots import Slot, bucketed, capacity_for, plan_for, survey
from distopt.zero.stage3.units import UnitChoice, find_units
from distopt.zero.stepping.owners import assign_owners

#: How many tensors of a parameter's size each optimizer keeps, with its default settings.
STATE_TENSORS = {
    "adamw": 2,
    "adam": 2,
    "sgd": 0,
    "sgd-momentum": 1,
    "lamb": 2,
    "muon": 1,
    "adafactor": 0,
    "adadelta": 2,
    "adagrad": 1,
    "adamax": 2,
    "amsgrad": 3,
    "asgd": 1,
    "nadam": 2,
    "radam": 2,
    "rmsprop": 1,
    "rprop": 2,
}
_STEPPED_WHOLE = {"muon", "adafactor"}

# A transformer's block holds about 12 square matrices, and its width is about 128 times its depth.
_MATRICES_A_BLOCK, _WIDTH_A_BLOCK = 12, 128
_LARGEST_COUNT = 10**15


def estimate_memory(
    model_or_count: nn.Module | int | float,
    *,
    world_size: int,
    stage: int,
    dtype: torch.dtype | None = None,
    optimizer: str | None = "adamw",
    reduce_dtype: torch.dtype | None = None,
    offload: bool = False,
    units: UnitChoice | None = None,
    bucket_mb: float | None = None,
) -> Memory:
    """What :meth:`ZeroOptimizer.memory` would return on rank 0 after a step.

    Nothing is allocated, and no process group is needed. Activations are not counted.

    Args:
        model_or_count: A model, which may be on the meta device, or a number of fp32 parameters.
            A number stands for a transformer of the usual proportions, which only matters for
            ``buffers``.
        world_size: The number of ranks.
        stage: From 0 to 3.
        dtype: As for :class:`ZeroOptimizer`, and so are ``reduce_dtype``, ``offload``, ``units``
            and ``bucket_mb``.
        optimizer: The name of a class in ``torch.optim``, ``"lamb"``, ``"sgd-momentum"`` or
            ``"amsgrad"``.
            It is taken to step every trainable parameter. None for a frozen model.

    Example:
        >>> import torch, distopt
        >>> memory = distopt.estimate_memory(7.5e9, world_size=64, stage=3, dtype=torch.bfloat16)
        >>> round((memory.total - memory.buffers) / 1e9, 2)
        1.88
    """
    options = Options(stage, dtype, reduce_dtype, offload, bucket_mb)
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size is {world_size!r}. Pass a number of ranks, 1 or more.")
    name = optimizer.lower() if isinstance(optimizer, str) else optimizer
    if name is not None and not (isinstance(name, str) and name in STATE_TENSORS):
        raise ValueError(f"optimizer is {name!r:.80}. Pass one of {', '.join(STATE_TENSORS)}.")
    model = model_or_count if isinstance(model_or_count, nn.Module) else _stand_in(model_or_count)
    check_model(model)

    slots = survey(
        model,
        dtype=dtype,
        devices={id(param): torch.device("meta") for param in model.parameters()},
        units=find_units(model, units).of_parameter if stage == 3 else None,
    )
    if name is None:
        for slot in slots:
            slot.param = nn.Parameter(torch.empty(0, device="meta"), requires_grad=False)
    return _estimate(model, slots, options, world_size, name or "sgd")


def _estimate(
    model: nn.Module, slots: list[Slot], options: Options, world_size: int, optimizer: str
) -> Memory:
    members, shards = bucketed(slots, options), options.shards(world_size)
    weights = sum(slot.numel * slot.dtype.itemsize for slot in set(slots) - set(members))
    gradients = state = 0
    outlines = []
    capacity = capacity_for(members or slots, options)
    for plan in plan_for(members, world_size, capacity):
        first = members[min(plan.offsets)]
        trainable, own = first.param.requires_grad, shard_range(plan.length, shards, 0)
        width, master_width = first.dtype.itemsize, master_dtype(first.dtype).itemsize
        is_table = bool(first.trained_row_length())
        outlines.append(
            Outline(len(own) if is_table else plan.length, first.dtype, first.unit, trainable)
        )
        master_is_shard = trainable and options.stage == 3 and not options.offload
        kept = len(own) if options.stage == 3 else plan.length
        weights += kept * (master_width if master_is_shard else width)
        if not trainable:
            continue
        in_place = options.reduces_in_place(world_size) and not is_table
        gradients += (plan.length if in_place else len(own)) * master_width
        if options.offload or (width != master_width and not master_is_shard):
            state += len(own) * master_width
        if optimizer not in _STEPPED_WHOLE:
            for position, offset in plan.offsets.items():
                piece = overlap(range(offset, offset + members[position].numel), own, origin=0)
                state += STATE_TENSORS[optimizer] * (piece.stop - piece.start) * master_width

    owned = []
    if optimizer in _STEPPED_WHOLE:
        owners = assign_owners([slot for slot in slots if slot.param.requires_grad], [0] * shards)
        owned = [slot for slot, owner in owners.items() if owner == 0]
        state += sum(_whole_state(s, optimizer) * master_dtype(s.dtype).itemsize for s in owned)
    return add_up(
        weights=weights,
        gradients=gradients,
        optimizer=state,
        buffers=buffer_bytes(model, outlines, owned, options, world_size, capacity),
        offload=options.offload,
    )


def _whole_state(slot: Slot, optimizer: str) -> int:
    """In elements. Adafactor keeps a matrix's row and column means."""
    if optimizer == "adafactor" and len(slot.shape) > 1:
        return math.prod(slot.shape[:-2]) * (slot.shape[-2] + slot.shape[-1])
    return slot.numel


def _stand_in(count: float) -> nn.Module:
    if not (is_number(count) and 1 <= count <= _LARGEST_COUNT and count % 1 == 0):
        raise ValueError(
            f"Can't estimate for {count!r:.80}. Pass a model, or a whole number of parameters "
            f"from 1 to {_LARGEST_COUNT:.0e}."
        )
    depth = max(round((count / (_MATRICES_A_BLOCK * _WIDTH_A_BLOCK**2)) ** (1 / 3)), 1)
    width = math.isqrt(int(count) // (depth * _MATRICES_A_BLOCK))

    def holder(*shapes: tuple[int, ...]) -> nn.Module:
        module = nn.Identity()
        for number, shape in enumerate(shapes):
            module.register_parameter(f"p{number}", nn.Parameter(torch.empty(shape, device="meta")))
        return module

    model = holder((int(count) - depth * _MATRICES_A_BLOCK * width**2,))
    blocks = (holder(*[(width, width)] * _MATRICES_A_BLOCK) for _ in range(depth))
    model.add_module("blocks", nn.ModuleList(blocks))
    return model
