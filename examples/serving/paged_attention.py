"""Attention on a paged KV cache, for float16 or bfloat16 and a head dimension of 64 or 128."""

import functools
import math
from typing import Any

import torch
from numba import cuda, float32
from torch import Tensor

import d2l_parallel as dp
from d2l_parallel.kernels import tensor_cores as tc
from d2l_parallel.kernels.tiles import (
    clear,
    fragment_index,
    lane,
    load_b,
    mma_16x16,
    normalize_row,
    online_softmax,
    scale_row,
    swizzled,
)

from .blocks import BLOCK

Array = Any  # the type of a tensor inside a kernel
LOWEST = torch.finfo(torch.float32).min
inline = cuda.jit(device=True, forceinline=True)


@inline
def fetch_block(smem: Array, base: int, kv: Array, block: int, kv_head: int, valid: int) -> None:
    """Start copying one head's keys of a block, and below them its values. The rest are zeros."""
    for n in range(smem.shape[1] // 8):
        row, col = divmod((32 * n + lane()) * 8, smem.shape[1])
        is_value, token = divmod(row, BLOCK)
        origin = (block * BLOCK + token, is_value * (kv.shape[1] // 2) + kv_head, col)
        tc.copy_async(smem, swizzled(base, row, col), kv, origin, token < valid)
    tc.commit_copies()


@inline
def attend_block(
    acc: Array, a: Array, smem: Array, base: int, stats: tuple, valid: int, scale: float
) -> None:
    """One step of FlashAttention, for the 16 keys at row `base`. Only 8 rows of queries count."""
    s = cuda.local.array((1, 1, 8), float32)
    b = cuda.local.array(8, smem.dtype)
    p = cuda.local.array(8, smem.dtype, alignment=16)
    clear(s)
    for d in range(len(a)):
        load_b(b, smem, base, 16 * d)
        mma_16x16(s[0, 0], a[d], b)
    for n in range(8):
        s[0, 0, n] = s[0, 0, n] if fragment_index(n, 16)[1] < valid else float32(-math.inf)
    row_max, row_sum = stats
    scale_row(acc, 0, online_softmax(s[0], row_max, row_sum, 0, scale))
    for n in range(0, 8, 4):
        tc.store_pair(p, (n,), s[0, 0, n], s[0, 0, n + 1])
        tc.store_pair(p, (n + 2,), float32(0), float32(0))
    for d in range(len(acc)):
        index = swizzled(base + BLOCK, lane() % 16, 16 * d + lane() // 16 * 8)
        tc.ldmatrix_transposed(b, smem, index)
        mma_16x16(acc[d], p, b)


@functools.cache
def make_split_attention(head_dim: int) -> Any:
    frags_d = head_dim // 16
    scale = math.log2(math.e) / math.sqrt(head_dim)

    @dp.kernel
    def split_attention(
        q: Array, kv: Array, tables: Array, owners: Array, positions: Array, parts: Array
    ) -> None:
        # parts: (tokens, heads, splits, head_dim + 1), for each split's output and its logsumexp
        token, kv_head, split = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        splits, group = parts.shape[2], q.shape[1] // (kv.shape[1] // 2)
        smem = cuda.shared.array((64, head_dim), q.dtype, alignment=16)  # K, V, K, V
        a = cuda.local.array((frags_d, 8), q.dtype)
        acc = cuda.local.array((1, frags_d, 8), float32)
        row_max = cuda.local.array(1, float32)
        row_sum = cuda.local.array(1, float32)
        table, length = tables[owners[token]], positions[token] + 1
        if split * BLOCK < length:
            fetch_block(smem, 0, kv, table[split], kv_head, length - split * BLOCK)
        head = kv_head * group + min(lane() // 4, group - 1)
        for d in range(frags_d):
            for n in range(8):
                a[d, n] = q[token, head, 16 * d + fragment_index(n, 16)[1]]
        clear(acc)
        row_max[0] = LOWEST
        row_sum[0] = 0

        base = 0
        for start in range(split * BLOCK, length, splits * BLOCK):
            tc.wait_for_copies(0)
            cuda.syncwarp()
            following = start + splits * BLOCK
            if following < length:
                block = table[following // BLOCK]
                fetch_block(smem, 32 - base, kv, block, kv_head, length - following)
            attend_block(acc[0], a, smem, base, (row_max, row_sum), length - start, float32(scale))
            base = 32 - base

        total = row_sum[0] + cuda.shfl_xor_sync(0xFFFFFFFF, row_sum[0], 1)
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, 2)
        normalize_row(acc[0], row_sum, 0)
        if lane() // 4 < group:
            part = parts[token, head, split]
            part[head_dim] = (
                row_max[0] * float32(scale) + math.log2(total) if total else float32(LOWEST)
            )
            for d in range(frags_d):
                for n in range(4):
                    element = n // 2 * 4 + n % 2
                    part[16 * d + fragment_index(element, 16)[1]] = acc[0, d, element]

    return split_attention


@dp.kernel
def merge_splits(parts: Array, out: Array) -> None:
    """Average the splits' outputs, each weighted by the exponential of its logsumexp."""
    part, col = parts[cuda.blockIdx.x, cuda.blockIdx.y], cuda.threadIdx.x
    head_dim = out.shape[2]
    largest = float32(LOWEST)
    total = acc = float32(0)
    for split in range(len(part)):  # an online softmax, so that there is only one pass
        logsumexp = part[split, head_dim]
        new_largest = max(largest, logsumexp)
        rescale, weight = tc.exp2(largest - new_largest), tc.exp2(logsumexp - new_largest)
        total = total * rescale + weight
        acc = acc * rescale + weight * part[split, col]
        largest = new_largest
    out[cuda.blockIdx.x, cuda.blockIdx.y, col] = acc / total


def paged_attention(
    q: Tensor,
    kv: Tensor,
    tables: Tensor,
    owners: Tensor,
    positions: Tensor,
    splits: int | None = None,
) -> Tensor:
    """Do what `gather_and_attend` does, in float16 or bfloat16."""
    tokens, heads, head_dim = q.shape
    kv_heads = kv.shape[1] // 2
    if head_dim not in (64, 128) or heads > 8 * kv_heads:
        raise ValueError("The kernel needs a head_dim of 64 or 128, and groups of up to 8 heads.")
    splits = splits or min(max(2048 // (tokens * kv_heads), 1), 16)  # for about 2,048 warps
    parts = q.new_empty(tokens, heads, splits, head_dim + 1, dtype=torch.float32)
    out = q.new_empty(q.shape)
    launch = make_split_attention(head_dim)[(tokens, kv_heads, splits), 32]
    launch(q, kv, tables, owners, positions, parts)
    merge_splits[(tokens, heads), head_dim](parts, out)
    return out
