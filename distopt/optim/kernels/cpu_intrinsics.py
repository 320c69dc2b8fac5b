"""What numba lacks: narrow formats, memory by address, and an atomic counter.

A ``kind`` is a constant that says how elements are stored. In registers all are fp32. A ``place``
is the index of one element, or for a group that of its first and how many of its 32 exist.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distopt.optim.kernels.cpu_vectors import FLOAT, FLOATS, INT, VECTOR, call, like, spread
from distopt.optim.kernels.formats import DITHER_AN_ELEMENT, GROUP, LEAST_SCALE

NONE, FP32, BF16, FP16, INT8, UINT8 = range(6)

_BYTE, _SHORT, _LONG = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_STORED_AS = {FP32: FLOAT, BF16: _SHORT, FP16: _SHORT, INT8: _BYTE, UINT8: _BYTE}
_SCALE_KINDS = {INT8: BF16, UINT8: FP32}
_GROUP_PLACE = types.UniTuple(types.int64, 2)


@intrinsic(prefer_literal=True)
def place_at(_: Any, width: Any, start: Any, stop: Any) -> Any:
    """Of ``width`` elements from ``start``, and none from ``stop`` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if width.literal_value == 1:
            return arguments[1]
        count = call(builder, "smin", builder.sub(arguments[2], arguments[1]), _LONG(GROUP))
        return context.make_tuple(builder, _GROUP_PLACE, [arguments[1], count])

    result = types.int64 if width.literal_value == 1 else _GROUP_PLACE
    return result(width, types.int64, types.int64), build


@intrinsic(prefer_literal=True)
def load(_: Any, kind: Any, address: Any, place: Any) -> Any:
    return _values_at(place)(kind, types.int64, place), _code(_Code.load)


@intrinsic(prefer_literal=True)
def rounded(_: Any, kind: Any, value: Any) -> Any:
    """What a load would give after a store."""
    return types.float32(kind, types.float32), _code(_Code.rounded)


@intrinsic(prefer_literal=True)
def load_weight(_: Any, kind: Any, beside_kind: Any, weights: Any, beside: Any, place: Any) -> Any:
    """A master, with its correction, or its 16-bit copy where someone has edited that."""
    signature = _values_at(place)(kind, beside_kind, types.int64, types.int64, place)
    return signature, _code(_Code.load_weight)


@intrinsic(prefer_literal=True)
def store_weight(
    _: Any, kind: Any, beside_kind: Any, weights: Any, beside: Any, place: Any, value: Any
) -> Any:
    signature = types.void(kind, beside_kind, types.int64, types.int64, place, _values_at(place))
    return signature, _code(_Code.store_weight)


@intrinsic(prefer_literal=True)
def load_state(_: Any, kind: Any, address: Any, scales: Any, place: Any) -> Any:
    """Only codes have ``scales``."""
    return _values_at(place)(kind, types.int64, types.int64, place), _code(_Code.load_state)


@intrinsic(prefer_literal=True)
def store_state(
    _: Any, kind: Any, address: Any, scales: Any, place: Any, value: Any, offset: Any
) -> Any:
    """Codes are rounded down, after ``offset`` is added."""
    signature = types.void(kind, types.int64, types.int64, place, _values_at(place), offset)
    return signature, _code(_Code.store_state)


