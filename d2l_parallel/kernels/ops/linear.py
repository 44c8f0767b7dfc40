"""`x @ weight.T` on tensor cores: (M, K) times (N, K) transposed gives (M, N).

Chapter 9 builds each version:

- "one warp" loads each mma's fragments straight from global memory.
- "shared tiles" reuses tiles in shared memory, and fragments in registers.
- "ldmatrix" loads the fragments with `ldmatrix`, from swizzled tiles.
- "stages" overlaps asynchronous copies with the mmas, in a three-stage pipeline.
"""

import functools
import math
from typing import Any

import torch
from numba import cuda, float32

from ...interpreter.limits import blocks_for
from ...launch.launcher import kernel
from ...launch.operations import Array, operation, pick
from .. import tensor_cores as tc
from ..tiles import (
    aligned,
    check_halves,
    clear,
    fetch_tile,
    fragment_index,
    inline,
    lane,
    load_a,
    load_b,
    mma_16x16,
    on_hopper,
    store_tile,
    swizzled,
    warp,
)
from .linear_hopper import launch_persistent

BLOCK_N = 128  # columns in a block's output tile. Its rows, block_m, are 64, 128 or 256
BLOCK_K = 64  # columns of x and of the weight per iteration of the main loop
STAGES = 3
GROUP_M = 8  # rows of output tiles that are computed together, so that they share the L2 cache


