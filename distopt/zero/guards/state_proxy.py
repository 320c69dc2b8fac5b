"""``StateProxy``: what ``optimizer.state`` is, when each rank holds only a part of it.

Every rank sees the same parameters, keys and shapes. Deleting, assigning and elementwise changes in
place act on each rank's part. Reading a value raises, unless this rank holds all of it.
"""

import weakref
import zlib
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from distopt.comm.streams import HOST
from distopt.comm.summaries import checksum, comparable
from distopt.optim.wrapper import State, parameters_of
from distopt.zero.params import ParamInfo
from distopt.zero.steppers import Sketch, Stepper, as_whole, map_tensors, whole_shape

aten = torch.ops.aten

_WRITES = {aten.zero_, aten.fill_, aten.copy_}
_NEEDS_NO_VALUES = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.rand_like, aten.randn_like, aten.new_zeros, aten.new_ones, aten.new_full),
}

# Those that someone holds, by the ``id`` of their stepper and by parameter.
_views: "weakref.WeakValueDictionary[tuple[int, ParamInfo | None], Any]" = (
    weakref.WeakValueDictionary()
)


class _Mapping(MutableMapping[Any, Any]):
    def __len__(self) -> int:
        return len(list(iter(self)))

    def get(self, key: object, default: Any = None) -> Any:
        # A missing key reads as an empty state, as in torch.
        return default if key not in self else self[key]  # noqa: SIM401

    def setdefault(self, key: object, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> State:
        return dict(self)

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


class StateProxy(_Mapping):
    """The state of a frozen parameter, and an entry that is no parameter's, are whole as they are.

    Attributes:
        local: What this rank holds.
    """

    def __init__(self, optimizer: Optimizer, stepper: Stepper, local: State) -> None:
        # A cycle would keep the state in memory after the optimizer is dropped.
        self._optimizer = weakref.ref(optimizer)
        self.stepper, self.local = stepper, local

    @classmethod
    def of(cls, optimizer: Optimizer, stepper: Stepper, local: State) -> "StateProxy":
        proxy = _views.setdefault((id(stepper), None), cls(optimizer, stepper, local))
        proxy.local = local
        return proxy

    def renewed(self) -> "StateProxy":
        """An empty state in this one's place. Whoever holds this one keeps the old values."""
        optimizer, stepper, local, kept = self.optimizer(), self.stepper, self.local, self.copy()
        self.clear()
        _let_go((id(stepper), None), kept)
        return StateProxy.of(optimizer, stepper, local)

    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise RuntimeError("This state is in shards, and its optimizer is gone. Keep that.")
        return optimizer

    def __getitem__(self, key: Any) -> Any:
        if (info := self._placed(key)) is None:
            return self.local[key]
        return _views.setdefault((id(self.stepper), info), _Entry(self, info))

    def __setitem__(self, key: Any, value: Any) -> None:
        if (info := self._placed(key)) is None:
            self.local[key] = value
            return
        entries, entry = dict(value), _Entry(self, info)
        for name, each in entries.items():
            entry.check(name, each)
        if value is not _views.get((id(self.stepper), info)):
            self._remove(info)
            entry.update(entries)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if (info := self._placed(key)) is None:
            del self.local[key]
        else:
            self._remove(info)

    def __contains__(self, key: Any) -> bool:
        info = self._placed(key)
        return key in self.local if info is None else bool(_Entry(self, info))

    def __iter__(self) -> Iterator[Any]:
        keys = dict.fromkeys([*parameters_of(self.optimizer()), *self.local])
        return iter([key for key in keys if key in self])

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self or self._placed(key) is None:
            return self.local.pop(key, *default)
        entry = self[key]
        del self[key]
        return entry

    def clear(self) -> None:
        for info in sorted(self.stepper.placed, key=lambda info: info.index):
            self._remove(info)
        self.local.clear()

    def copy(self) -> State:
        return {key: dict(v) if isinstance(v, _Entry) else v for key, v in self.items()}

    def _remove(self, info: ParamInfo) -> None:
        entry = _Entry(self, info)
        if (key := (id(self.stepper), info)) in _views:
            _let_go(key, dict(entry))
        entry.clear()

    def _placed(self, key: Any) -> ParamInfo | None:
        info = self.stepper.sharded.info_of(key)
        return info if info in self.stepper.placed else None


class _Entry(_Mapping):
    """The state of one parameter."""

    def __init__(self, proxy: StateProxy, info: ParamInfo) -> None:
        self._proxy, self._stepper, self._info = proxy, proxy.stepper, info

    def __getitem__(self, key: Any) -> Any:
        stepper, info = self._stepper, self._info
        sketch, value = self._sketches()[key], self._proxy.local.get(info.param, {}).get(key)
        if stepper.sharded.shards == 1:
            return as_whole(info, key, value) if stepper.is_cut(key, value) else value
        part = _Part(stepper, info, key, value)
        return part if sketch is None else _ShardedTensor(part, sketch)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.check(key, value)
        proxy, stepper, info = self._proxy, self._stepper, self._info
        part = value.part if isinstance(value, _ShardedTensor) else value
        if not isinstance(part, _Part):
            _note_edit(stepper, info, key, value)
            groups = proxy.optimizer().param_groups
            group: State = next((g for g in groups if id(info.param) in map(id, g["params"])), {})
            stepper.put(proxy.optimizer(), group, info, {key: value})
            return
        stepper.sketches.setdefault(info, {})[key] = None if part is value else value.sketch
        if part.value is not None:
            proxy.local[info.param][key] = part.value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        _note_edit(self._stepper, self._info, key)
        self._stepper.sketches.get(self._info, {}).pop(key, None)
        self._proxy.local.get(self._info.param, {}).pop(key, None)
        if not self._stepper.sketches.get(self._info):
            self.clear()

    def __contains__(self, key: object) -> bool:
        return key in self._sketches()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sketches())

    def clear(self) -> None:
        _note_edit(self._stepper, self._info)
        self._stepper.forget(self._proxy.optimizer(), self._info)

    def check(self, key: object, value: object) -> None:
        """Raise unless the value can be assigned."""
        info, part = self._info, value.part if isinstance(value, _ShardedTensor) else value
        shape = whole_shape(info, key)
        if isinstance(part, _Part):
            if part.info is not info or part.stepper is not self._stepper:
                part.refuse()
        elif self._stepper.is_cut(key, value) and getattr(value, "shape", None) != shape:
            raise ValueError(
                f"The state {key!r} of {info.name} is cut into shards along with it, so it needs "
                f"its shape, {shape}."
            )

    def _sketches(self) -> Mapping[Any, Sketch | None]:
        stepper, info = self._stepper, self._info
        return {**stepper.sketches.get(info, {}), **stepper.sketch(self._proxy.optimizer(), info)}


