"""FlashAttention-3's forward pass: the "hopper" variant of `attention`.

One producer thread fetches tiles of keys and values with TMA. Each consumer warpgroup has 64
queries. It starts `Q @ K.T` for one tile together with `P @ V` for the tile before. The consumers
take turns to do so (ping-pong scheduling), so that one computes its softmax while the tensor cores
work for another. The names are chapter 10's.

The tiles of keys end exactly at the last key that the block needs, so the first one may start
before key 0, where TMA gives zeros. What lies past the end is never loaded, and may even be NaN.
"""

import functools
import math
from typing import Any

from numba import cuda, float32, int32, uint32, uint64

from ...interpreter.limits import ALL_LANES, TMA_TILE, WARPGROUP
from ...launch.launcher import kernel
from ...launch.operations import Array
from .. import hopper as hp
from .. import tensor_cores as tc
from ..tiles import (
    fragment_index,
    inline,
    lane,
    normalize_row,
    row_element,
    scale_row,
    swizzled,
    warp,
)
from .attention_flash import LOG2_E, LOWEST, count_keys, mask_row
from .linear_hopper import ROW_BYTES, acquire, init_ring, release, wait_until_full, warpgroup

BLOCK_N = 128  # keys in a tile
STAGES = 2
LARGEST_SHIFT = 1024  # whose rounding changes a probability by less than float16's does
TURNS = 4  # the first of the named barriers at which the consumers wait for their turns
GROUP_HEADS = 8  # few enough that their keys and values stay in the L2 cache
# By head dimension. Only the smaller one leaves enough registers for a third.
CONSUMERS = {64: 3, 128: 2}
REGISTERS = {64: 160, 128: 240}


