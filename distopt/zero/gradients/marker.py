"""What ``p.grad`` holds, when the gradient itself lies in a bucket or on other ranks.

A marker has the parameter's shape and no memory. The operations that clipping, ``GradScaler`` and
``zero_grad`` use are carried out on the real gradient. Any other raises, unless this rank holds the
whole gradient.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distopt.zero.slots import Slot

if TYPE_CHECKING:
    from distopt.zero.gradients.store import Gradients

aten = torch.ops.aten


class GradientMarker(Tensor):
    """Stands for the mean gradient of one parameter."""

    slot_index: int
    generation: int
    owner: "weakref.ref[Gradients]"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, slot: Slot, gradients: "Gradients") -> "GradientMarker":
        marker = Tensor._make_wrapper_subclass(
            cls, slot.shape, strides=slot.strides, dtype=slot.dtype, device=slot.device
        )
        # Neither the slot nor the store is held: a parameter must not keep its optimizer alive.
        marker.slot_index, marker.owner = slot.index, weakref.ref(gradients)
        marker.generation = gradients.generations[slot]
        return marker

    @property
    def gradients(self) -> "Gradients":
        gradients = self.owner()
        if gradients is None:
            raise RuntimeError("This gradient is gone, with the ZeroOptimizer that held it.")
        gradients.check_current(self)
        return gradients

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        slot = self.slot
        if not self.gradients.is_marked(slot):
            raise RuntimeError(f"This is no longer the gradient of {slot.name}. Set p.grad itself.")
        slot.param.grad = values.detach()

    @property
    def slot(self) -> Slot:
        return self.gradients.weights.slots[self.slot_index]

    def stands_for(self, slot: Slot, gradients: "Gradients") -> bool:
        is_ours = self.slot_index == slot.index and self.owner() is gradients
        return is_ours and self.generation == gradients.generations[slot]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        handler = _HANDLERS.get(func.overloadpacket)
        result = NotImplemented if handler is None else handler(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        use = f"{func.overloadpacket.__name__}()"
        whole_args, whole_kwargs = tree_map_only(cls, lambda m: m._whole(use), (args, kwargs or {}))
        result = func(*whole_args, **whole_kwargs)
        return args[0] if args and result is whole_args[0] else result

    def _whole(self, use: str) -> Tensor:
        return self.gradients.whole(self.slot, use)

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole("numpy()").numpy(force=force)

    def tolist(self) -> Any:
        return self._whole("tolist()").tolist()

    def data_ptr(self) -> int:
        return self._whole("data_ptr()").data_ptr()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._whole("deepcopy").clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole("pickling").clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GradientMarker(shape={tuple(self.shape)}, dtype={self.dtype})"


class Markers:
    """Uses each slot's marker again, unless someone still holds it as an old gradient.

    A new one would take time. On the host its small allocations would also pin the hole that
    autograd's gradient has left in the heap, and those holes add up to the size of the model.
    """

    def __init__(self) -> None:
        self._last: dict[Slot, Any] = {}

    def current(self, slot: Slot, gradients: "Gradients") -> GradientMarker:
        last = self._last
        # The dict and the call's argument are two references.
        if slot not in last or sys.getrefcount(last[slot]) > 2 or last[slot]._use_count() > 1:
            last[slot] = GradientMarker(slot, gradients)
        marker: GradientMarker = last[slot]
        marker.generation = gradients.generations[slot]
        return marker


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not isinstance(value, GradientMarker)
    return isinstance(value, int | float | None)


def _accumulate(marker: Any, other: Tensor, *, alpha: float = 1) -> Any:
    """Autograd adds a new gradient to an existing ``p.grad``."""
    node = torch._C._current_autograd_node()
    if not isinstance(marker, GradientMarker):
        return NotImplemented
    if getattr(node, "variable", None) is not marker.slot.param or alpha != 1:
        return NotImplemented
    marker.gradients.incoming[marker.slot] = other
    return marker


def _detach(marker: GradientMarker) -> Any:
    return GradientMarker(marker.slot, marker.gradients)


def _zero(marker: GradientMarker) -> Any:
    marker.gradients.zero(marker.slot)
    return marker


def _norm(
    marker: GradientMarker,
    order: float | None = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    if keepdim or out is not None or (dim and len(dim) != marker.dim()):
        return NotImplemented
    norm = marker.gradients.norm(marker.slot, 2.0 if order is None else float(order))
    marker.gradients.check_current(marker)
    return norm.to(marker.device, dtype or norm.dtype)


def _elementwise(method: str) -> Callable[..., Any]:
    """An in-place operation with scalars, which each rank can apply to its own piece."""

    def handle(marker: Any, *scalars: Any, **options: Any) -> Any:
        if options or not isinstance(marker, GradientMarker) or not all(map(_is_scalar, scalars)):
            return NotImplemented
        marker.gradients.edit(marker.slot, method, scalars)
        return marker

    return handle


def _for_each(method: str) -> Callable[..., Any]:
    def handle(tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
        for position, tensor in enumerate(tensors):
            own = [each[position] if isinstance(each, list) else each for each in arguments]
            getattr(tensor, method)(*own, **options)

    return handle


def _norm_of_each(tensors: Sequence[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    markers = [tensor for tensor in tensors if isinstance(tensor, GradientMarker)]
    if plain := [tensor for tensor in tensors if not isinstance(tensor, GradientMarker)]:
        torch._amp_foreach_non_finite_check_and_unscale_(plain, found_inf, inverse_scale)
    for gradients in dict.fromkeys(marker.gradients for marker in markers):
        slots = [marker.slot for marker in markers if marker.gradients is gradients]
        gradients.unscale(slots, found_inf, inverse_scale)


_SCALAR_METHODS = ("mul_", "div_", "clamp_min_", "clamp_max_")
_HANDLERS: Mapping[object, Callable[..., Any]] = {
    aten.add_: _accumulate,
    aten.detach: _detach,
    aten.zero_: _zero,
    aten.norm: _norm,
    aten.linalg_vector_norm: _norm,
    aten._foreach_norm: _norm_of_each,
    aten._foreach_zero_: _for_each("zero_"),
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
    aten.clamp_: _elementwise("clamp_"),
    aten.nan_to_num_: _elementwise("nan_to_num_"),
    **{getattr(aten, method): _elementwise(method) for method in _SCALAR_METHODS},
    **{getattr(aten, f"_foreach_{method}"): _for_each(method) for method in _SCALAR_METHODS},
}
