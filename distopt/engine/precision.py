"""What a config's precision keys mean for the weights, the wire, the forward and the loss scale."""

import re
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from distopt.precision.scalers import DynamicLossScaler, LossScaler

if TYPE_CHECKING:
    from distopt.engine.config import Config

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_GRAD_SCALERS_WINDOW = 2000


def weights_dtype(config: "Config") -> torch.dtype | None:
    """None leaves the weights as they are."""
    if config.fp16.enabled:
        return torch.float16
    return torch.bfloat16 if config.bf16.enabled else None


def wire_dtype(config: "Config") -> torch.dtype | None:
    return _DTYPES.get(config.communication_data_type or "")


def autocast_dtype(config: "Config", device: torch.device) -> torch.dtype | None:
    """None if ``torch_autocast`` is off."""
    if not config.torch_autocast.enabled:
        return None
    return _DTYPES.get(config.torch_autocast.dtype or "", torch.get_autocast_dtype(device.type))


def skips_non_finite(config: "Config", model: nn.Module, device: torch.device) -> bool:
    """Whether the model computes in bf16, by whichever means, and the config wants the check."""
    weights = weights_dtype(config)
    dtypes = {weights} if weights else {param.dtype for param in model.parameters()}
    is_bf16 = torch.bfloat16 in {*dtypes, autocast_dtype(config, device)}
    return is_bf16 and config.bf16.check_grad_overflow


def kept_in_fp32(config: "Config", model: nn.Module) -> tuple[str, ...] | None:
    """The config's patterns. One that finds nothing may be misspelt, or meant for another model."""
    patterns = config.data_types.keep_in_fp32_modules
    if patterns and weights_dtype(config):
        tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        for pattern in patterns:
            if not any(re.search(pattern.replace("*", ".*"), name) for name, _ in tensors):
                warnings.warn(
                    f"data_types.keep_in_fp32_modules has {pattern!r}, which matches nothing in "
                    "this model. See model.named_parameters() for the names.",
                    stacklevel=1,
                )
    return patterns


def build_scaler(config: "Config", device: torch.device) -> LossScaler | None:
    fp16 = config.fp16
    if not fp16.enabled:
        if autocast_dtype(config, device) != torch.float16:
            return None
        return DynamicLossScaler(2**16, scale_window=_GRAD_SCALERS_WINDOW)
    if fp16.loss_scale:
        return LossScaler(fp16.loss_scale)
    first = 2.0**fp16.initial_scale_power
    return DynamicLossScaler(
        first,
        scale_window=fp16.loss_scale_window,
        min_scale=min(first, fp16.min_loss_scale or sys.float_info.min),
        delayed_shift=max(1, fp16.hysteresis),
        consecutive_hysteresis=fp16.consecutive_hysteresis,
    )


def call_model(
    model: Callable[..., Any], config: "Config", device: torch.device, args: Any, kwargs: Any
) -> Any:
    if config.fp16.enabled and config.fp16.auto_cast:
        args, kwargs = tree_map_only(Tensor, _to_half, (args, kwargs))
    if (dtype := autocast_dtype(config, device)) is None:
        return model(*args, **kwargs)
    with torch.autocast(device.type, dtype):
        return model(*args, **kwargs)


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
