"""How one parameter's state is named in 8 bits, and its conversion to and from 32.

A moment such as ``exp_avg`` becomes ``exp_avg_codes``, in the parameter's shape, and the flat
``exp_avg_scales``. The strides of the codes say which elements form a group.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.optim.kernels import formats
from distopt.optim.kernels.fused import FUSED_DTYPES

State = dict[Any, Any]

#: The dtype of each moment's codes.
MOMENTS = {
    "exp_avg": torch.int8,
    "momentum_buffer": torch.int8,
    "exp_avg_sq": torch.uint8,
    "max_exp_avg_sq": torch.uint8,
}
CODES = {name: f"{name}_codes" for name in MOMENTS}
SCALES = {name: f"{name}_scales" for name in MOMENTS}
SCALE_KEYS = frozenset(SCALES.values())
#: Of every key that an 8-bit state may have.
DTYPES = {CODES[name]: dtype for name, dtype in MOMENTS.items()} | {
    SCALES[name]: formats.SCALE_DTYPES[dtype] for name, dtype in MOMENTS.items()
}


def bits_of(group: Mapping[str, Any]) -> int:
    return 8 if group.get("state_bits") == 8 else 32


def bits_option(bits: int) -> dict[str, int]:
    """For an optimizer's defaults. In 32 bits its groups are exactly torch's."""
    return {} if type(bits) is int and bits == 32 else {"state_bits": bits}


def with_bits_of(group: Mapping[str, Any], loaded: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings after a load. The state is converted, so ``state_bits`` stays."""
    own = {key: value for key, value in group.items() if key == "state_bits"}
    return {key: value for key, value in loaded.items() if key != "state_bits"} | own


def any_coded(optimizers: Iterable[Optimizer]) -> bool:
    return any(bits_of(group) == 8 for each in optimizers for group in each.param_groups)


def check_codable(params: Sequence[Tensor]) -> None:
    for param in params:
        is_plain = type(param).__name__ != "DTensor" and param.layout == torch.strided
        if param.dtype not in FUSED_DTYPES or not is_plain:
            raise TypeError(
                "state_bits=8 takes plain dense tensors of float32, bfloat16 and float16, and a "
                f"parameter is a {type(param).__name__} of {param.dtype}. Put it in a group with "
                "state_bits=32."
            )


def zeros(name: str, like: Tensor) -> State:
    dtype, groups = MOMENTS[name], formats.count_groups(like.numel())
    scales = like.new_zeros(groups, dtype=formats.SCALE_DTYPES[dtype])
    return {CODES[name]: torch.zeros_like(like, dtype=dtype), SCALES[name]: scales}


def converted(state: State, bits: int, strides: Sequence[int]) -> State:
    """The state in so many bits, for a parameter with these strides. What fits is not copied."""
    result = dict(state)
    for name in MOMENTS:
        if CODES[name] in result and SCALES[name] in result:
            codes = result[CODES[name]]
            if bits == 32 or not codes.permute(_order_for(codes, strides)).is_contiguous():
                result[name] = _decoded(result.pop(CODES[name]), result.pop(SCALES[name]))
        if bits == 8 and isinstance(result.get(name), Tensor):
            result[CODES[name]], result[SCALES[name]] = _encoded(name, result.pop(name), strides)
    return result


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    count = codes.numel()
    if codes.dtype not in formats.SCALE_DTYPES or len(scales) != formats.count_groups(count):
        raise ValueError(
            f"An 8-bit state has {count} codes of {codes.dtype}, and {len(scales)} scales. Load it "
            "as it was saved, without a cast or a resize."
        )
    values = torch.empty_like(codes, dtype=torch.float32)
    order = formats.address_order(values.stride())
    groups = formats.grouped([codes.permute(order).reshape(-1)], codes.dtype)
    values.permute(order).view(-1).copy_(formats.decode(groups, scales).view(-1)[:count])
    return values


def _encoded(name: str, values: Tensor, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    order = _order_for(values, strides)
    groups = formats.grouped([values.to_dense().permute(order).reshape(-1)], torch.float32)
    padded, scales = formats.encode(groups, MOMENTS[name])
    codes = torch.empty_permuted(values.shape, order, dtype=padded.dtype, device=values.device)
    codes.permute(order).view(-1).copy_(padded.view(-1)[: values.numel()])
    return codes, scales


def _order_for(state: Tensor, strides: Sequence[int]) -> list[int]:
    """A state of another shape than its parameter's is refused later."""
    fits = len(strides) == state.dim()
    return formats.address_order(strides) if fits else list(range(state.dim()))
