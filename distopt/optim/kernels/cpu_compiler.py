"""Compiling a loop, and keeping the result on disk where that is possible."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba import types

from distopt.optim.kernels import cpu_intrinsics, cpu_loops, cpu_vectors, formats
from distopt.optim.kernels.cpu_loops import Loop


def compiled(source: Callable[..., Loop], constants: tuple[int, ...], numbers: int) -> Loop:
    """The loop that ``source(*constants)`` returns, for a tuple of so many fp32 numbers.

    It is the machine code's own entry, so a call runs no Python.
    """
    (overload,) = _dispatcher(source, constants, numbers).overloads.values()
    return overload.entry_point


@functools.cache
def _dispatcher(source: Callable[..., Loop], constants: tuple[int, ...], numbers: int) -> Any:
    signature = types.void(
        types.int64[:, ::1],
        types.Tuple([types.float32] * numbers),
        types.int64,
        types.float64[:, ::1],
    )
    loop = source(*constants)
    jit = functools.partial(numba.njit, signature, nogil=True, error_model="numpy")
    try:
        # numba keeps one index for each name, and doesn't lock it. Ranks that compiled different
        # loops under one name at the same moment could be left with each other's code.
        loop.__qualname__ = "_".join([source.__name__, *(str(int(c)) for c in constants), _stamp()])
        return jit(cache=True)(loop)
    except Exception:
        # The cache is read-only, full or damaged. Any other error comes again.
        return jit()(loop)


@functools.cache
def _stamp() -> str:
    """Of what else the code depends on. numba wouldn't notice a change to the intrinsics."""
    sources = list(map(inspect.getsource, (cpu_intrinsics, cpu_loops, cpu_vectors, formats)))
    machine = [binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()]
    settings = [numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES]
    return hashlib.sha256(repr([sources, machine, settings]).encode()).hexdigest()[:12]
