"""Plain values as tagged JSON.

None, booleans, integers, finite floats, strings and lists are themselves. Anything else is an
object with one key, its tag. Decoding builds only the types that this file names.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distopt.checkpoint.tensors import DTYPES, name_of

Node = Any
#: The keys that lead to a value, from the name of its thing.
Place = tuple[Any, ...]
Store = Callable[[Place, Tensor], Node]

MAX_NESTING = 32

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}


def show(place: Place) -> str:
    return "things" + "".join(f"[{key!r}]" for key in place)


def encode(value: Any, at: Place, store: Store, depth: int = 0) -> Node:
    """``store`` takes each dense tensor, and returns the node that refers to it."""
    if depth > MAX_NESTING:
        raise ValueError(
            f"{show(at[:3])} is nested more than {MAX_NESTING} deep, or contains itself. "
            "Flatten it."
        )

    def inner(key: object, each: object) -> Node:
        return encode(each, (*at, key), store, depth + 1)

    def items() -> list[Node]:
        return [inner(number, each) for number, each in enumerate(value)]

    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Tensor):
        return _encode_tensor(value, at, store)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar"
        native = np.array(value, value.dtype.newbyteorder("="), order="C")
        return {kind: store(at, torch.from_numpy(native))}
    if isinstance(value, list):
        return items()
    if isinstance(value, Mapping):
        pairs = [[inner("key", key), inner(key, each)] for key, each in value.items()]
        return {_tag_of(value, _MAPPINGS) or "dict": pairs}
    if tag := _tag_of(value, _SEQUENCES):
        return {tag: items()}
    if tag := _tag_of(value, _SETS):
        # Equal sets must give equal text on every rank.
        return {tag: sorted(items(), key=json.dumps)}
    if isinstance(value, deque):
        return {"deque": [items(), value.maxlen]}
    return _encode_simple(value, at)


def decode(node: Node, fetch: Callable[[str], Tensor]) -> Any:
    """``fetch`` gives the tensor of a name."""
    if isinstance(node, list):
        return [decode(each, fetch) for each in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return fetch(content)
    content = decode(content, fetch)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    return _DECODERS[tag](content)


def _encode_tensor(tensor: Tensor, at: Place, store: Store) -> Node:
    if tensor.layout != torch.sparse_coo:
        return store(at, tensor)
    sparse = tensor.detach()
    indices, values = store((*at, 0), sparse._indices()), store((*at, 1), sparse._values())
    return {"sparse": [indices, values, list(sparse.shape)]}


def _encode_simple(value: object, at: Place) -> Node:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, PurePath):
        return {"path": value.as_posix()}
    if isinstance(value, torch.dtype):
        return {"dtype": name_of(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    advice = "Save its contents as numbers, strings, tensors, lists and dicts."
    if isinstance(value, nn.Module) or hasattr(value, "state_dict"):
        advice = "Give it a name of its own in things, or save its state_dict() in its place."
    elif isinstance(value, torch.Generator):
        advice = "Save its get_state() in its place."
    raise TypeError(
        f"{show(at)} is a {type(value).__name__}, which can't be saved: a checkpoint holds no "
        f"pickles. {advice}"
    )


def _tag_of(value: object, kinds: Mapping[str, type]) -> str | None:
    return next((tag for tag, kind in kinds.items() if isinstance(value, kind)), None)


def _sparse(content: list[Any]) -> Tensor:
    indices, values, shape = content
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=not values.is_meta)


def _array(tensor: Tensor) -> Any:
    """A trial run has no values to give."""
    return tensor if tensor.is_meta else tensor.cpu().numpy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    **_SETS,
    "float": float,
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": base64.b64decode,
    "range": lambda bounds: range(*bounds),
    "deque": lambda content: deque(*content),
    "path": Path,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "ndarray": _array,
    "numpy_scalar": lambda tensor: _array(tensor)[()],
    "sparse": _sparse,
}