@kernel
def one_warp(x: Array, weight: Array, out: Array) -> None:
    # x: (M, K), weight: (N, K), out: (M, N)
    tile_m, tile_n = divmod(cuda.blockIdx.x, out.shape[1] // 8)
    a = cuda.local.array(8, x.dtype)
    b = cuda.local.array(4, x.dtype)
    acc = cuda.local.array(4, float32)
    for n in range(4):
        acc[n] = 0
    for k in range(0, x.shape[1], 16):
        for n in range(8):  # a row past the edge is clamped to the last row
            row, col = fragment_index(n, 16)
            a[n] = x[min(16 * tile_m + row, len(x) - 1), k + col]
        for n in range(4):
            row, col = fragment_index(n, 8)
            b[n] = weight[min(8 * tile_n + row, len(weight) - 1), k + col]
        tc.mma(acc, a, b)
    for n in range(0, 4, 2):
        row, col = fragment_index(n, 16)
        if 16 * tile_m + row < len(out):
            tc.store_pair(out, (16 * tile_m + row, 8 * tile_n + col), acc[n], acc[n + 1])


@inline
def block_origin(out: Array, block_m: int) -> tuple[int, int]:
    """Return the first row and column of this block's output tile."""
    tiles_m = (out.shape[0] + block_m - 1) // block_m
    tiles_n = (out.shape[1] + BLOCK_N - 1) // BLOCK_N
    group, within = divmod(cuda.blockIdx.x, GROUP_M * tiles_n)
    tile_n, tile_m = divmod(within, min(GROUP_M, tiles_m - group * GROUP_M))
    tile_m += group * GROUP_M
    # The masks prove to the compiler that neither is negative.
    return (tile_m & 0xFFFFFF) * block_m, (tile_n & 0xFFFFFF) * BLOCK_N


@inline
def warp_origin() -> tuple[int, int]:
    """Return the first row and column of this warp's 64 × 64 tile, within the block's tile."""
    return warp() // 2 * 64, warp() % 2 * 64


@inline
def warp_mma(acc: Array, a: Array, b: Array) -> None:
    """Add `a[i] @ b[j].T` to every `acc[i, j]`."""
    # acc: (4, 4, 8), a and b: (4, 8)
    for i in range(0, 4, 2):  # in serpentine order, so that consecutive mmas share an operand
        for j in range(4):
            mma_16x16(acc[i, j], a[i], b[j])
        for j in range(3, -1, -1):
            tc.mma(acc[i + 1, j, 4:], a[i + 1], b[j, 4:])
            tc.mma(acc[i + 1, j, :4], a[i + 1], b[j, :4])


@inline
def row_major(base: int, row: int, col: int) -> tuple[int, int]:
    """Return where a tile stores (row, col). The tile starts at row `base`."""
    return base + row, col


@inline
def load_by_element(a: Array, b: Array, smem: Array, base: int, k: int) -> None:
    """Load a warp's fragments from columns k to k + 15, one element at a time."""
    warp_m, warp_n = warp_origin()
    for i in range(4):
        for n in range(8):
            row, col = fragment_index(n, 16)
            a[i, n] = smem[base + BLOCK_N + warp_m + 16 * i + row, k + col]
            row, col = fragment_index(n % 4, 8)
            b[i, n] = smem[base + warp_n + 16 * i + n // 4 * 8 + row, k + col]


@inline
def load_by_ldmatrix(a: Array, b: Array, smem: Array, base: int, k: int) -> None:
    """Load a warp's fragments from columns k to k + 15 of swizzled tiles."""
    warp_m, warp_n = warp_origin()
    for i in range(4):
        load_a(a[i], smem, base + BLOCK_N + warp_m + 16 * i, k)
    for j in range(4):
        load_b(b[j], smem, base + warp_n + 16 * j, k)


@functools.cache
def make_shared_tiles(layout: Any, load: Any, block_m: int) -> Any:
    """Return a kernel that stores its tiles in `layout`, and loads fragments with `load`."""
    rows = BLOCK_N + block_m  # a tile of the weight, and below it a tile of x

    @kernel
    def shared_tiles(x: Array, weight: Array, out: Array) -> None:
        smem = cuda.shared.array((rows, BLOCK_K), x.dtype, alignment=16)
        a = cuda.local.array((4, 8), x.dtype)  # 64 × 16 of x, as 4 fragments
        b = cuda.local.array((4, 8), x.dtype)  # 64 × 16 of the weight
        acc = cuda.local.array((4, 4, 8), float32)  # 64 × 64 of the output
        clear(acc)
        top, left = block_origin(out, block_m)
        row, col = divmod((32 * warp() + lane()) * 8, BLOCK_K)  # 8 elements per thread
        for k in range(0, x.shape[1], BLOCK_K):
            for offset in range(0, BLOCK_N, block_m // 8):  # a block has block_m threads
                origin = (min(left + offset + row, len(weight) - 1), k + col)
                tc.copy(smem, layout(offset, row, col), weight, origin)
            for offset in range(0, block_m, block_m // 8):
                origin = (min(top + offset + row, len(x) - 1), k + col)
                tc.copy(smem, layout(BLOCK_N + offset, row, col), x, origin)
            cuda.syncthreads()
            for k_slice in range(4):
                load(a, b, smem, 0, 16 * k_slice)
                warp_mma(acc, a, b)
            cuda.syncthreads()
        warp_m, warp_n = warp_origin()
        store_tile(out, top + warp_m, left + warp_n, acc, smem, layout)  # the epilogue

    return shared_tiles


@inline
def fetch_quarter(smem: Array, stage: int, inputs: tuple, k_tile: int, quarter: int) -> None:
    """Start copying a quarter of the rows of a K-tile. The last quarter commits the group."""
    x, weight, top, left, block_m = inputs
    base = stage * (BLOCK_N + block_m)
    k = k_tile * BLOCK_K
    warps = block_m // 32
    rows = BLOCK_N // 4
    fetch_tile(smem, base + quarter * rows, weight, left + quarter * rows, k, rows, warps)
    rows = block_m // 4
    fetch_tile(smem, base + BLOCK_N + quarter * rows, x, top + quarter * rows, k, rows, warps)
    if quarter == 3:
        tc.commit_copies()


@functools.cache
def make_multistage(block_m: int, stages: int) -> Any:
    """Return a kernel that multiplies one K-tile while the next stages - 1 are being copied."""
    rows = BLOCK_N + block_m  # in one stage

    @kernel
    def multistage(x: Array, weight: Array, out: Array) -> None:
        memory = cuda.shared.array(0, x.dtype, alignment=16)
        smem = tc.with_shape(memory, stages * rows, BLOCK_K)
        a = cuda.local.array((2, 4, 8), x.dtype)  # two sets of 4 fragments
        b = cuda.local.array((2, 4, 8), x.dtype)
        acc = cuda.local.array((4, 4, 8), float32)
        clear(acc)
        top, left = block_origin(out, block_m)
        inputs = (x, weight, top, left, block_m)
        for n in range(4 * (stages - 1) + 1):  # the prologue: stages - 1 K-tiles and a quarter
            fetch_quarter(smem, n // 4, inputs, n // 4, n % 4)
        tc.wait_for_copies(stages - 2)
        cuda.syncthreads()
        write_stage = stages - 1
        read_stage = 0
        load_by_ldmatrix(a[0], b[0], smem, read_stage * rows, 0)
        for k_tile in range((x.shape[1] + BLOCK_K - 1) // BLOCK_K):
            for n in range(1, 4):  # load slice n, and meanwhile multiply slice n - 1
                load_by_ldmatrix(a[n % 2], b[n % 2], smem, read_stage * rows, 16 * n)
                fetch_quarter(smem, write_stage, inputs, k_tile + stages - 1, n)
                warp_mma(acc, a[1 - n % 2], b[1 - n % 2])
            tc.wait_for_copies(stages - 2)
            cuda.syncthreads()  # the next stage has arrived, and no warp still reads this one
            write_stage = read_stage
            read_stage = read_stage + 1 if read_stage + 1 < stages else 0
            load_by_ldmatrix(a[0], b[0], smem, read_stage * rows, 0)  # the next K-tile's slice 0
            fetch_quarter(smem, write_stage, inputs, k_tile + stages, 0)
            warp_mma(acc, a[1], b[1])  # this K-tile's slice 3
        tc.commit_copies()  # the last quarter too must land before the epilogue reuses smem
        tc.wait_for_copies(0)
        cuda.syncthreads()
        warp_m, warp_n = warp_origin()
        store_tile(out, top + warp_m, left + warp_n, acc, smem, swizzled)

    return multistage


def stage_bytes(block_m: int) -> int:
    return (BLOCK_N + block_m) * BLOCK_K * 2


def choose_tiles(out: torch.Tensor) -> tuple[int, int, int]:
    """Return the blocks, the largest block_m that fits and leaves few SMs idle, and the stages."""
    gpu: Any = torch.cuda.get_device_properties(out.device) if out.is_cuda else None
    stages = STAGES
    if gpu and gpu.shared_memory_per_block_optin < STAGES * stage_bytes(64):
        stages = 2  # a T4 has only 64 KiB
    for block_m in (256, 128, 64):
        blocks = blocks_for(out.shape[0], block_m) * blocks_for(out.shape[1], BLOCK_N)
        fits = gpu and stages * stage_bytes(block_m) <= gpu.shared_memory_per_block_optin
        if fits and blocks >= 0.9 * gpu.multi_processor_count and out.shape[0] > block_m // 2:
            break
    return blocks, block_m, stages


def launch_one_warp(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    blocks = blocks_for(len(out), 16) * (out.shape[1] // 8)
    one_warp[blocks, 32](aligned(x, 16), aligned(weight, 16), out)


def launch_shared_tiles(
    layout: Any, load: Any, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor
) -> None:
    blocks, block_m, _ = choose_tiles(out)
    shared_tiles = make_shared_tiles(layout, load, block_m)
    shared_tiles[blocks, block_m](aligned(x, BLOCK_K), aligned(weight, BLOCK_K), out)


def launch_multistage(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    blocks, block_m, stages = choose_tiles(out)
    multistage = make_multistage(block_m, stages)
    multistage[blocks, block_m, 0, stages * stage_bytes(block_m)](aligned(x), aligned(weight), out)


STEPS = {
    "one warp": launch_one_warp,
    "shared tiles": functools.partial(launch_shared_tiles, row_major, load_by_element),
    "ldmatrix": functools.partial(launch_shared_tiles, swizzled, load_by_ldmatrix),
    "stages": launch_multistage,
}


@operation(STEPS, output_shape=lambda x, weight: x[:-1] + weight[:1])
def linear(x: torch.Tensor, weight: torch.Tensor, *, variant: str | None = None) -> torch.Tensor:
    """Return `x @ weight.T` for float16 or bfloat16, accumulated in float32 on tensor cores.

    Args:
        x: A tensor of shape `(..., inputs)`.
        weight: A matrix of shape `(outputs, inputs)`.
        variant: One of `.variants`, which lists them slowest first, or "hopper". By default,
            "hopper" on a GPU of compute capability 9.0, and elsewhere the last in that list.

    >>> x = torch.ones(2, 3, dtype=torch.float16)
    >>> dp.kernels.linear(x, 2 * x[:1], variant="one warp").tolist()
    [[6.0], [6.0]]
    """
    check_halves("linear", x=x, weight=weight)
    variant = "hopper" if variant is None and on_hopper(x) else variant
    project = pick("linear", STEPS, variant, hopper=launch_persistent)
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"linear got `x` of shape {tuple(x.shape)} but `weight` of shape "
            f"{tuple(weight.shape)}. They must be (..., inputs) and (outputs, inputs)."
        )
    m = math.prod(x.shape[:-1])
    n, k = weight.shape
    if max(m, n) >= 2**31:  # `fetch_tile` counts rows in 32 bits
        raise ValueError("linear takes under 2**31 rows of `x` and `weight`. Split the larger.")
    if not m * n * k:
        return x.new_zeros(*x.shape[:-1], n)
    out = x.new_empty(m, 8 * blocks_for(n, 8))  # rows of whole 16-byte chunks
    project(x.reshape(m, k), weight, out)
    if n % 8:
        out = out[:, :n].contiguous()
    return out.view(*x.shape[:-1], n)
