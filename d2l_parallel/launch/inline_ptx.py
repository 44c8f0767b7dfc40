"""Writing a device function as a line of PTX, the GPU's assembly language."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.cuda.extending import intrinsic

WORD = ir.IntType(32)
LONG = ir.IntType(64)
FLOAT = ir.FloatType()
PIECE = ir.VectorType(WORD, 4)  # 16 bytes, the widest load before Blackwell
HALVES = {"float16": "f16", "__nv_bfloat16": "bf16"}  # numba's names, and PTX's
SHARED = 3  # LLVM's number for that address space
SWIZZLE_BYTES = 128  # in a row of a tile that TMA and `wgmma` use
# The fixed part of a matrix descriptor: its swizzle, and the bytes / 16 from 8 rows to the next 8.
DESCRIPTOR = 1 << 62 | 8 * SWIZZLE_BYTES // 16 << 32
ROW_PIECES = WORD(SWIZZLE_BYTES // 16)


def ptx(builder: Any, text: str, letters: str, *inputs: Any, memory: bool = True) -> Any:
    """Emit an instruction. Return its one result, or a structure of several.

    Args:
        builder: What LLVM writes the kernel with.
        text: The instruction, with $0, $1, ... for the outputs and then the inputs.
        letters: What each of those is: "f" a float32, "r" a word, "l" a long, "n" a constant.
            Outputs begin with "=".
        inputs: The values that it reads.
        memory: Whether it must keep its place among the loads, stores and barriers.
    """
    outputs = [{"=f": FLOAT, "=r": WORD}[letter] for letter in letters.split() if "=" in letter]
    result = ir.LiteralStructType(outputs) if len(outputs) > 1 else [*outputs, ir.VoidType()][0]
    kind = ir.FunctionType(result, [value.type for value in inputs])
    constraints = ",".join(letters.split() + (["~{memory}"] if memory else []))
    return builder.asm(kind, text, constraints, inputs, side_effect=memory)


@contextlib.contextmanager
def by_architecture(builder: Any) -> Iterator[tuple[Any, Any]]:
    """Yield two contexts in which to emit code: for compute capability 8.0 or more, and for less.

    Numba compiles a device function once for all GPUs. So it holds both, and the compiler drops one
    when it learns the target, as it does for `__CUDA_ARCH__` in C++.
    """
    name = cgutils.make_bytearray(b"__CUDA_ARCH\0")
    text = builder.module.globals.get("architecture_query")
    if text is None:
        text = cgutils.global_constant(builder, "architecture_query", name)
    kind = ir.FunctionType(WORD, [ir.IntType(8).as_pointer()])
    reflect = cgutils.get_or_insert_function(builder.module, kind, "__nvvm_reflect")
    architecture = builder.call(reflect, [text.gep([WORD(0), WORD(0)])])
    with builder.if_else(builder.icmp_signed(">=", architecture, WORD(800))) as branches:
        yield branches


def operands(first: int, count: int) -> str:
    """Return a vector of an instruction's operands, as in {$2, $3}."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


