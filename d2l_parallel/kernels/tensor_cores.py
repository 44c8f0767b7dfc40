"""Device functions for kernels on tensor cores. A GPU needs compute capability 7.5 for them.

On a GPU, each compiles to a few PTX instructions. On a CPU, the interpreter emulates it and
checks how it is used. The copies take arrays of any type, and the rest float16 or bfloat16. An
index is a tuple with one number per axis, and the destination is the first argument. A fragment is
a local array that holds one lane's share of a matrix that is spread over its warp.

A T4, of compute capability 7.5, has no bfloat16. It also lacks some of the instructions, so there
an `mma` is two smaller ones, and `copy_async` is an ordinary copy.

A kernel does not pass `builder`. The compiler supplies it.
"""

from typing import Any

from numba import types

from ..launch.inline_ptx import FLOAT, LONG, PIECE, WORD, by_architecture, device_function, ptx

__all__ = ["commit_copies", "copy", "copy_async", "exp2", "ldmatrix", "ldmatrix_transposed"]
__all__ += ["mma", "store_pair", "wait_for_copies", "with_shape"]


@device_function()
def mma(builder: Any, c: Any, a: Any, b: Any) -> None:
    """Add `A @ B.T` to C, for a 16 × 16 A and an 8 × 16 B. All 32 lanes must call it together.

    Each matrix is split into 8 × 8 submatrices, numbered down and then across. A lane holds two
    elements of each in turn: those in row `lane // 4`, at column `lane % 4 * 2` and the next one.

    Args:
        c: The lane's 4 elements of the 16 × 8 accumulator, in float32.
        a: Its 8 elements of A, or their bits as 4 uint32 words, with the first of a pair low.
        b: Its 4 elements of B.
    """
    half = b.half()
    if a.kind.dtype not in (b.kind.dtype, types.uint32) or c.kind.dtype != types.float32:
        raise TypeError("mma takes a float32 `c`, with `a` and `b` of one 16-bit type.")
    kinds = f"row.col.f32.{half}.{half}.f32"
    a_words, b_words = a.words(WORD, 4), b.words(WORD, 2)
    with by_architecture(builder) as (ampere, turing):
        with ampere:
            text = f"mma.sync.aligned.m16n8k16.{kinds} "
            text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
            inputs = map(builder.load, a_words + b_words + c.words(FLOAT, 4))
            c.take(ptx(builder, text, "=f =f =f =f r r r r r r f f f f", *inputs))
        with turing:
            text = f"mma.sync.aligned.m16n8k8.{kinds} "
            text += "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
            for k in range(2):  # the left halves of A and B, and then the right ones
                words = [a_words[2 * k], a_words[2 * k + 1], b_words[k], *c.words(FLOAT, 4)]
                c.take(ptx(builder, text, "=f =f =f =f r r r f f f f", *map(builder.load, words)))


@device_function()
def ldmatrix(builder: Any, fragment: Any, tile: Any, index: Any) -> None:
    """Load four 8 × 8 submatrices into the warp's fragments. All 32 lanes must call it together.

    Lanes 0 to 7 give the row addresses of the first submatrix, lanes 8 to 15 those of the second,
    and so on. From each submatrix, a lane receives the two elements that `mma` expects it to hold.

    Args:
        fragment: A local array for the lane's 8 elements.
        tile: An array in shared memory, made with `alignment=16`.
        index: The start of this lane's row. It must be at a multiple of 8 elements.
    """
    tile.half()  # refuses any other type
    fragment.require_type_of(tile)
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    fragment.take(ptx(builder, text, "=r =r =r =r r", tile.shared_address(index)))


@device_function()
def ldmatrix_transposed(builder: Any, fragment: Any, tile: Any, index: Any) -> None:
    """Fill `fragment` from `tile` at `index` as `ldmatrix` does, transposing each submatrix."""
    tile.half()  # refuses any other type
    fragment.require_type_of(tile)
    text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
    fragment.take(ptx(builder, text, "=r =r =r =r r", tile.shared_address(index)))


@device_function()
def copy(builder: Any, target: Any, index: Any, source: Any, at: Any) -> None:
    """Copy 16 bytes, from `source` at `at` to `target` at `index`, with one load and one store.

    The two arrays must have the same type and a contiguous last axis. Both addresses must be
    multiples of 16 bytes, so make a shared or local array with `alignment=16`.
    """
    target.require_type_of(source)
    chunk = builder.load(builder.bitcast(source.pointer(at), PIECE.as_pointer()), align=16)
    builder.store(chunk, builder.bitcast(target.pointer(index), PIECE.as_pointer()), align=16)


