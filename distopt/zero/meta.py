"""Moving a model's values into the buckets. One on the meta device is filled a unit at a time."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from distopt.comm import world
from distopt.zero.bucket import Bucket
from distopt.zero.guards import checks
from distopt.zero.model import ShardedModel
from distopt.zero.params import ParamInfo, dense_strides
from distopt.zero.stage3 import Stage3

Init = Callable[[nn.Module], object]

_PHASE = "ZeroOptimizer()"
# Where there is no NaN, every byte of a tensor that nobody has filled is this.
_UNFILLED_BYTE = 0xA5


def load_values(
    model: nn.Module,
    sharded: ShardedModel,
    buckets: Sequence[Bucket],
    stage3: Stage3 | None,
    init: Init | None,
    device: torch.device | None,
) -> None:
    """Move rank 0's values into the buckets, unit by unit, and the buffers to the device."""
    comm = sharded.comm
    by_unit: dict[int, list[Bucket]] = defaultdict(list)
    for bucket in buckets:
        by_unit[bucket.unit].append(bucket)

    any_meta = any(comm.check_ranks(_PHASE, share=bool(meta_tensors(model))))
    if init is not None and not any_meta:
        warnings.warn("init is not used: nothing is on the meta device.", stacklevel=4)
    filler = Filler(
        model, sharded.infos, init, device or world.device(), needs_values=comm.rank == 0
    )
    for unit in filler.units():
        if any_meta:
            try:
                with comm.checking(_PHASE):
                    filler.fill(unit)
            except Exception:
                filler.undo()
                if stage3 is not None:
                    stage3.close()
                raise
        for bucket in by_unit[unit]:
            trainable = bucket.infos[0].param.requires_grad
            bucket.load(from_rank_0=True, replicated=stage3 is None, trainable=trainable)
            if stage3 is not None:
                stage3.unbind(bucket)
            sharded.trim_heap(bucket)

    for info in sharded.infos:
        if info.bucket is None:
            info.param.data = info.param.data.to(info.device, info.dtype)
            comm.broadcast_tensor(info.param if info.param.is_sparse else info.param.data)
    if device is not None:
        move_buffers(model, device)
    # A buffer's device picks its transport.
    kinds = {f"the device of {name}": each.device.type for name, each in model.named_buffers()}
    comm.check_ranks(_PHASE, same={checks.MODEL: kinds})
    for buffer in model.buffers():
        comm.broadcast_tensor(buffer)


def move_buffers(model: nn.Module, device: torch.device | str) -> None:
    """Unlike ``model.to``, this leaves the parameters alone."""
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, moved.get(id(buffer), buffer))


def meta_tensors(model: nn.Module) -> list[str]:
    named = (*model.named_parameters(), *model.named_buffers())
    return [name for name, tensor in named if tensor.is_meta]


class Filler:
    """Gives memory to meta tensors, and calls ``init`` on the modules that hold them.

    Modules come in the order of ``model.apply``, so that one seed gives the same weights.

    Args:
        needs_values: False on ranks other than 0, which only need room for rank 0's values.
    """

    def __init__(
        self,
        model: nn.Module,
        infos: Sequence[ParamInfo],
        init: Init | None,
        device: torch.device,
        *,
        needs_values: bool,
    ) -> None:
        self._init, self._device, self._needs_values = init, device, needs_values
        self._names = {module: name for name, module in model.named_modules()}
        self._on_meta = {m for m in self._names if any(t.is_meta for t in _own(m).values())}
        self._unchecked: list[tuple[nn.Module, str]] = []
        self._modules = list(dict.fromkeys(_children_first(model)))
        self._infos = {id(info.param): info for info in infos}

        last_holder = {}
        for position, module in enumerate(self._modules):
            for param in module.parameters(recurse=False):
                last_holder[self._infos[id(param)].unit] = position
        self._last_holder = last_holder
        self._done = 0
        self._undo = ExitStack()

    def units(self) -> list[int]:
        """The units, in the order in which to fill them."""
        return sorted(self._last_holder, key=self._last_holder.__getitem__)

    def fill(self, unit: int) -> None:
        """Afterwards the unit's parameters have values. After the last unit, everything has."""
        is_last = unit == self.units()[-1]
        stop = len(self._modules) if is_last else self._last_holder[unit] + 1
        for module in self._modules[self._done : stop]:
            if module in self._on_meta:
                self._fill_module(module)
        self._done = max(self._done, stop)

        waiting, self._unchecked = self._unchecked, []
        for module, name in waiting:
            info = self._infos.get(id(getattr(module, name)))
            if is_last or (info is not None and info.unit == unit):
                self._check_filled(module, name)
            else:
                self._unchecked.append((module, name))

    def undo(self) -> None:
        """Put what was filled back on the meta device, so that a second try fills it again."""
        self._undo.close()

    def _fill_module(self, module: nn.Module) -> None:
        for name, tensor in _own(module).items():
            self._undo.callback(setattr, module, name, tensor)
            if tensor.is_meta:
                twin = _blank_like(tensor, self._device, marked=self._needs_values)
                _swap(tensor, twin, type(tensor))
                self._undo.callback(_swap, tensor, twin, type(tensor))
                self._unchecked.append((module, name))
        parameters = [id(param) for param in module.parameters(recurse=False)]
        if self._init is not None:
            with torch.no_grad():
                self._init(module)
        if parameters != [id(param) for param in module.parameters(recurse=False)]:
            raise ValueError(
                f"init replaced a parameter of {self._names[module] or 'the model'}, and the "
                "optimizer holds the old one. Fill it in place, as `weight.copy_(values)` does."
            )

    def _check_filled(self, module: nn.Module, name: str) -> None:
        tensor = getattr(module, name)
        if tensor.is_meta or (self._needs_values and _is_unfilled(tensor.detach())):
            path = f"{self._names[module]}.{name}".lstrip(".")
            raise ValueError(
                f"init left {path} without values: it was on the meta device. Make init fill "
                f"every parameter and buffer of a {type(module).__name__}."
            )


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _own(module: nn.Module) -> dict[str, Tensor]:
    return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))


def _swap(tensor: Tensor, twin: Tensor, kind: type[Tensor]) -> None:
    """In place, so that ties and the optimizer's references hold."""
    tensor.__class__ = kind
    # torch.utils.swap_tensors refuses a tensor with weak references, such as an LSTM's weight.
    torch._C._swap_tensor_impl(tensor, twin)


def _blank_like(tensor: Tensor, device: torch.device, *, marked: bool) -> Tensor:
    """``marked`` lets ``_is_unfilled`` recognise it."""
    flat = torch.zeros(tensor.numel(), dtype=tensor.dtype, device=device)
    if marked and _has_nan(flat):
        flat.fill_(torch.nan)
    elif marked:
        flat.view(torch.uint8).fill_(_UNFILLED_BYTE)
    shaped = flat.as_strided(tensor.shape, dense_strides(tensor))
    return shaped.detach().requires_grad_(tensor.requires_grad)


def _is_unfilled(tensor: Tensor) -> bool:
    if _has_nan(tensor):
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool(
        (tensor.reshape(-1).view(torch.uint8) == _UNFILLED_BYTE).all()
    )


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