@dataclass
class Operand:
    """An argument of a device function, while the kernel that calls it is being compiled."""

    context: Any
    builder: Any
    kind: Any
    value: Any

    def cast(self, kind: Any) -> Any:
        return self.context.cast(self.builder, self.value, self.kind, kind)

    def array(self) -> Any:
        return self.context.make_array(self.kind)(self.context, self.builder, self.value)

    def itemsize(self) -> int:
        return self.context.get_abi_sizeof(self.context.get_data_type(self.kind.dtype))

    def half(self) -> str:
        """Return PTX's name for an array's type."""
        if self.kind.dtype.name not in HALVES:
            raise TypeError(f"Tensor cores take float16 or bfloat16, but got {self.kind.dtype}.")
        return HALVES[self.kind.dtype.name]

    def steps(self, index: "Operand") -> list[tuple[Any, Any]]:
        """Return the index and stride along each axis of an array. The last has no gaps."""
        indices = self.indices(index, types.int64)
        self.require_rows_without_gaps()
        strides = cgutils.unpack_tuple(self.builder, self.array().strides)
        return list(zip(indices, [*strides[:-1], LONG(self.itemsize())], strict=True))

    def indices(self, index: "Operand", kind: Any) -> list[Any]:
        axes = self.kind.ndim
        if len(getattr(index.kind, "types", ())) != axes:
            raise TypeError(f"An index must be a tuple of {axes} numbers, one for each axis.")
        return cgutils.unpack_tuple(self.builder, index.cast(types.UniTuple(kind, axes)))

    def require_rows_without_gaps(self) -> None:
        """The launch refuses a tensor with gaps. This is for the views that a kernel makes."""
        if self.kind.layout == "F" and self.kind.ndim > 1:
            raise TypeError(
                "A vectorised access needs a contiguous last axis, but got a transpose."
            )
        if self.kind.layout == "A":
            stride = self.builder.extract_value(self.array().strides, self.kind.ndim - 1)
            text = f"{{ .reg .pred gaps; setp.ne.u64 gaps, $0, {self.itemsize()}; @gaps trap; }}"
            ptx(self.builder, text, "l", stride)

    def require_type_of(self, other: "Operand") -> None:
        if self.kind.dtype != other.kind.dtype:
            kinds = f"{self.kind.dtype} and {other.kind.dtype}"
            raise TypeError(f"This moves bits, so both arrays need one type, but got {kinds}.")

    def pointer(self, index: "Operand") -> Any:
        """Return where an element is."""
        builder = self.builder
        byte = builder.bitcast(self.array().data, ir.IntType(8).as_pointer())
        for i, stride in self.steps(index)[::-1]:
            byte = builder.gep(byte, [builder.mul(i, stride)])
        return builder.bitcast(byte, WORD.as_pointer())

    def shared_address(self, index: "Operand") -> Any:
        """Return where an element is in shared memory, whose addresses need only 32 bits."""
        return self.shared_offset(
            [[self.builder.trunc(n, WORD) for n in s] for s in self.steps(index)]
        )

    def shared_offset(self, steps: list) -> Any:
        """Return the address that some pairs of an index and a stride lead to. All are words."""
        builder = self.builder
        data = self.array().data
        start = builder.addrspacecast(data, data.type.pointee.as_pointer(SHARED))
        address = builder.ptrtoint(start, WORD)
        for step in steps:
            address = builder.add(address, builder.mul(*step))
        return address

    def mbarrier(self, i: "Operand") -> Any:
        if (self.kind.dtype, self.kind.ndim) != (types.uint64, 1):
            raise TypeError("An mbarrier is an element of a shared array of uint64, with one axis.")
        return self.shared_offset([(i.cast(types.int32), WORD(8))])

    def row_address(self, row: "Operand") -> Any:
        """Return where a row of a swizzled matrix is in shared memory."""
        return self.shared_offset([(row.cast(types.int32), WORD(SWIZZLE_BYTES))])

    def descriptor(self, row: "Operand", col: "Operand | None" = None) -> Any:
        """Return the matrix descriptor by which `wgmma` finds a tile in a swizzled matrix."""
        builder = self.builder
        offset = builder.mul(row.cast(types.int32), ROW_PIECES)
        if col:
            offset = builder.add(offset, builder.lshr(col.cast(types.int32), WORD(3)))
        return self.described(offset, leading=WORD(1))  # so narrow a tile ignores it

    def wide_descriptor(self, rows: "Operand") -> Any:
        """Return the descriptor of a tile of 128 columns, whose halves start at these two rows."""
        builder = self.builder
        pair = cgutils.unpack_tuple(builder, rows.cast(types.UniTuple(types.int32, 2)))
        left, right = (builder.mul(row, ROW_PIECES) for row in pair)
        return self.described(left, leading=builder.sub(right, left))

    def described(self, offset: Any, leading: Any) -> Any:
        """Pack a tile's offset in this matrix and its leading stride. Both count in 16 bytes."""
        builder = self.builder
        start = builder.lshr(builder.and_(self.shared_offset([]), WORD(0x3FFFF)), WORD(4))
        # The offset comes last, so that a loop computes the rest only once.
        low = builder.add(builder.or_(start, builder.shl(leading, WORD(16))), offset)
        return builder.or_(builder.zext(low, LONG), LONG(DESCRIPTOR))

    def tensor_map(self) -> Any:
        """Return the address of an argument's tensor map. `tensor_maps` puts it there."""
        return self.builder.ptrtoint(self.array().parent, LONG)

    def coordinates(self, index: "Operand") -> list[Any]:
        """Return an index as TMA takes it: in words, from the last axis to the first."""
        return self.indices(index, types.int32)[::-1]

    def flag(self) -> Any:
        return self.builder.zext(self.cast(types.boolean), WORD)

    def update(self, count: int, text: str, letters: str, *inputs: Any) -> None:
        """Emit an instruction that changes an accumulator in place. That is its first operands."""
        if self.kind.dtype != types.float32:
            raise TypeError(f"An accumulator is float32, but got {self.kind.dtype}.")
        letters = " ".join(["=f"] * count + [letters, *map(str, range(count))])
        old = map(self.builder.load, self.words(FLOAT, count))
        self.take(ptx(self.builder, text, letters, *inputs, *old))

    def pin(self) -> None:
        """Keep the compiler from moving any use of an accumulator across this point."""
        builder, array = self.builder, self.array()
        with cgutils.for_range(builder, array.nitems) as loop:
            word = builder.gep(array.data, [loop.index])
            builder.store(ptx(builder, "", "=f 0", builder.load(word)), word)

    def words(self, kind: Any, count: int) -> list[Any]:
        """Return pointers to the first words of a local array, which will be registers."""
        start = self.builder.bitcast(self.array().data, kind.as_pointer())
        return [self.builder.gep(start, [WORD(n)]) for n in range(count)]

    def take(self, results: Any) -> None:
        """Put the several results of an instruction into a local array."""
        for n, word in enumerate(self.words(results.type.elements[0], len(results.type))):
            self.builder.store(self.builder.extract_value(results, n), word)


def device_function(
    result: Callable = lambda *kinds: types.void, literal: int | None = None
) -> Callable[[Callable], Any]:
    """Turn `emit(builder, *operands)` into a function of the operands that kernels can call.

    Args:
        result: Gives the type of its result from those of its arguments.
        literal: The position of an argument whose value it needs while it is being compiled.
    """

    def decorate(emit: Callable) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            value = emit(builder, *(Operand(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if value is None else value

        @functools.wraps(emit)
        def typed(context: Any, *kinds: Any) -> tuple:
            if literal is not None and not isinstance(kinds[literal], types.IntegerLiteral):
                # Numba then tries again, with each constant's value in its type.
                raise TypingError("Give this size as a number, a global or a closure's variable.")
            return result(*kinds)(*kinds), generate

        made = intrinsic(typed)
        made.__signature__ = inspect.Signature([*inspect.signature(emit).parameters.values()][1:])
        return made

    return decorate
