"""Device functions for tiles and fragments. Chapters 9 and 10 build each one.

A tile goes from global memory to shared memory (`fetch_tile`), from there to fragments (`load_a`,
`load_b`), through the tensor cores (`mma_16x16`), and back to global memory (`store_tile`). The
online softmax works on the rows of fragments (`online_softmax`, `scale_row`, `normalize_row`).

Unless it says otherwise, a fragment is one lane's 8 elements of a 16 × 16 matrix. `smem` is a
float16 or bfloat16 matrix in shared memory, made with `alignment=16`, whose rows have 64 or 128
elements. It may hold several tiles, one below another. Blocks are one-dimensional.
"""

from typing import Any

import torch
from numba import cuda, float32, int32

from ..interpreter.limits import ALL_LANES
from ..launch.compiler import require_tensor_cores
from ..launch.operations import Array, check_inputs
from . import tensor_cores as tc

__all__ = ["clear", "fetch_tile", "fragment_index", "lane", "load_a", "load_b", "mma_16x16"]
__all__ += ["normalize_row", "online_softmax", "scale_row", "store_tile", "swizzled", "warp"]

# Fragments stay in registers only if every function that touches them is inlined into the kernel.
inline = cuda.jit(device=True, forceinline=True)


@inline
def lane() -> int:
    """Return this thread's index within its warp."""
    return cuda.threadIdx.x & 31


@inline
def warp() -> int:
    """Return this warp's index within its block."""
    return cuda.threadIdx.x >> 5 & 31  # the mask proves to the compiler that it is not negative


