"""A numba type for one group of an 8-bit state: 32 fp32 numbers, which stay in registers.

Each operation takes such vectors, fp32 numbers or a mix, so one loop serves both kinds of state.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from distopt.optim.kernels.formats import GROUP

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS = ir.VectorType(FLOAT, GROUP)


class _Vector(types.Type):
    pass


VECTOR = _Vector("distopt_vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def like(value: Any, element: Any) -> Any:
    """The type with as many elements as ``value`` has."""
    return ir.VectorType(element, GROUP) if isinstance(value.type, ir.VectorType) else element


def spread(builder: Any, value: Any) -> Any:
    """A number in every place of a vector."""
    if isinstance(value.type, ir.VectorType):
        return value
    blank = ir.VectorType(value.type, GROUP)(ir.Undefined)
    first = builder.insert_element(blank, value, INT(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(INT, GROUP)(0))


def call(builder: Any, name: str, *arguments: Any, result: Any = None) -> Any:
    """One of LLVM's own functions. By default it returns its first argument's type."""
    first = arguments[0].type
    is_vector = isinstance(first, ir.VectorType)
    suffix = f"v{GROUP}{first.element.intrinsic_name}" if is_vector else first.intrinsic_name
    kind = ir.FunctionType(result or first, [each.type for each in arguments])
    return builder.call(
        builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", (), kind), arguments
    )


def _elementwise(build: Callable[..., Any], *kinds: Any) -> Any:
    """What an intrinsic returns: its signature, and its code."""
    is_vector = VECTOR in kinds

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build(builder, *(spread(builder, a) if is_vector else a for a in arguments))

    taken = [VECTOR if kind == VECTOR else types.float32 for kind in kinds]
    return (VECTOR if is_vector else types.float32)(*taken), generate


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """``left * right + addend``, as one instruction on a CPU that has one."""
    return _elementwise(lambda builder, *each: call(builder, "fmuladd", *each), left, right, addend)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return _elementwise(lambda builder, each: call(builder, "sqrt", each), value)


@intrinsic
def larger(_: Any, old: Any, new: Any) -> Any:
    """A new NaN wins."""

    def build(builder: Any, old: Any, new: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", old, new), old, new)

    return _elementwise(build, old, new)


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _elementwise(
            lambda builder, *each: getattr(builder, instruction)(*each), left, right
        )

    @overload(operation)
    def on_vectors(left: Any, right: Any) -> Any:
        # numba wants the annotations of both functions to be equal.
        def run(left: Any, right: Any) -> Any:
            return apply(left, right)

        return run if VECTOR in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