class _Part:
    """This rank's part of one value, or None. By itself it stands for a value that is no tensor."""

    def __init__(self, stepper: Stepper, info: ParamInfo, key: object, value: Any) -> None:
        self.stepper, self.info, self.key, self.value = stepper, info, key, value

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"The state {self.key!r} of {self.info.name} is in shards, so it can't be read here. "
            "It can be deleted, assigned, or changed in place element by element, as by zero_(). "
            "For anything else, call optimizer.state_dict() on every rank, which is whole, and "
            "give your changes to optimizer.load_state_dict()."
        )

    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __getitem__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __reduce_ex__ = __getattr__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __mod__ = refuse

    def __repr__(self) -> str:
        return "a value in shards"


class _ShardedTensor(Tensor):
    """Has the whole tensor's shape, and no memory."""

    part: _Part
    sketch: Sketch

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, part: _Part, sketch: Sketch) -> "_ShardedTensor":
        device = HOST if sketch.on_host else part.info.device
        tensor = Tensor._make_wrapper_subclass(cls, sketch.shape, dtype=sketch.dtype, device=device)
        tensor.part, tensor.sketch = part, sketch
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        (first, *rest), kwargs, kind = args, kwargs or {}, func.overloadpacket
        if kind is aten._foreach_zero_:
            for each in first:
                each.zero_()
            return None
        others = [each for each in tree_leaves((rest, kwargs)) if isinstance(each, cls)]
        if others or not isinstance(first, cls):
            next(
                each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)
            ).part.refuse()
        if kind is aten.detach:
            return cls(first.part, first.sketch)
        if kind in _NEEDS_NO_VALUES:
            blank = torch.empty(first.shape, dtype=first.dtype, device=first.device)
            return func(blank, *rest, **kwargs)
        is_in_place = kind.__name__.endswith("_") and torch.Tag.pointwise in func.tags
        if not (is_in_place or kind in _WRITES):
            first.part.refuse()
        part = first.part
        _note_edit(part.stepper, part.info, part.key, kind.__name__, rest, kwargs)
        if part.value is not None:
            func(part.value, *map_tensors(rest, first._beside_part), **kwargs)
        return first

    def _beside_part(self, whole: Tensor) -> Tensor:
        """The elements of another tensor that meet this rank's."""
        part, info = self.part, self.part.info
        if not whole.dim() or not part.stepper.is_cut(part.key, part.value):
            return whole
        return part.stepper.own_piece(info, part.key, whole.expand(self.shape))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self.part.refuse()

    numpy = tolist = data_ptr = __deepcopy__ = __reduce_ex__ = _refuse

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.copy_(values)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Tensor in shards (shape={tuple(self.shape)}, dtype={self.dtype})"


def _let_go(key: tuple[int, ParamInfo | None], values: State) -> None:
    """Turn a view into a dict of its own, as a dict that is taken out of the state stays whole."""
    view = _views.pop(key)
    view.__class__, view.__dict__ = UserDict, {"data": values}


def _note_edit(stepper: Stepper, info: ParamInfo, *edit: object) -> None:
    described = comparable(map_tensors(edit, checksum))
    stepper.edits = zlib.crc32(f"{info.index} {described}".encode(), stepper.edits)
