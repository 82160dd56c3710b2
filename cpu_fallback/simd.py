"""Sixteen-lane vectors and raw pointers for Numba.

LLVM's auto-vectoriser cannot pack the selected lanes of a vector, which is the basic step of the
tree construction and of the selection. So the kernels use explicit vectors. LLVM maps each to the
processor's registers: one of AVX-512, two of AVX2, or four of NEON.

Arithmetic has no fast-math flags, so only `multiply_add` is fused, and nothing is reordered.
Comparisons return masks, which combine with ``&``, ``|`` and ``~``. Pointers neither check bounds
nor hold a reference to their array: take them only from the arguments of a compiled function.
"""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numpy.typing import DTypeLike, NDArray

from cpu_fallback.caching import compile_cached

LANES = 16

Pointer = Any
Vector = Any

intrinsic: Callable[[Any], Callable[..., Any]] = numba.extending.intrinsic

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)

kernel = compile_cached(error_model="numpy")
"""Decorator for a function that Python calls."""

_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
routine = numba.njit(**_INTERNAL)
"""Decorator for a function that only compiled code calls."""

inlined = numba.njit(forceinline=True, **_INTERNAL)
"""Decorator for a function that only compiled code calls, and that is always inlined."""

expanded = numba.njit(inline="always", **_INTERNAL)
"""Like `inlined`, but never compiled alone, which would compile its callees' code once more."""


