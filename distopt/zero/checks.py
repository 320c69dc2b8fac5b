"""What ZeroOptimizer refuses, or warns of, before it changes anything."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.precision.scalers import LossScaler
from distopt.zero.options import Options, is_number
from distopt.zero.slots import ROOT_UNIT, Slot, bucketed
from distopt.zero.stepping.wrapped import parameters_of

# By name, so that none has to be imported.
_PARALLEL_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FSDPModule",
    "FullyShardedDataParallel",
}
# Below this size it hardly matters that stage 3 gathers a model all at once.
_LARGE_MODEL_BYTES = 2**27


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass the nn.Module first, and then its "
            "optimizer: ZeroOptimizer(model, optimizer)."
        )
    for module in model.modules():
        if found := _PARALLEL_WRAPPERS & {kind.__name__ for kind in type(module).__mro__}:
            raise TypeError(
                f"The model is wrapped in {found.pop()}, and ZeroOptimizer averages the gradients "
                "by itself. Pass the plain model. Beside DDP, use ZeroRedundancyOptimizer."
            )
    if next(model.parameters(), None) is None:
        raise ValueError(f"This {type(model).__name__} has no parameters to shard.")
    for name, param in model.named_parameters():
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(f"{name} is lazy, and has no shape yet. Run one forward first.")


def check_membership(model: nn.Module, optimizers: Sequence[object]) -> None:
    """Every parameter of the optimizers is the model's, and is stepped once."""
    names = {id(param): name for name, param in model.named_parameters()}
    seen: set[int] = set()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is {optimizer!r:.80}. Pass an optimizer that you have built, such as "
                "torch.optim.AdamW(model.parameters()), a list of them, or None."
            )
        for param in parameters_of(optimizer):
            if id(param) not in names:
                raise ValueError(
                    f"{type(optimizer).__name__} has a parameter of shape {tuple(param.shape)} "
                    "that is not in the model. Register it on the model, or pass a module that "
                    "holds both, such as nn.ModuleList([model, loss]). If the model's parameters "
                    "were replaced, build the optimizer again."
                )
            if id(param) in seen:
                raise ValueError(
                    f"{names[id(param)]} is given twice, and would be stepped twice. Put each "
                    "parameter in one group of one optimizer."
                )
            seen.add(id(param))


def check_max_norm(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and is_number(value) and 0 < value <= math.inf):
        raise ValueError(f"{name} is {value!r}. Pass a positive number.")


def check_step_settings(max_grad_norm: object, loss_scaler: object) -> None:
    if max_grad_norm is not None:
        check_max_norm("max_grad_norm", max_grad_norm)
    if loss_scaler is not None and not isinstance(loss_scaler, LossScaler):
        raise TypeError(
            f"loss_scaler is {loss_scaler!r:.80}. Pass distopt.DynamicLossScaler() or "
            "distopt.LossScaler(scale). torch's GradScaler goes around the wrapper, as around any "
            "optimizer."
        )


def check_tensors(slots: Sequence[Slot], options: Options) -> None:
    """The parameters that go into buckets are dense, and each has memory of its own."""
    for slot in bucketed(slots, options):
        data = slot.param.data
        if type(data) is not Tensor or data.layout != torch.strided or data.is_quantized:
            raise TypeError(
                f"{slot.name} is a {type(data).__name__} with the layout {data.layout}, which "
                "can't go into a flat bucket. Freeze it, and use a stage below 3."
            )
    dense = [slot for slot in slots if _is_plain_block(slot.param)]
    dense.sort(key=lambda slot: (str(slot.param.device), slot.param.data_ptr()))
    for first, second in itertools.pairwise(dense):
        a, b = first.param, second.param
        overlap = a.device == b.device and b.data_ptr() < a.data_ptr() + a.nbytes
        if overlap and (a.requires_grad or b.requires_grad):
            raise ValueError(
                f"{first.name} and {second.name} are two parameters on the same memory, and the "
                "buckets would untie them. Tie them as one: `head.weight = embedding.weight`."
            )


def warn_of_differences(model: nn.Module, world_size: int) -> None:
    local_statistics = (
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and not isinstance(module, nn.SyncBatchNorm)
    )
    if world_size > 1 and (name := next(local_statistics, None)) is not None:
        _warn(
            f"The model has batch norm ({name or 'the model itself'}). Each rank takes statistics "
            "from its own batch, so the result differs from one process's, and the running "
            "statistics drift apart. On GPUs, nn.SyncBatchNorm.convert_sync_batchnorm(model) "
            "shares them."
        )


def warn_of_underflow(slots: Iterable[Slot], loss_scaler: LossScaler | None) -> None:
    if loss_scaler is None and any(
        slot.dtype == torch.float16 and slot.param.requires_grad for slot in slots
    ):
        _warn(
            "Small float16 gradients round to zero. Pass loss_scaler=distopt.DynamicLossScaler() "
            "and call optimizer.backward(loss), or train in torch.bfloat16."
        )


def warn_of_one_unit(slots: Sequence[Slot]) -> None:
    nbytes = sum(slot.numel * slot.dtype.itemsize for slot in slots)
    if nbytes > _LARGE_MODEL_BYTES and all(slot.unit == ROOT_UNIT for slot in slots):
        _warn(
            "Stage 3 found no ModuleList of blocks, so each forward gathers the whole model at "
            "once. Name the blocks with units=, as classes or as modules."
        )


def _warn(message: str) -> None:
    # Past this function, its caller, the assembly and the constructor.
    warnings.warn(message, stacklevel=5)


def _is_plain_block(param: Tensor) -> bool:
    """Whether the tensor's elements fill one range of real memory."""
    if type(param.data) is not Tensor or param.layout != torch.strided or param.is_meta:
        return False
    extent = sum((n - 1) * stride for n, stride in zip(param.shape, param.stride(), strict=True))
    return param.numel() == extent + 1 > 0
