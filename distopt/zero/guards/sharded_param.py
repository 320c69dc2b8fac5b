"""A parameter whose values are in shards. It knows its shape, and raises when it is read."""

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from distopt.zero.bucket import Bucket
from distopt.zero.model import ShardedModel
from distopt.zero.params import ParamInfo
from distopt.zero.schedule import in_backward


class Owner(Protocol):
    """The stage 3 of one model."""

    sharded: ShardedModel

    def weights_for_backward(self, info: ParamInfo, *, exposed: bool) -> Tensor: ...


#: All that exist. A parameter can't point to its own, or the model would never be freed.
OWNERS: "weakref.WeakSet[Any]" = weakref.WeakSet()

_ATTRIBUTES = {
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "names"),
    *("grad", "_grad", "grad_dtype", "grad_fn", "requires_grad", "retains_grad", "output_nr"),
    *("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks"),
}
_METHODS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__dir__"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "_is_view", "has_names"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    "_has_compatible_shallow_copy_type",
}
_CONVERSIONS = {"to", "type_as", "cpu", "cuda", "double", "float", "half", "bfloat16"}
_IN_PLACE = re.compile(r".*[^_]_|__set.*|__i(?!ter|nt|ndex|nvert).*")


class ShardedParameter(nn.Parameter):
    """The class that a parameter has between all-gathers."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _reads_no_values(func, args, kwargs):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward):
            substitute: Callable[[Any], Any] = _gradient_edge
        elif in_backward() and not _sharded_in(_written(func, args, kwargs)):
            # Checkpointing reruns part of a unit, without the call that gathered the unit.
            substitute = _Unshard.apply
        else:
            raise _refusal(_sharded_in((args, kwargs))[0])
        args, kwargs = tree_map_only(cls, substitute, (tuple(args), kwargs))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _refusal(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter in shards (shape={tuple(self.shape)}, dtype={self.dtype})"


def placeholders(bucket: Bucket) -> list[Tensor]:
    """The ``.data`` of sharded parameters: one scalar. To code that gets past the class, NaN."""
    has_nan = bucket.dtype.is_floating_point or bucket.dtype.is_complex
    nothing = bucket.empty(0).new_full((), torch.nan if has_nan else 0)
    return [nothing.expand(info.shape) for info in bucket.infos]


class _Unshard(torch.autograd.Function):
    """A sharded parameter's values, with its gradient going to the parameter."""

    @staticmethod
    def forward(ctx: Any, param: ShardedParameter) -> Tensor:
        owner, info = _find(param)
        full = owner.weights_for_backward(info, exposed=True)
        return info.shaped(full, info.span.start).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _gradient_edge(param: ShardedParameter) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return torch.autograd.graph.get_gradient_edge(param)


def _reads_no_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        # `model.to(device)` assigns a parameter that is there already to its own `.data`.
        is_idle = name == "__set__" and args[0] is args[1]
        return attribute in _ATTRIBUTES or attribute.startswith("is_") or is_idle
    if name in _CONVERSIONS:
        # In backward the result is computed with, as when save_on_cpu brings a weight back.
        return not isinstance(args[0], ShardedParameter) or (
            not in_backward() and _changes_nothing(func, args, kwargs)
        )
    return name in _METHODS


def _changes_nothing(conversion: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    sample = args[0].new_empty(0)
    return "memory_format" not in kwargs and conversion(sample, *args[1:], **kwargs) is sample


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The arguments that ``func`` changes."""
    if _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
        # torch.nn.init passes its tensor by keyword.
        return args[0] if args else kwargs
    return kwargs.get("out")


def _sharded_in(arguments: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, ShardedParameter)]


def _find(param: Tensor) -> tuple[Owner, ParamInfo]:
    for owner in OWNERS:
        if (info := owner.sharded.info_of(param)) is not None:
            return owner, info
    raise RuntimeError(
        "This parameter's values were in stage-3 shards, which are gone with their model. Call "
        "optimizer.unwrap() before dropping a model whose parameters you want to keep. If "
        "wrapping has failed halfway, build the model again."
    )


def _refusal(param: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{_find(param)[1].name} is in shards (stage 3), so it can't be read or changed here. "
        "Do that inside `with optimizer.gathered():` on every rank, or use model.state_dict(). If "
        "a forward uses this weight outside the module that owns it, or calls a part of a unit "
        "directly, pass ZeroOptimizer `units=` that contain both the weight and its use."
    )
