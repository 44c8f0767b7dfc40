"""`x @ weight.T` with Hopper's own instructions: the "hopper" variant of `linear` (chapter 13).

The grid is persistent: there is one block per SM, and each computes many output tiles. Its warps
are specialized. One producer thread fills a ring of stages with TMA, and two consumer warpgroups
multiply them with `wgmma`. While the consumers store one tile, the producer fetches the next.
"""

import functools
from typing import Any

import torch
from numba import cuda, float32, int32, uint32, uint64

from ...interpreter.limits import ALL_LANES, WARPGROUP, blocks_for
from ...launch.launcher import kernel
from ...launch.operations import Array
from .. import hopper as hp
from .. import tensor_cores as tc
from ..tiles import aligned, fragment_index, inline, swizzled, warp

CONSUMERS = 2
THREADS = (CONSUMERS + 1) * WARPGROUP
BLOCK_M = CONSUMERS * 64
BLOCK_K = 64
ROW_BYTES = BLOCK_K * 2
RING_ROWS = 1536  # 192 KiB, for as many stages as fit
SMEM_ROWS = RING_ROWS + CONSUMERS * 128  # with two scratch tiles for each consumer's epilogue
GROUP_M = 8  # rows of output tiles that are computed together, so that they share the L2 cache
INTERPRETED_SMS = 2


@inline
def warpgroup() -> int:
    return warp() // 4