def allocate_aligned(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array that starts on a cache line, so that no vector spans two."""
    memory = np.empty(size + 64, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size]


@cache
def get_instruction_set() -> str:
    """Return the extension that kernels are compiled for: "AVX-512", "AVX2" or "baseline"."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return "AVX-512" if "+avx512bw" in features else "AVX2" if "+avx2" in features else "baseline"


class VectorType(types.Type):
    """The Numba type of `LANES` values of one scalar type."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


class _MaskType(VectorType):
    """The result of a comparison, stored as registers of `width` lanes.

    AVX2 has no mask registers, and LLVM would narrow one mask of 16 lanes to bytes after every
    comparison, with five shuffles.
    """

    def __init__(self) -> None:
        self.dtype = types.boolean
        self.width = 8 if get_instruction_set() == "AVX2" else LANES
        types.Type.__init__(self, f"mask({self.width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


@register_model(_MaskType)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, mask: _MaskType) -> None:
        register = ir.VectorType(ir.IntType(1), mask.width)
        super().__init__(manager, mask, ir.ArrayType(register, LANES // mask.width))


_INTS = VectorType(types.int32)
_FLOATS = VectorType(types.float32)


def _call_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    llvm_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, llvm_type, name), args)


def _shuffle_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))


def _join_registers(builder: Any, registers: list[Any]) -> Any:
    """Concatenate a power of two of `registers` into one vector."""
    if not (half := len(registers) // 2):
        return registers[0]
    low, high = (_join_registers(builder, part) for part in (registers[:half], registers[half:]))
    lanes = list(range(2 * low.type.count))
    return builder.shuffle_vector(low, high, ir.VectorType(_I32, len(lanes))(lanes))


def _split_registers(builder: Any, value: Any, width: int) -> list[Any]:
    """Split a vector or a mask into vectors of `width` lanes."""
    if isinstance(value.type, ir.ArrayType):
        registers: list[Any] = cgutils.unpack_tuple(builder, value)
        if value.type.element.count == width:
            return registers
        value = _join_registers(builder, registers)
    starts = range(0, LANES, width)
    return [_shuffle_lanes(builder, value, list(range(i, i + width))) for i in starts]


def _map_registers(builder: Any, function: Any, mask: _MaskType, *operands: Any) -> list[Any]:
    """Apply `function` to the lanes of `operands` in each register of a `mask` of that type."""
    columns = (_split_registers(builder, operand, mask.width) for operand in operands)
    return [function(*registers) for registers in zip(*columns, strict=True)]


def _to_vector(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType
) -> Any:
    """Return a vector `value` unchanged, or broadcast a scalar to every lane."""
    if isinstance(value_type, VectorType):
        return value
    lane = context.cast(builder, value, value_type, vector_type.dtype)
    first = builder.insert_element(context.get_value_type(vector_type)(ir.Undefined), lane, _I32(0))
    return _shuffle_lanes(builder, first, [0] * LANES)


def _find_vector_type(*operands: Any) -> VectorType | None:
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def _compare_lanes(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    is_integer = isinstance(a.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, a, b)


def _define_operation(
    function: Any, emit_code: Callable[..., Any], *, returns_mask: bool = False
) -> None:
    """Register a lane-wise binary operation with Numba. Either operand may be a scalar."""

    @infer_global(function)
    class _Template(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            vector = _find_vector_type(*args)
            if vector is None:
                return None
            return (_MaskType() if returns_mask else vector)(*args)

    def lower_operation(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _find_vector_type(*signature.args)
        assert vector is not None
        pairs = zip(args, signature.args, strict=True)
        a, b = (_to_vector(context, builder, *pair, vector) for pair in pairs)
        if not isinstance(signature.return_type, _MaskType):
            return emit_code(builder, a, b)
        registers = _map_registers(
            builder, partial(emit_code, builder), signature.return_type, a, b
        )
        return cgutils.pack_array(builder, registers)

    for operands in (VectorType,) * 2, (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operands)(lower_operation)


def _build_arithmetic(name: str) -> Callable[..., Any]:
    def emit_code(builder: Any, a: Any, b: Any) -> Any:
        is_integer = isinstance(a.type.element, ir.IntType)
        return getattr(builder, name if is_integer else "f" + name)(a, b)

    return emit_code


def _build_comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: _compare_lanes(builder, symbol, a, b)


def _build_extremum(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_compare_lanes(builder, symbol, a, b), a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    """Return the minimum of `a` and `b` in each lane."""
    raise NotImplementedError("this function can be called only from compiled code")


def maximum(a: Vector, b: Vector) -> Vector:
    """Return the maximum of `a` and `b` in each lane."""
    raise NotImplementedError("this function can be called only from compiled code")


def is_less_unsigned(a: Vector, b: Vector) -> Vector:
    """Return ``a < b`` for unsigned integers: for ``b >= 0``, the lanes with ``0 <= a < b``."""
    raise NotImplementedError("this function can be called only from compiled code")


_define_operation(
    is_less_unsigned, lambda builder, a, b: builder.icmp_unsigned("<", a, b), returns_mask=True
)
_define_operation(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_operation(operator.rshift, lambda builder, a, b: builder.ashr(a, b))
_define_operation(operator.lshift, lambda builder, a, b: builder.shl(a, b))
_define_operation(minimum, _build_extremum("<"))
_define_operation(maximum, _build_extremum(">"))
for _name in "add", "sub", "mul":
    _define_operation(getattr(operator, _name), _build_arithmetic(_name))
for _name, _symbol in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="):
    _define_operation(getattr(operator, _name), _build_comparison(_symbol), returns_mask=True)
_define_operation(operator.and_, lambda builder, a, b: builder.and_(a, b))
_define_operation(operator.or_, lambda builder, a, b: builder.or_(a, b))


@infer_global(operator.invert)
class _Invert(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        return args[0](*args) if isinstance(args[0], _MaskType) else None


@lower_builtin(operator.invert, VectorType)
def _invert_mask(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    registers = _map_registers(builder, builder.not_, signature.return_type, args[0])
    return cgutils.pack_array(builder, registers)


@intrinsic
def isolate_function(typing: Any) -> Any:
    """Give the calling function its own stack frame, aligned to a cache line, and never inline it.

    Otherwise LLVM duplicates large routines, and their spilled vectors span two lines or two pages.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")  # inherited from an inlined caller
        builder.function.attributes.add("noinline")
        builder.function.attributes.alignstack = 64

    return types.void(), emit_code


@intrinsic
def get_pointer(typing: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit_code


@intrinsic
def offset_pointer(typing: Any, pointer: Any, index: Any) -> Any:
    """Return a pointer to ``pointer[index]``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit_code


def _get_vector_pointer(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


@intrinsic
def load(typing: Any, pointer: Any, index: Any) -> Any:
    """Return the vector ``pointer[index : index + LANES]``."""
    vector = VectorType(pointer.dtype)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(vector)
        return builder.load(
            _get_vector_pointer(builder, args[0], args[1], llvm_type), typ=llvm_type, align=4
        )

    return vector(pointer, types.int64), emit_code


@intrinsic
def store(typing: Any, pointer: Any, index: Any, values: Any) -> Any:
    """Write `values`, a vector or a broadcast scalar, to ``pointer[index : index + LANES]``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _to_vector(context, builder, args[2], values, VectorType(pointer.dtype))
        builder.store(vector, _get_vector_pointer(builder, args[0], args[1], vector.type), align=4)

    return types.void(pointer, types.int64, values), emit_code


def _mask_to_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)


def _pack_avx512(builder: Any, values: Any, mask: Any, bits: Any) -> Any:
    name = f"llvm.x86.avx512.mask.compress.v{values.type.count}{values.type.element.intrinsic_name}"
    return _call_intrinsic(builder, name, values.type, values, values, mask)


def _pack_avx2(builder: Any, values: Any, mask: Any, bits: Any) -> Any:
    """Permute the eight words by a row of a table, since AVX2 has no packing instruction."""
    lanes, row = values.type.count, ir.VectorType(_I32, 8)
    name = f"packing_table_{lanes}"
    if name not in builder.module.globals:
        selected = [
            [w for w in range(8) if case >> w * lanes // 8 & 1] for case in range(1 << lanes)
        ]
        rows = [row(words + [0] * (8 - len(words))) for words in selected]
        cgutils.global_constant(builder, name, ir.ArrayType(row, len(rows))(rows))
    entry = builder.gep(builder.module.globals[name], [_I64(0), bits])
    order = builder.load(entry, typ=row, align=4)
    return _call_intrinsic(builder, "llvm.x86.avx2.permd", row, builder.bitcast(values, row), order)


def _select_packer(lane_bits: int) -> tuple[int, Callable[..., Any]]:
    """Return the number of lanes that this processor packs per instruction, and the emitter.

    LLVM's portable packing crashes when it splits a vector that is wider than a register.
    """
    if get_instruction_set() == "AVX-512":
        return 512 // lane_bits, _pack_avx512
    if get_instruction_set() == "AVX2":
        return 256 // lane_bits, _pack_avx2
    return 1, lambda builder, values, mask, bits: values


@intrinsic
def pack_lanes(typing: Any, pointer: Any, index: Any, values: Any, mask: Any) -> Any:
    """Write the lanes of `values` that `mask` selects contiguously, from ``pointer[index]``.

    The rest of ``pointer[index : index + LANES]`` is left undefined.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        width, pack_register = _select_packer(pointer.dtype.bitwidth)
        filled = args[1]
        registers, masks = (_split_registers(builder, value, width) for value in args[2:])
        # Shifting the mask's bits is faster than splitting one of its registers.
        fields = [
            builder.and_(builder.lshr(bits, _I64(first)), _I64((1 << width) - 1))
            for bits in _map_registers(builder, partial(_mask_to_bits, builder), mask, args[3])
            for first in range(0, mask.width, width)
        ]
        for register, selected, bits in zip(registers, masks, fields, strict=True):
            packed = pack_register(builder, register, selected, bits)
            builder.store(
                packed, _get_vector_pointer(builder, args[0], filled, packed.type), align=4
            )
            filled = builder.add(filled, builder.ctpop(bits))

    return types.void(pointer, types.int64, VectorType(pointer.dtype), mask), emit_code


@intrinsic
def where(typing: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return the lanes of `if_true` where `mask` is set, and those of `if_false` elsewhere."""
    vector = _find_vector_type(if_true, if_false)
    assert vector is not None

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a = _to_vector(context, builder, args[1], if_true, vector)
        b = _to_vector(context, builder, args[2], if_false, vector)
        registers = _map_registers(builder, builder.select, mask, args[0], a, b)
        return _join_registers(builder, registers)

    return vector(mask, if_true, if_false), emit_code


@intrinsic
def broadcast(typing: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    vector = VectorType(value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _to_vector(context, builder, args[0], value, vector)

    return vector(value), emit_code


@intrinsic
def get_lane_indices(typing: Any) -> Any:
    """Return the int32 vector 0, 1, ..., LANES - 1."""
    return _INTS(), lambda *_: ir.VectorType(_I32, LANES)(list(range(LANES)))


@intrinsic
def to_float32(typing: Any, vector: Any) -> Any:
    """Round a float or integer `vector` to float32."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector == _FLOATS:
            return args[0]
        convert = builder.sitofp if vector == _INTS else builder.fptrunc
        return convert(args[0], context.get_value_type(_FLOATS))

    return _FLOATS(vector), emit_code


@intrinsic
def compute_sqrt(typing: Any, vector: Any) -> Any:
    """Return the square roots of a float32 `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_intrinsic(builder, f"llvm.sqrt.v{LANES}f32", args[0].type, args[0])

    return _FLOATS(_FLOATS), emit_code


@intrinsic
def to_int32(typing: Any, vector: Any) -> Any:
    """Round a float `vector` toward zero, to int32."""
    llvm_type = ir.VectorType(_I32, LANES)
    return _INTS(vector), lambda _, builder, __, args: builder.fptosi(args[0], llvm_type)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c`` in float32, fused on some processors: use it only for estimates."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        vectors = [_to_vector(context, builder, *pair, _FLOATS) for pair in pairs]
        return _call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", vectors[0].type, *vectors)

    return _FLOATS(a, b, c), emit_code


@intrinsic
def get_high_words(typing: Any, vector: Any) -> Any:
    """Return the upper 32 bits of each lane of a float64 `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], ir.VectorType(_I32, 2 * LANES))
        return _shuffle_lanes(builder, words, list(range(1, 2 * LANES, 2)))

    return _INTS(VectorType(types.float64)), emit_code


def _cast_bits(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def as_int(typing: Any, value: Any) -> Any:
    """Return the bits of a float32 scalar or vector. Non-negative floats preserve their order."""
    return (_INTS(_FLOATS) if value == _FLOATS else types.int32(types.float32)), _cast_bits


@intrinsic
def as_float(typing: Any, bits: Any) -> Any:
    """Return the float32 scalar or vector with these `bits`: the inverse of `as_int`."""
    return (_FLOATS(_INTS) if bits == _INTS else types.float32(types.int32)), _cast_bits


@intrinsic
def to_bits(typing: Any, mask: Any) -> Any:
    """Return `mask` as an integer, with lane 0 in the lowest bit."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = _map_registers(builder, partial(_mask_to_bits, builder), mask, args[0])
        width = _I64(mask.width)
        return reduce(lambda high, low: builder.or_(builder.shl(high, width), low), fields[::-1])

    return types.int64(mask), emit_code


@intrinsic
def to_mask(typing: Any, bits: Any) -> Any:
    """Return `bits` as a mask: the inverse of `to_bits`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        short = builder.trunc(args[0], ir.IntType(LANES))
        lanes = builder.bitcast(short, ir.VectorType(ir.IntType(1), LANES))
        return cgutils.pack_array(builder, _split_registers(builder, lanes, _MaskType().width))

    return _MaskType()(types.int64), emit_code


@intrinsic
def count_lanes(typing: Any, mask: Any) -> Any:
    """Return the number of lanes that are set in `mask`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = _map_registers(builder, partial(_mask_to_bits, builder), mask, args[0])
        return reduce(builder.add, map(builder.ctpop, fields))

    return types.int64(mask), emit_code


@intrinsic
def find_lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, a non-zero 64-bit integer."""
    return types.int64(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def find_highest_bit(typing: Any, bits: Any) -> Any:
    """Return the index of the highest set bit of `bits`, a non-zero 64-bit integer."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(_I64(63), builder.ctlz(args[0], cgutils.true_bit))

    return types.int64(bits), emit_code


def _as_bytes(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(_I8, 4 * vector.type.count))


def _saturate_x86(builder: Any, *registers: Any) -> Any:
    count = registers[0].type.count
    name = "llvm.x86.avx2.packss{}" if count == 8 else "llvm.x86.avx512.packss{}.512"
    words = ir.VectorType(_I16, 2 * count)
    low = _call_intrinsic(builder, name.format("dw"), words, *registers[:2])
    high = _call_intrinsic(builder, name.format("dw"), words, *registers[2:])
    packed = _call_intrinsic(builder, name.format("wb"), ir.VectorType(_I8, 4 * count), low, high)
    # Each 16 bytes are four lanes of each operand in turn: transpose them.
    order = [i // 16 * 16 + i % 4 * 4 + i // 4 % 4 for i in range(4 * count)]
    return builder.bitcast(_shuffle_lanes(builder, packed, order), registers[0].type)


def _clip_to_byte(builder: Any, vector: Any) -> Any:
    floored = _build_extremum(">")(builder, vector, vector.type([-128] * vector.type.count))
    return _build_extremum("<")(builder, floored, vector.type([127] * vector.type.count))


def _saturate_portably(builder: Any, *vectors: Any) -> Any:
    def fill(value: int) -> Any:
        return vectors[0].type([value] * LANES)

    fields = []
    for index, vector in enumerate(vectors):
        byte = builder.and_(_clip_to_byte(builder, vector), fill(255))
        fields.append(builder.shl(byte, fill(8 * index)))
    return reduce(builder.or_, fields)


@intrinsic
def saturate_to_bytes(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Clip four int32 vectors to int8, and return them as the bytes of each lane, `a` lowest."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        saturate = _saturate_portably if get_instruction_set() == "baseline" else _saturate_x86
        registers = _map_registers(builder, partial(saturate, builder), _MaskType(), *args)
        return _join_registers(builder, registers)

    return _INTS(_INTS, _INTS, _INTS, _INTS), emit_code


@intrinsic
def store_halves(typing: Any, pointer: Any, index: Any, values: Any) -> Any:
    """Write the lower 16 bits of each int32 of `values` to `LANES` / 2 int32, from `index`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = builder.trunc(args[2], ir.VectorType(_I16, LANES))
        builder.store(halves, _get_vector_pointer(builder, args[0], args[1], halves.type), align=4)

    return types.void(pointer, types.int64, _INTS), emit_code


def _define_half_operation(emit_register: Callable[..., Any]) -> Callable[..., Any]:
    """Return an intrinsic that treats each lane of two int32 vectors as two int16."""

    def combine_halves(typing: Any, a: Any, b: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def combine(left: Any, right: Any) -> Any:
                halves = ir.VectorType(_I16, 2 * left.type.count)
                operands = builder.bitcast(left, halves), builder.bitcast(right, halves)
                return builder.bitcast(emit_register(builder, *operands), left.type)

            return _join_registers(builder, _map_registers(builder, combine, _MaskType(), *args))

        return _INTS(_INTS, _INTS), emit_code

    return intrinsic(combine_halves)


def _multiply_halves(builder: Any, a: Any, b: Any) -> Any:
    if get_instruction_set() != "baseline":
        name = "avx2.pmul.hr.sw" if a.type.count == 16 else "avx512.pmul.hr.sw.512"
        return _call_intrinsic(builder, f"llvm.x86.{name}", a.type, a, b)
    wide = ir.VectorType(_I32, a.type.count)
    product = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    rounded = builder.add(product, wide([1 << 14] * wide.count))
    return builder.trunc(builder.ashr(rounded, wide([15] * wide.count)), a.type)


def _saturate_halves(builder: Any, a: Any, b: Any) -> Any:
    count = a.type.count
    if get_instruction_set() == "baseline":
        halves = _join_registers(builder, [a, b])
        packed = builder.trunc(_clip_to_byte(builder, halves), ir.VectorType(_I8, 2 * count))
        order = [i // 4 * 2 + i // 2 % 2 * count + i % 2 for i in range(2 * count)]
    else:
        name = "llvm.x86.avx2.packsswb" if count == 16 else "llvm.x86.avx512.packsswb.512"
        packed = _call_intrinsic(builder, name, ir.VectorType(_I8, 2 * count), a, b)
        # Each 16 bytes are four lanes of `a` and then four of `b`: interleave them.
        order = [i // 16 * 16 + i // 4 % 4 * 2 + i // 2 % 2 * 8 + i % 2 for i in range(2 * count)]
    return _shuffle_lanes(builder, packed, order)


add_halves = _define_half_operation(lambda builder, a, b: builder.add(a, b))
"""Return the int16 sums, modulo 2¹⁶."""

multiply_halves = _define_half_operation(_multiply_halves)
"""Return the int16 products, divided by 2¹⁵ and rounded to the nearest integer."""

saturate_halves = _define_half_operation(_saturate_halves)
"""Clip the int16 to int8, and return them as the bytes of each lane, the first operand's lowest."""


@intrinsic
def count_smaller_bytes(typing: Any, counts: Any, a: Any, b: Any) -> Any:
    """Increment each byte of `counts` for which the int8 of `a` is less than that of `b`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        totals, left, right = (_as_bytes(builder, arg) for arg in args)
        smaller = builder.sext(builder.icmp_signed("<", left, right), totals.type)
        return builder.bitcast(builder.sub(totals, smaller), args[0].type)

    return _INTS(_INTS, _INTS, _INTS), emit_code


@intrinsic
def find_bytes_in_range(typing: Any, values: Any, first: Any, length: Any) -> Any:
    """Test each byte for ``0 <= values - first < length``, modulo 256.

    If byte ``i`` of any lane passes, the result has a set bit whose index is ``i`` modulo 4.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def compare(*registers: Any) -> Any:
            value, start, size = (_as_bytes(builder, register) for register in registers)
            sign = value.type([-128] * value.type.count)  # AVX2 compares only signed integers
            offset = builder.sub(value, builder.xor(start, sign))
            return builder.icmp_signed("<", offset, builder.xor(size, sign))

        masks = _map_registers(builder, compare, _MaskType(), *args)
        return _mask_to_bits(builder, reduce(builder.or_, masks))

    return types.int64(_INTS, _INTS, _INTS), emit_code


def _build_reduction(combine: Callable[..., Any]) -> Any:
    def reduce_lanes(typing: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = args[0]
            while half := values.type.count // 2:
                low = _shuffle_lanes(builder, values, list(range(half)))
                high = _shuffle_lanes(builder, values, list(range(half, 2 * half)))
                values = combine(builder, low, high)
            return builder.extract_element(values, _I32(0))

        return vector.dtype(vector), emit_code

    return intrinsic(reduce_lanes)


reduce_min = _build_reduction(_build_extremum("<"))
reduce_max = _build_reduction(_build_extremum(">"))
reduce_sum = _build_reduction(_build_arithmetic("add"))