@inline
def fragment_index(n: int, rows: int) -> tuple[int, int]:
    """Return the (row, column) in the matrix of element `n` of this lane's fragment.

    Args:
        n: An index into the fragment.
        rows: The number of rows in the matrix: 16 for an mma's A or C, and 8 for its B.
    """
    sub_col, sub_row = divmod(n // 2, rows // 8)  # which 8 × 8 submatrix
    return 8 * sub_row + lane() // 4, 8 * sub_col + lane() % 4 * 2 + n % 2


@inline
def mma_16x16(c: Array, a: Array, b: Array) -> None:
    """Add `A @ B.T` to C, where all three are 16 × 16. The whole warp must call it.

    Args:
        c: The float32 fragment of the accumulator.
        a: A fragment as `load_a` gives it.
        b: A fragment as `load_b` gives it.
    """
    tc.mma(c[:4], a, b[:4])
    tc.mma(c[4:], a, b[4:])


@inline
def clear(acc: Array) -> None:
    """Set `acc`, a grid of fragments of shape (rows, columns, 8), to zero."""
    for i in range(acc.shape[0]):
        for j in range(acc.shape[1]):
            for n in range(8):
                acc[i, j, n] = 0


@inline
def swizzled(base: int, row: int, col: int) -> tuple[int, int]:
    """Return where a tile stores (row, col). The tile starts at row `base`, a multiple of 8.

    Each row's 16-byte chunks are permuted, so that `ldmatrix` has no bank conflicts.

    Args:
        base: The row of shared memory at which the tile starts.
        row: A row of the tile.
        col: A column of the tile.
    """
    return base + row, col ^ (row % 8 * 8)


@inline
def load_a(a: Array, smem: Array, top: int, left: int) -> None:
    """Load the 16 × 16 matrix at (top, left) as an A operand: submatrices down, then across.

    Args:
        a: The fragment to fill. The whole warp must make the call.
        smem: Swizzled tiles in shared memory.
        top: The first row, a multiple of 8.
        left: The first column, a multiple of 8.
    """
    tc.ldmatrix(a, smem, swizzled(top, lane() % 16, left + lane() // 16 * 8))


@inline
def load_b(b: Array, smem: Array, top: int, left: int) -> None:
    """Load the 16 × 16 matrix at (top, left) as two B operands: submatrices across, then down.

    Args:
        b: The fragment to fill. Each half is the B of one mma. The whole warp must make the call.
        smem: Swizzled tiles in shared memory.
        top: The first row, a multiple of 8.
        left: The first column, a multiple of 8.
    """
    row = lane() // 16 * 8 + lane() % 8
    col = lane() // 8 % 2 * 8
    tc.ldmatrix(b, smem, swizzled(top, row, left + col))


@inline
def fetch_tile(
    smem: Array, base: int, source: Array, top: int, left: int, rows: int, warps: int
) -> None:
    """Start copying `rows` rows from (top, left) of `source` to row `base` of `smem`, swizzled.

    The whole block must call it, and then commit, wait and pass a barrier before reading the tile.
    Whatever lies past the edge of `source` is filled with zeros.

    Args:
        smem: Shared memory. The tile is as wide as its rows.
        base: The row of `smem` at which the tile starts, a multiple of 8.
        source: A matrix in global memory, with under 2³¹ rows. Each must be 16-byte aligned, and a
            multiple of 8 elements long.
        top: The first row to copy.
        left: The first column to copy, a multiple of 8.
        rows: The number of rows to copy. The block copies `256 * warps` elements per pass. That
            must come to a multiple of 8 rows, and `rows` must be a whole number of passes.
        warps: The number of warps in the block.
    """
    row, col = divmod((32 * warp() + lane()) * 8, smem.shape[1])  # 8 elements per thread
    rows_left = int32(source.shape[0] - top - row) if left + col < source.shape[1] else int32(0)
    rows_per_pass = warps * 32 * 8 // smem.shape[1]
    for n in range(rows // rows_per_pass):
        offset = n * rows_per_pass
        origin = (top + row + offset, left + col)
        target = swizzled(base + offset, row, col)
        tc.copy_async(smem, target, source, origin, int32(offset) < rows_left)


@inline
def store_tile(out: Array, top: int, left: int, acc: Array, smem: Array, layout: Any) -> None:
    """Store a warp's accumulator at (top, left) of `out`, 16 rows at a time, through `smem`.

    The whole warp must call it. Whatever lies past the edge of `out` is not stored.

    Args:
        out: A matrix in global memory, of `smem`'s type. Each row must be 16-byte aligned, and a
            multiple of 8 elements long.
        top: The first row to write.
        left: The first column to write, a multiple of 8.
        acc: A grid of float32 fragments, of shape (rows, columns, 8), as wide as a row of `smem`.
        smem: Shared memory that is no longer in use. Each warp overwrites 16 rows of it.
        layout: A device function that arranges the elements in `smem`, such as `swizzled`.
    """
    for i in range(acc.shape[0]):
        for j in range(acc.shape[1]):
            for n in range(0, 8, 2):
                row, col = fragment_index(n, 16)
                index = layout(16 * warp(), row, 16 * j + col)
                tc.store_pair(smem, index, acc[i, j, n], acc[i, j, n + 1])
        cuda.syncwarp()
        for n in range(acc.shape[1]):  # now neighbouring lanes can write whole sectors
            row, col = divmod((32 * n + lane()) * 8, smem.shape[1])
            target = (top + 16 * i + row, left + col)
            if target[0] < out.shape[0] and target[1] < out.shape[1]:
                tc.copy(out, target, smem, layout(16 * warp(), row, col))
        cuda.syncwarp()


@inline
def reciprocal(row_sum: float) -> float:
    """Return 1 / row_sum, or 0 for a query that sees no key, whose output is then zero."""
    return float32(0) if row_sum == 0 else float32(1) / row_sum


@inline
def row_element(half: int, n: int) -> int:
    """Return the fragment index of the nth of a lane's 4 elements in its upper or lower row."""
    return n // 2 * 4 + half * 2 + n % 2


@inline
def scale_row(acc: Array, half: int, factor: float) -> None:
    """Multiply this lane's elements of one row of the accumulator by `factor`.

    Args:
        acc: A row of fragments, of shape (columns / 16, 8).
        half: 0 for the lane's row in the upper half of each fragment, and 1 for the lower.
        factor: A float32.
    """
    for d in range(acc.shape[0]):
        for n in range(4):
            acc[d, row_element(half, n)] *= factor


@inline
def online_softmax(s: Array, row_max: Array, row_sum: Array, half: int, scale: float) -> float:
    """Turn one row of S into P, update its running max and sum, and return the rescale factor.

    The whole warp must call it.

    Args:
        s: A row of float32 fragments of scores.
        row_max: The running max of the lane's two rows. Start it at the lowest finite float32.
        row_sum: The lane's part of their running sums.
        half: Which of the two rows.
        scale: The positive factor for the scores, times log2(e).
    """
    # s: (keys / 16, 8), row_max and row_sum: (2,)
    new_max = row_max[half]
    for j in range(s.shape[0]):
        for n in range(4):
            new_max = max(new_max, s[j, row_element(half, n)])
    new_max = max(new_max, cuda.shfl_xor_sync(ALL_LANES, new_max, 1))  # four lanes share the row
    new_max = max(new_max, cuda.shfl_xor_sync(ALL_LANES, new_max, 2))
    rescale = tc.exp2((row_max[half] - new_max) * scale)
    row_sum[half] *= rescale
    row_max[half] = new_max
    for j in range(s.shape[0]):
        for n in range(4):
            s[j, row_element(half, n)] = tc.exp2((s[j, row_element(half, n)] - new_max) * scale)
            row_sum[half] += s[j, row_element(half, n)]
    return rescale


@inline
def normalize_row(acc: Array, row_sum: Array, half: int) -> None:
    """Divide one row by its sum. So far, each of its four lanes has summed only its own columns.

    Args:
        acc: A row of fragments. The whole warp must make the call.
        row_sum: As `online_softmax` left it.
        half: Which of the lane's two rows.
    """
    total = row_sum[half] + cuda.shfl_xor_sync(ALL_LANES, row_sum[half], 1)
    total += cuda.shfl_xor_sync(ALL_LANES, total, 2)
    scale_row(acc, half, reciprocal(total))


def check_halves(operation: str, **inputs: Any) -> None:
    """Raise unless the inputs are float16 or bfloat16, and their GPU has our instructions."""
    check_inputs(operation, [torch.float16, torch.bfloat16], matrices=False, **inputs)
    first = next(iter(inputs.values()))
    if first.is_cuda:
        require_tensor_cores(operation, first.device, first.dtype)


def on_hopper(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) == (9, 0)


def aligned(tensor: torch.Tensor, multiple: int = 8) -> torch.Tensor:
    """Return `tensor`, or a copy if need be, with contiguous rows that are 16-byte aligned.

    The rows are padded with zeros to a multiple of `multiple` elements.
    """
    if padding := -tensor.shape[-1] % multiple:
        tensor = torch.nn.functional.pad(tensor, (0, padding))
    *leading, last = tensor.stride()
    if last != 1 or tensor.data_ptr() % 16 or any(stride % 8 for stride in leading):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