@inline
def tile_origin(tile: int, out: Array, block_n: int) -> tuple[int, int]:
    """Return an output tile's first row and column, in the grouped ordering."""
    tiles_m = int32((out.shape[0] + BLOCK_M - 1) // BLOCK_M)
    tiles_n = int32((out.shape[1] + block_n - 1) // block_n)
    group, within = divmod(uint32(tile), uint32(GROUP_M * tiles_n))  # 32 bits divide faster
    first = int32(group) * GROUP_M
    tile_n, tile_m = divmod(uint32(within), uint32(min(GROUP_M, tiles_m - first)))
    return int32((first + int32(tile_m)) * BLOCK_M), int32(int32(tile_n) * block_n)


def make_multiply(block_n: int) -> Any:
    @inline
    def multiply(acc: Array, smem: Array, a_base: int, b_base: int, accumulate: bool) -> None:
        """Start multiplying this warpgroup's 64 rows of one tile by block_n rows of another."""
        # After a shuffle, the compiler knows that all the lanes have the same number.
        a_row = a_base + 64 * cuda.shfl_sync(ALL_LANES, int32(warpgroup()), 0)
        hp.wgmma_fence(acc)
        hp.wgmma(acc, block_n, smem, a_row, b_base, 0, accumulate)
        hp.wgmma(acc, block_n, smem, a_row, b_base, 16, True)
        hp.wgmma(acc, block_n, smem, a_row, b_base, 32, True)
        hp.wgmma(acc, block_n, smem, a_row, b_base, 48, True)
        hp.wgmma_commit()

    return multiply


@inline
def load_stage(
    smem: Array, full: Array, stage: int, x: Array, weight: Array, corner: tuple, block_n: int
) -> None:
    """Start loading a K-tile of x, and below it one of the weight. One thread calls this."""
    top, left, k = corner
    base = stage * (BLOCK_M + block_n)
    hp.expect_bytes(full, stage, (BLOCK_M + block_n) * ROW_BYTES)
    for row in range(0, BLOCK_M, 64):
        hp.tma_load(smem, base + row, x, (top + row, k), full, stage)
    for row in range(0, block_n, 64):
        hp.tma_load(smem, base + BLOCK_M + row, weight, (left + row, k), full, stage)


@inline
def ring_slot(count: int, stages: int) -> tuple[int, int]:
    """Return the stage and the parity for the K-tile that has `count` others before it."""
    turn, stage = divmod(uint32(count), uint32(stages))
    return int32(stage), int32(turn & 1)


@inline
def init_ring(full: Array, empty: Array, consumers: int) -> None:
    """Set up both barriers of every stage. A syncthreads must follow."""
    stage = cuda.threadIdx.x
    if stage < len(full):
        hp.init_barrier(full, stage, 1)
        hp.init_barrier(empty, stage, consumers)


@inline
def acquire(empty: Array, count: int) -> int:
    """Wait until the producer may fill the stage for this K-tile, and return that stage."""
    stage, parity = ring_slot(count, len(empty))
    hp.wait(empty, stage, parity ^ 1)  # for the turn before. On the first, this returns at once
    return stage


@inline
def wait_until_full(full: Array, count: int) -> int:
    """Wait until this K-tile has landed, and return its stage."""
    stage, parity = ring_slot(count, len(full))
    hp.wait(full, stage, parity)
    return stage


@inline
def release(empty: Array, count: int) -> None:
    """Tell the producer that this warpgroup has finished with a K-tile."""
    if cuda.threadIdx.x % WARPGROUP == 0:
        stage, _ = ring_slot(count, len(empty))
        hp.arrive(empty, stage)


@inline
def store_by_tma(out: Array, top: int, left: int, acc: Array, smem: Array) -> None:
    """The epilogue: round a warpgroup's 64 rows, and store them 64 columns at a time."""
    leader = cuda.threadIdx.x % WARPGROUP == 0
    for part in range(acc.size // 32):
        scratch = RING_ROWS + 128 * warpgroup() + part % 2 * 64
        if leader:
            hp.wait_for_stores(1)  # the store before last has read this scratch tile
        hp.named_sync(1 + warpgroup(), WARPGROUP)
        for n in range(0, 32, 2):
            row, col = fragment_index(n, 16)
            index = swizzled(scratch + warp() % 4 * 16, row, col)
            tc.store_pair(smem, index, acc[32 * part + n], acc[32 * part + n + 1])
        hp.fence_proxy()
        hp.named_sync(1 + warpgroup(), WARPGROUP)
        if leader:
            hp.tma_store(out, (top + 64 * warpgroup(), left + 64 * part), smem, scratch)
            hp.commit_stores()


@functools.cache
def make_persistent(block_n: int) -> Any:
    """Return a kernel whose output tiles have 128 rows, and block_n (64, 128 or 256) columns."""
    multiply = make_multiply(block_n)
    rows = BLOCK_M + block_n  # in one stage
    stages = RING_ROWS // rows
    acc_size = block_n // 2

    @kernel
    @cuda.jit(launch_bounds=(THREADS, 1))
    def persistent(x: Array, weight: Array, out: Array) -> None:
        memory = cuda.shared.array(0, x.dtype, alignment=1024)
        smem = tc.with_shape(memory, SMEM_ROWS, BLOCK_K)
        full = cuda.shared.array(stages, uint64)
        empty = cuda.shared.array(stages, uint64)
        init_ring(full, empty, CONSUMERS)
        cuda.syncthreads()
        tiles = (out.shape[0] + BLOCK_M - 1) // BLOCK_M * ((out.shape[1] + block_n - 1) // block_n)
        k_tiles = (x.shape[1] + BLOCK_K - 1) // BLOCK_K
        count = 0  # the K-tiles so far, of all this block's output tiles

        if warpgroup() == CONSUMERS:
            hp.lower_registers(40)
            if cuda.threadIdx.x % WARPGROUP == 0:
                for tile in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
                    top, left = tile_origin(tile, out, block_n)
                    for k_tile in range(k_tiles):
                        corner = (top, left, k_tile * BLOCK_K)
                        load_stage(smem, full, acquire(empty, count), x, weight, corner, block_n)
                        count += 1
        else:
            hp.raise_registers(232)
            acc = cuda.local.array(acc_size, float32)
            for tile in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
                for k_tile in range(k_tiles):
                    base = wait_until_full(full, count) * rows
                    multiply(acc, smem, base, base + BLOCK_M, k_tile > 0)
                    hp.wgmma_wait(acc, 1)
                    if k_tile > 0:
                        release(empty, count - 1)
                    count += 1
                hp.wgmma_wait(acc, 0)
                release(empty, count - 1)
                top, left = tile_origin(tile, out, block_n)
                store_by_tma(out, top, left, acc, smem)
            if cuda.threadIdx.x % WARPGROUP == 0:
                hp.wait_for_stores(0)

    return persistent


def launch_persistent(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Use the widest tile that leaves under half of the SMs idle, and is over half full."""
    sms = INTERPRETED_SMS
    if out.is_cuda:
        sms = torch.cuda.get_device_properties(out.device).multi_processor_count
    for block_n in (256, 128, 64):
        tiles = blocks_for(out.shape[0], BLOCK_M) * blocks_for(out.shape[1], block_n)
        if 2 * tiles > sms and out.shape[1] > block_n // 2:
            break
    launch = make_persistent(block_n)[min(tiles, sms), THREADS, 0, SMEM_ROWS * ROW_BYTES]
    launch(aligned(x), aligned(weight), out)
