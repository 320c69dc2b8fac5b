"""What we know about each parameter, read from the model without touching its values."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distopt.precision.masters import master_dtype
from distopt.zero.layout import Item, Plan, default_capacity, plan_buckets
from distopt.zero.options import Options

ROOT_UNIT = 0


@dataclass(eq=False)
class Slot:
    """One parameter. Tied weights are one parameter, and so one slot.

    ``dtype``, ``device`` and ``strides`` are those that it has while it is wrapped. Its elements
    lie in a bucket in the order of their addresses. ``bucket`` is None for a frozen parameter
    below stage 3, which stays where it is. ``row_length`` is 0 unless it is the table of a sparse
    embedding.
    """

    index: int
    name: str
    param: nn.Parameter
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    original_dtype: torch.dtype
    original_class: type[nn.Parameter]
    unit: int = ROOT_UNIT
    row_length: int = 0
    bucket: int | None = None
    span: range = range(0)
    in_optimizer: bool = False

    @property
    def numel(self) -> int:
        return self.shape.numel()

    def trained_row_length(self) -> int:
        """A frozen table is laid out like any other weight."""
        return self.row_length if self.param.requires_grad else 0

    def shaped(self, flat: Tensor, offset: int = 0) -> Tensor:
        """View the elements of ``flat`` from ``offset`` on in this parameter's shape."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + offset)

    def flattened(self, tensor: Tensor) -> Tensor:
        """The elements of a tensor of this parameter's shape, in the bucket's order."""
        slowest_first = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        return tensor.permute(slowest_first).reshape(-1)


def survey(
    model: nn.Module,
    *,
    dtype: torch.dtype | None,
    devices: Mapping[int, torch.device] | None = None,
    units: Mapping[int, int] | None = None,
    only: Container[int] | None = None,
) -> list[Slot]:
    """A slot for each parameter. ``devices``, ``units`` and ``only`` go by its ``id``."""
    # Batch norm needs its weights in the dtype of its running statistics.
    kept = {
        id(param)
        for module in model.modules()
        if getattr(module, "running_mean", None) is not None
        for param in module.parameters(recurse=False)
    }
    tables = sparse_tables(model)
    return [
        Slot(
            index=index,
            name=name,
            param=param,
            shape=param.shape,
            strides=dense_strides(param),
            dtype=(dtype if _is_castable(param) and id(param) not in kept else None) or param.dtype,
            device=(devices or {}).get(id(param), param.device),
            original_dtype=param.dtype,
            original_class=type(param),
            unit=(units or {}).get(id(param), ROOT_UNIT),
            row_length=param.shape[1] if id(param) in tables else 0,
        )
        for index, (name, param) in enumerate(model.named_parameters())
        if only is None or id(param) in only
    ]


def sparse_tables(model: nn.Module) -> set[int]:
    """The ``id`` of each weight of a sparse embedding. One that a dense layer shares is dense."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for name, param in module._parameters.items():
            is_table = is_sparse and name == "weight" and param is not None and _lies_by_rows(param)
            (sparse if is_table else dense).add(id(param))
    return sparse - dense


def _lies_by_rows(table: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return table.numel() > 0 and table.is_contiguous()


def _is_castable(param: Tensor) -> bool:
    """An 8-bit float is a quantised weight, which its layer decodes."""
    return param.is_floating_point() and param.itemsize > 1


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides, unless they leave gaps or repeat elements."""
    if tensor.layout != torch.strided:
        return ()
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def bucketed(slots: Iterable[Slot], options: Options) -> list[Slot]:
    """The slots that belong in buckets."""
    return [slot for slot in slots if options.stage == 3 or slot.param.requires_grad]


def capacity_for(slots: Sequence[Slot], options: Options) -> int:
    """The size of a bucket, in bytes of gradient."""
    if options.bucket_mb is not None:
        return int(options.bucket_mb * 2**20)
    return default_capacity(sum(slot.numel * master_dtype(slot.dtype).itemsize for slot in slots))


def plan_for(slots: Sequence[Slot], world_size: int, capacity: int) -> list[Plan]:
    items = [
        Item(
            numel=slot.numel,
            weight_bytes=slot.dtype.itemsize,
            gradient_bytes=master_dtype(slot.dtype).itemsize,
            kind=(slot.unit, slot.device, slot.dtype, slot.param.requires_grad),
            row_length=slot.trained_row_length(),
        )
        for slot in slots
    ]
    return plan_buckets(items, world_size, capacity)


def to_mask(indices: Iterable[int]) -> int:
    """A set of small numbers as the bits of one, which keeps a record short."""
    return sum(1 << index for index in set(indices))


def from_masks(masks: Iterable[int]) -> list[int]:
    """The numbers in any of the masks, in order."""
    union = 0
    for mask in masks:
        union |= mask
    return [index for index, bit in enumerate(reversed(f"{union:b}")) if bit == "1"]