@device_function()
def copy_async(builder: Any, tile: Any, index: Any, source: Any, at: Any, inside: Any) -> None:
    """Start copying 16 bytes from global to shared memory, and return without waiting.

    Args:
        tile: An array in shared memory, made with `alignment=16`.
        index: The destination in `tile`. It must be at a multiple of 16 bytes.
        source: A tensor of the same type, with a contiguous last axis.
        at: The first element to copy. Its address must be a multiple of 16 bytes.
        inside: If false, nothing is read, and the destination is filled with zeros.
    """
    tile.require_type_of(source)
    addresses = tile.shared_address(index), builder.ptrtoint(source.pointer(at), LONG)
    flag = inside.flag()
    opening = "{ .reg .pred skip; setp.eq.u32 skip, $2, 0; "
    with by_architecture(builder) as (ampere, turing):
        with ampere:
            text = opening + "cp.async.cg.shared.global [$0], [$1], 16, skip; }"
            ptx(builder, text, "r l r", *addresses, flag)
        with turing:
            text = opening + ".reg .b64 low, high; mov.b64 low, 0; mov.b64 high, 0; "
            text += "@!skip ld.global.v2.b64 {low, high}, [$1]; "
            text += "st.shared.v2.b64 [$0], {low, high}; }"
            ptx(builder, text, "r l r", *addresses, flag)


@device_function()
def commit_copies(builder: Any) -> None:
    """Put the copies that this thread has started since its last commit, if any, in one group."""
    with by_architecture(builder) as (ampere, turing):
        with ampere:
            ptx(builder, "cp.async.commit_group;", "")
        with turing:
            pass


@device_function()
def wait_for_copies(builder: Any, pending: Any) -> None:
    """Wait until only this thread's latest `pending` groups of copies may still be in flight.

    `pending` must be a constant. To read what another thread copied, that thread must wait too, and
    a barrier must follow.
    """
    with by_architecture(builder) as (ampere, turing):
        with ampere:
            ptx(builder, "cp.async.wait_group $0;", "n", pending.cast(types.int32))
        with turing:
            pass


@device_function()
def store_pair(builder: Any, array: Any, index: Any, first: Any, second: Any) -> None:
    """Round the float32 `first` and `second`, and store them as one word in `array` at `index`.

    The address must be a multiple of 4 bytes, so make a local array with `alignment=16`.
    """
    half, word = array.half(), array.pointer(index)
    pair = first.cast(types.float32), second.cast(types.float32)
    with by_architecture(builder) as (ampere, turing):
        with ampere:
            text = f"cvt.rn.{half}x2.f32 $0, $2, $1;"
            builder.store(ptx(builder, text, "=r f f", *pair, memory=False), word)
        with turing:
            text = f"{{ .reg .b16 low, high; cvt.rn.{half}.f32 low, $1; "
            text += f"cvt.rn.{half}.f32 high, $2; mov.b32 $0, {{low, high}}; }}"
            builder.store(ptx(builder, text, "=r f f", *pair, memory=False), word)


@device_function(lambda x: types.float32)
def exp2(builder: Any, x: Any) -> Any:
    """Return 2 to the power of the float32 `x`, to 22 bits. Results under 2⁻¹²⁶ become 0."""
    return ptx(builder, "ex2.approx.ftz.f32 $0, $1;", "=f f", x.cast(types.float32), memory=False)


@device_function(lambda memory, rows, cols: memory.copy(ndim=2))
def with_shape(builder: Any, memory: Any, rows: Any, cols: Any) -> Any:
    """Return dynamic shared `memory`, which has one axis, as a matrix of `rows` and `cols`."""
    context, flat = memory.context, memory.array()
    shape = [rows.cast(types.int64), cols.cast(types.int64)]
    matrix = context.make_array(memory.kind.copy(ndim=2))(context, builder)
    layout = {"shape": shape, "strides": [builder.mul(shape[1], flat.itemsize), flat.itemsize]}
    context.populate_array(matrix, data=flat.data, itemsize=flat.itemsize, meminfo=None, **layout)
    return matrix._getvalue()