@intrinsic
def dither(_: Any, first: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        steps = FLOATS([FLOAT(n * DITHER_AN_ELEMENT) for n in range(GROUP)])
        total = builder.fadd(spread(builder, arguments[0]), steps)
        return builder.fsub(total, call(builder, "floor", total))

    return VECTOR(types.float32), build


@intrinsic
def add_square(_: Any, total: Any, value: Any) -> Any:
    """In float64. It is the one operation that may be reordered, so that sums are vectorised.

    All others keep their order: an element's result doesn't depend on where a shard begins.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = builder.fpext(arguments[1], ir.DoubleType())
        square = builder.fmul(wide, wide, flags=["contract"])
        return builder.fadd(arguments[0], square, flags=["reassoc", "contract"])

    return types.float64(types.float64, types.float32), build


@intrinsic
def take_next(_: Any, address: Any) -> Any:
    """Add 1 to the int64 at an address, atomically, and return what it was."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _LONG.as_pointer())
        return builder.atomic_rmw("add", counter, _LONG(1), "monotonic")

    return types.int64(types.int64), build


def _values_at(place: Any) -> Any:
    return VECTOR if place == _GROUP_PLACE else types.float32


def _code(method: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic's body. The method gets the kinds as Python's integers."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = [
            getattr(t, "literal_value", a) for t, a in zip(signature.args, arguments, strict=True)
        ]
        result = method(_Code(context, builder), *given)
        return context.get_dummy_value() if result is None else result

    return build


class _Code:
    """Writes the instructions, for one element or for a group. ``formats`` has the formulas."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.b = context, builder

    def load(self, kind: int, address: Any, place: Any) -> Any:
        return self._widen(kind, self._read(kind, address, place))

    def store(self, kind: int, address: Any, place: Any, value: Any) -> None:
        self._write(kind, address, place, self._narrow(kind, value))

    def rounded(self, kind: int, value: Any) -> Any:
        return self._widen(kind, self._narrow(kind, value))

    def load_weight(self, kind: int, beside_kind: int, weights: Any, beside: Any, at: Any) -> Any:
        b, weight = self.b, self.load(kind, weights, at)
        if beside_kind == NONE:
            return weight
        if beside_kind != INT8:
            copy = self.load(beside_kind, beside, at)
            return b.select(
                b.fcmp_ordered("==", copy, self.rounded(beside_kind, weight)), weight, copy
            )
        ints = like(weight, INT)
        bits, correction = b.bitcast(weight, ints), b.sext(self._read(INT8, beside, at), ints)
        # Zero wraps around, and so fails this test as inf and NaN do.
        below = b.sub(b.and_(bits, ints(0x7FFFFFFF)), ints(1))
        has_neighbours = b.icmp_unsigned("<", below, ints(0x7F7FFFFF))
        corrected = b.add(bits, b.shl(correction, ints(8)))
        return b.bitcast(b.select(has_neighbours, corrected, bits), weight.type)

    def store_weight(
        self, kind: int, beside_kind: int, weights: Any, beside: Any, at: Any, value: Any
    ) -> None:
        b, ints = self.b, like(value, INT)
        self.store(kind, weights, at, value)
        if beside_kind == INT8:
            rest = b.sub(b.bitcast(value, ints), b.bitcast(self.rounded(kind, value), ints))
            correction = b.ashr(b.add(rest, ints(128)), ints(8))
            self._write(INT8, beside, at, self._to_byte(correction, ints(-127), ints(127)))
        elif beside_kind != NONE:
            self.store(beside_kind, beside, at, value)

    def load_state(self, kind: int, address: Any, scales: Any, place: Any) -> Any:
        b, values = self.b, self.load(kind, address, place)
        if kind not in _SCALE_KINDS:
            return values
        scale = self.load(_SCALE_KINDS[kind], scales, self._group_of(place))
        if kind == INT8:
            fraction = b.fdiv(values, b.fsub(FLOATS(254.0), call(b, "fabs", values)))
            return b.fmul(fraction, spread(b, scale))
        roots = b.fmul(values, spread(b, b.fmul(scale, FLOAT(1 / 255))))
        return b.fmul(roots, roots)

    def store_state(
        self, kind: int, address: Any, scales: Any, place: Any, values: Any, offset: Any
    ) -> None:
        if kind not in _SCALE_KINDS:
            self.store(kind, address, place, values)
            return
        b, ints = self.b, like(values, INT)
        sizes = call(b, "fabs", values if kind == INT8 else call(b, "sqrt", values))
        # Sizes are in the order of their bits, where a NaN comes last.
        bits = call(b, "vector.reduce.smax", b.bitcast(sizes, ints), result=INT)
        bits = call(b, "smax", bits, b.bitcast(FLOAT(LEAST_SCALE), INT))
        if kind == INT8:
            bits = b.and_(b.add(call(b, "smin", bits, INT(0x7FC00000)), INT(0xFFFF)), INT(-0x10000))
        scale = b.bitcast(bits, FLOAT)
        self.store(_SCALE_KINDS[kind], scales, self._group_of(place), scale)
        if kind == INT8:
            exact = b.fdiv(b.fmul(FLOATS(254.0), values), b.fadd(sizes, spread(b, scale)))
            least, most = ints(-127), ints(127)
        else:
            exact = b.fmul(sizes, spread(b, b.fdiv(FLOAT(255.0), scale)))
            least, most = b.zext(b.fcmp_ordered(">", sizes, FLOATS(0.0)), ints), ints(255)
        codes = call(b, "floor", b.fadd(exact, spread(b, offset)))
        # LLVM may make anything of a NaN that is turned into an integer.
        codes = b.fptosi(b.select(b.fcmp_ordered("ord", codes, codes), codes, FLOATS(0.0)), ints)
        self._write(kind, address, place, self._to_byte(codes, least, most))

    def _to_byte(self, values: Any, least: Any, most: Any) -> Any:
        clamped = call(self.b, "smin", call(self.b, "smax", values, least), most)
        return self.b.trunc(clamped, like(values, _BYTE))

    def _group_of(self, place: Any) -> Any:
        return self.b.udiv(self.b.extract_value(place, 0), _LONG(GROUP))

    def _pointer(self, kind: int, address: Any, index: Any) -> Any:
        first = self.b.inttoptr(address, _STORED_AS[kind].as_pointer())
        return self.b.gep(first, [index], inbounds=True)

    def _read(self, kind: int, address: Any, place: Any) -> Any:
        if place.type == _LONG:
            return self.b.load(self._pointer(kind, address, place))
        b, vector = self.b, ir.VectorType(_STORED_AS[kind], GROUP)
        first, count = (
            self._pointer(kind, address, b.extract_value(place, 0)),
            b.extract_value(place, 1),
        )
        source, padded = cgutils.alloca_once_value(b, first), self._room(vector, first)
        # A tensor's last group goes through a copy, with zeros for the elements that it lacks.
        with b.if_then(b.icmp_signed("<", count, _LONG(GROUP)), likely=False):
            b.store(vector(None), b.bitcast(padded, vector.as_pointer()), align=1)
            self._copy(padded, first, count)
            b.store(padded, source)
        return b.load(b.bitcast(b.load(source), vector.as_pointer()), align=1)

    def _write(self, kind: int, address: Any, place: Any, stored: Any) -> None:
        b = self.b
        if place.type == _LONG:
            b.store(stored, self._pointer(kind, address, place))
            return
        first, count = (
            self._pointer(kind, address, b.extract_value(place, 0)),
            b.extract_value(place, 1),
        )
        padded = self._room(stored.type, first)
        with b.if_else(b.icmp_signed("<", count, _LONG(GROUP)), likely=False) as (short, whole):
            with short:
                b.store(stored, b.bitcast(padded, stored.type.as_pointer()), align=1)
                self._copy(first, padded, count)
            with whole:
                b.store(stored, b.bitcast(first, stored.type.as_pointer()), align=1)

    def _room(self, vector: Any, first: Any) -> Any:
        with self.b.goto_entry_block():
            return self.b.bitcast(self.b.alloca(vector), first.type)

    def _copy(self, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(
            self.b, target, source, count, self.context.get_abi_sizeof(source.type.pointee)
        )

    def _widen(self, kind: int, stored: Any) -> Any:
        b, floats, ints = self.b, like(stored, FLOAT), like(stored, INT)
        if kind == FP16:
            return b.fpext(b.bitcast(stored, like(stored, self._half())), floats)
        if kind == BF16:
            return b.bitcast(b.shl(b.zext(stored, ints), ints(16)), floats)
        return stored if kind == FP32 else (b.sitofp if kind == INT8 else b.uitofp)(stored, floats)

    def _narrow(self, kind: int, value: Any) -> Any:
        b, ints, shorts = self.b, like(value, INT), like(value, _SHORT)
        if kind == FP32:
            return value
        if kind == FP16:
            return b.bitcast(b.fptrunc(value, like(value, self._half())), shorts)
        # To the nearest, and ties to even. The carry could turn a NaN into a number.
        bits = b.bitcast(value, ints)
        bits = b.add(b.add(bits, ints(0x7FFF)), b.and_(b.lshr(bits, ints(16)), ints(1)))
        bits = b.select(b.fcmp_unordered("uno", value, value), ints(0x7FC00000), bits)
        return b.trunc(b.lshr(bits, ints(16)), shorts)

    def _half(self) -> Any:
        triple, _, features = self.context.codegen().magic_tuple()
        # LLVM would call a routine that numba doesn't link, and end the process.
        if not (triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")):
            raise NotImplementedError("This CPU has no instructions that convert float16.")
        return ir.HalfType()