@inline
def locate_block(q: Array, k: Array, block_m: int, causal: bool) -> tuple[int, int, int, int]:
    """Return this block's sequence, head of queries, head of keys and values, and first query.

    With a causal mask, the last queries take longest, so they must not be the last to start.
    A group of heads takes turns, from their last queries to their first.
    """
    heads = uint32(q.shape[1])  # 32 bits divide faster
    blocks_per_head = uint32(uint32(q.shape[2] + block_m - 1) // uint32(block_m))
    group_size = uint32(GROUP_HEADS if causal else 1)
    group, within = divmod(uint32(cuda.blockIdx.x), uint32(group_size * blocks_per_head))
    first = uint32(group * group_size)
    members = uint32(min(group_size, uint32(uint32(len(q)) * heads - first)))
    block, member = divmod(uint32(within), members)
    batch, head = divmod(uint32(first + member), heads)
    kv_head = uint32(head) // uint32(heads // uint32(k.shape[1]))
    top = (int32(blocks_per_head) - 1 - int32(block)) * block_m
    return int32(batch), int32(head), int32(kv_head), int32(top)


@inline
def fetch(
    smem: Array, base: int, rows: int, source: Array, corner: tuple, full: Array, stage: int
) -> None:
    """Load some rows of one head. Each 64 of its columns make a tile, below the one before."""
    # source: (batch, heads, seq_len, head_dim)
    batch, head, top = corner
    parts = int32(source.shape[3] // TMA_TILE)
    hp.expect_bytes(full, stage, parts * rows * ROW_BYTES)
    for part in range(parts):
        for row in range(0, rows, TMA_TILE):
            index = (batch, head, top + row, part * TMA_TILE)
            hp.tma_load(smem, base + part * rows + row, source, index, full, stage)


@inline
def start_qk(s: Array, smem: Array, q_base: int, k_base: int, parts: int, block_m: int) -> None:
    """Start S = Q @ K.T, for the warpgroup's queries and one tile of keys."""
    # s: (keys / 16, 8)
    hp.wgmma_fence(s)
    for part in range(parts):
        q_row, k_row = q_base + part * block_m, k_base + part * BLOCK_N
        hp.wgmma(s, BLOCK_N, smem, q_row, k_row, 0, part > 0)
        hp.wgmma(s, BLOCK_N, smem, q_row, k_row, 16, True)
        hp.wgmma(s, BLOCK_N, smem, q_row, k_row, 32, True)
        hp.wgmma(s, BLOCK_N, smem, q_row, k_row, 48, True)
    hp.wgmma_commit()


@inline
def start_pv(acc: Array, p: Array, smem: Array, v_base: int) -> None:
    """Start adding P @ V to the accumulator, 16 keys at a time."""
    # acc: (head_dim / 16, 8), p: (keys / 16, 8)
    hp.wgmma_fence(acc)
    for j in range(p.shape[0]):
        row = v_base + 16 * j
        if 16 * acc.shape[0] == TMA_TILE:
            hp.wgmma_transposed(acc, p[j], smem, row, True)
        else:
            hp.wgmma_transposed(acc, p[j], smem, (row, row + BLOCK_N), True)
    hp.wgmma_commit()


@inline
def mask_padding(s: Array, start: int) -> None:
    """Hide the columns of the first tile that lie before key 0. It starts at key `start`."""
    for j in range(s.shape[0]):
        for n in range(8):
            _, col = fragment_index(n, 16)
            s[j, n] = float32(-math.inf) if start + 16 * j + col < 0 else s[j, n]


@inline
def mask_future(s: Array, start: int, position: int) -> None:
    """Hide the keys after each of the warp's queries, the first of which is at `position`."""
    if start + BLOCK_N - 1 > position:
        for half in range(2):
            mask_row(s, half, position + 8 * half + lane() // 4 + 1 - start)


@inline
def softmax_tile(s: Array, row_max: Array, row_sum: Array, rescale: Array, scale: float) -> None:
    """Do `tiles.online_softmax` for both of a lane's rows, with one instruction less per score."""
    shift = cuda.local.array(2, float32)
    for half in range(2):
        new_max = row_max[half]
        for j in range(s.shape[0]):
            for n in range(4):
                new_max = max(new_max, s[j, row_element(half, n)])
        new_max = max(new_max, cuda.shfl_xor_sync(ALL_LANES, new_max, 1))
        new_max = max(new_max, cuda.shfl_xor_sync(ALL_LANES, new_max, 2))
        rescale[half] = tc.exp2((row_max[half] - new_max) * scale)
        row_sum[half] *= rescale[half]
        row_max[half] = new_max
        shift[half] = -new_max * scale
    # One multiply-add scales a score and subtracts the max. But `shift` was rounded, and if it is
    # huge, that error would overflow the exponential. So then we subtract first.
    if max(abs(shift[0]), abs(shift[1])) > float32(LARGEST_SHIFT):
        for half in range(2):
            for j in range(s.shape[0]):
                for n in range(4):
                    s[j, row_element(half, n)] -= row_max[half]
            shift[half] = 0
    for half in range(2):
        for j in range(s.shape[0]):
            for n in range(4):
                at = (j, row_element(half, n))
                s[at] = tc.exp2(cuda.fma(s[at], scale, shift[half]))
                row_sum[half] += s[at]


@inline
def round_tile(p: Array, s: Array) -> None:
    for j in range(s.shape[0]):
        for n in range(0, 8, 2):
            tc.store_pair(p, (j, n), s[j, n], s[j, n + 1])


def layout(head_dim: int) -> tuple[int, int, int]:
    """Return the rows of shared memory at which the queries, the keys and the values end."""
    parts = head_dim // TMA_TILE
    queries, ring = parts * 64 * CONSUMERS[head_dim], parts * STAGES * BLOCK_N
    return queries, queries + ring, queries + 2 * ring


@functools.cache
def make_overlapped(head_dim: int) -> Any:
    consumers, registers = CONSUMERS[head_dim], REGISTERS[head_dim]
    block_m = 64 * consumers
    parts = head_dim // TMA_TILE
    frags_d = head_dim // 16
    frags_n = BLOCK_N // 16
    rows = parts * BLOCK_N  # of one stage of keys, or of values
    keys, values, smem_rows = layout(head_dim)  # each starts where the one before it ends

    @kernel
    @cuda.jit(launch_bounds=((consumers + 1) * WARPGROUP, 1))
    def overlapped(
        q: Array, k: Array, v: Array, out: Array, causal: bool, scale: float, lengths: Array
    ) -> None:
        memory = cuda.shared.array(0, q.dtype, alignment=1024)
        smem = tc.with_shape(memory, smem_rows, TMA_TILE)
        q_full = cuda.shared.array(1, uint64)
        k_full = cuda.shared.array(STAGES, uint64)
        v_full = cuda.shared.array(STAGES, uint64)
        k_empty = cuda.shared.array(STAGES, uint64)
        v_empty = cuda.shared.array(STAGES, uint64)
        thread = cuda.threadIdx.x
        if thread == 0:
            hp.init_barrier(q_full, 0, 1)
        init_ring(k_full, k_empty, consumers)
        init_ring(v_full, v_empty, consumers)
        cuda.syncthreads()
        batch, head, kv_head, top = locate_block(q, k, block_m, causal)
        length, past = count_keys(q, k, lengths, batch)
        end = max(min(length, past + top + block_m), 0) if causal else length
        kv_tiles = int32(max((end + BLOCK_N - 1) // BLOCK_N, 1))
        first_key = int32(end - kv_tiles * BLOCK_N)

        if thread >= consumers * WARPGROUP:
            hp.lower_registers(24)
            if thread == consumers * WARPGROUP:
                fetch(smem, 0, block_m, q, (batch, head, top), q_full, 0)
                for kv_tile in range(kv_tiles):
                    corner = (batch, kv_head, first_key + kv_tile * BLOCK_N)
                    stage = acquire(k_empty, kv_tile)
                    fetch(smem, keys + stage * rows, BLOCK_N, k, corner, k_full, stage)
                    stage = acquire(v_empty, kv_tile)
                    fetch(smem, values + stage * rows, BLOCK_N, v, corner, v_full, stage)
        else:
            hp.raise_registers(registers)
            s = cuda.local.array((frags_n, 8), float32)
            p = cuda.local.array((frags_n, 8), q.dtype, alignment=16)
            acc = cuda.local.array((frags_d, 8), float32)
            row_max = cuda.local.array(2, float32)
            row_sum = cuda.local.array(2, float32)
            rescale = cuda.local.array(2, float32)
            for d in range(frags_d):
                for n in range(8):
                    acc[d, n] = 0
            consumer = cuda.shfl_sync(ALL_LANES, int32(warpgroup()), 0)  # so it is uniform
            following = 0 if consumer == consumers - 1 else consumer + 1
            own_rows = consumer * 64
            position = int32(past + top + 16 * warp())
            scale *= float32(LOG2_E)

            # The prologue: the first tile has no P @ V before it.
            if following == 0:
                hp.named_arrive(TURNS, 2 * WARPGROUP)
            hp.wait(q_full, 0, 0)
            hp.wait(k_full, 0, 0)
            start_qk(s, smem, own_rows, keys, parts, block_m)
            hp.wgmma_wait(s, 0)
            release(k_empty, 0)
            if first_key < 0:
                mask_padding(s, first_key)
            if causal:
                mask_future(s, first_key, position)
            for half in range(2):
                row_max[half] = LOWEST
                row_sum[half] = 0
            softmax_tile(s, row_max, row_sum, rescale, scale)
            round_tile(p, s)

            for kv_tile in range(1, kv_tiles):
                stage = wait_until_full(k_full, kv_tile)
                hp.named_sync(TURNS + consumer, 2 * WARPGROUP)
                start_qk(s, smem, own_rows, keys + stage * rows, parts, block_m)
                start_pv(acc, p, smem, values + wait_until_full(v_full, kv_tile - 1) * rows)
                hp.named_arrive(TURNS + following, 2 * WARPGROUP)
                hp.wgmma_wait(s, 1)
                release(k_empty, kv_tile)
                if causal:
                    mask_future(s, first_key + kv_tile * BLOCK_N, position)
                softmax_tile(s, row_max, row_sum, rescale, scale)
                # The assembler moves this wait above the exponentials, and mixes them with the
                # work below. With ping-pong, that is faster than overlapping them with P @ V.
                hp.wgmma_wait(acc, 0)
                release(v_empty, kv_tile - 1)
                for half in range(2):
                    scale_row(acc, half, rescale[half])
                round_tile(p, s)

            # The epilogue: the last P @ V, and then the output goes where the queries were.
            if consumer == 0:
                hp.named_sync(TURNS, 2 * WARPGROUP)  # it has been given one more turn
            start_pv(acc, p, smem, values + wait_until_full(v_full, kv_tiles - 1) * rows)
            hp.wgmma_wait(acc, 0)
            for half in range(2):
                normalize_row(acc, row_sum, half)
            for d in range(frags_d):
                for n in range(0, 8, 2):
                    row, col = fragment_index(n, 16)
                    index = swizzled(d // 4 * block_m + 16 * warp(), row, d % 4 * 16 + col)
                    tc.store_pair(smem, index, acc[d, n], acc[d, n + 1])
            hp.fence_proxy()
            hp.named_sync(1 + consumer, WARPGROUP)
            if thread % WARPGROUP == 0:
                for part in range(parts):
                    target = (batch, head, top + own_rows, part * TMA_TILE)
                    hp.tma_store(out, target, smem, part * block_m + own_rows)
                hp.commit_stores()
                hp.wait_for_stores(0)

    return overlapped
