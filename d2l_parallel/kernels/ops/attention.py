"""`attention`: its arguments, and the launch of each variant.

The kernels are in `attention_flash` (chapter 10) and `attention_hopper` (chapter 13).
"""

import math
import numbers
from typing import Any, NamedTuple

import torch

from ...interpreter.limits import WARPGROUP, blocks_for
from ...launch.operations import operation, pick
from ..tiles import aligned, check_halves, on_hopper
from . import attention_hopper
from .attention_flash import THREADS, make_flash, make_key_by_key

HEAD_DIMS = (64, 128)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Plan(NamedTuple):
    kernel: Any
    block_m: int  # queries per block
    threads: int
    shared_bytes: int


def plan_key_by_key(head_dim: int, device: torch.device) -> Plan:
    return Plan(make_key_by_key(head_dim), THREADS, THREADS, 0)


def plan_flash(
    head_dim: int, device: torch.device, block_m: int = 128, elements: int = 8192
) -> Plan:
    """Plan for tiles of keys with that many elements. More would not let two blocks share an SM."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        elements //= 2  # a T4 has only 64 KiB
    block_n = elements // head_dim
    shared_bytes = (block_m + 4 * block_n) * head_dim * 2
    return Plan(make_flash(head_dim, block_m, block_n), block_m, THREADS, shared_bytes)


def plan_hopper(head_dim: int, device: torch.device) -> Plan:
    consumers = attention_hopper.CONSUMERS[head_dim]
    *_, rows = attention_hopper.layout(head_dim)
    kernel = attention_hopper.make_overlapped(head_dim)
    return Plan(
        kernel, 64 * consumers, (consumers + 1) * WARPGROUP, rows * attention_hopper.ROW_BYTES
    )


STEPS = {"key by key": plan_key_by_key, "tensor cores": plan_flash}


def check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if not (q.dim() == k.dim() == 4 and k.shape == v.shape == (len(q), *k.shape[1:3], q.shape[3])):
        raise ValueError(
            f"attention got `q`, `k` and `v` of shapes {[tuple(t.shape) for t in (q, k, v)]}. Each "
            "must be (batch, heads, seq_len, head_dim), and only the heads and seq_len of `q` may "
            "differ."
        )
    heads, kv_heads = q.shape[1], k.shape[1]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"attention got {heads} heads of queries, which {kv_heads} heads of keys cannot share "
            "equally. Are the axes in the order (batch, heads, seq_len, head_dim)?"
        )
    if q.shape[3] not in HEAD_DIMS:
        raise ValueError(
            f"attention needs a head dimension of 64 or 128, not {q.shape[3]}. "
            "Use torch's scaled_dot_product_attention."
        )


def check_lengths(lengths: Any, k: torch.Tensor) -> None:
    if not isinstance(lengths, torch.Tensor) or lengths.dtype not in INTEGERS:
        kind = getattr(lengths, "dtype", type(lengths).__name__)
        raise TypeError(f"`lengths` must be a tensor of integers, but got {kind}.")
    if lengths.shape != (len(k),):
        raise ValueError(
            f"`lengths` needs one number for each of the {len(k)} sequences, but has shape "
            f"{tuple(lengths.shape)}."
        )
    if lengths.device != k.device:
        raise ValueError(
            f"attention got `k` on {k.device} but `lengths` on {lengths.device}. "
            "Move it first: lengths = lengths.to(k.device)"
        )
    # On a GPU, reading the values would synchronize. There the kernels clamp them.
    if lengths.is_cpu and not all(0 <= length <= k.shape[2] for length in lengths.tolist()):
        raise ValueError(
            f"`lengths` must be from 0 to {k.shape[2]}, the number of keys, but they range from "
            f"{lengths.min()} to {lengths.max()}."
        )


@operation(STEPS, output_shape=lambda q, k, v: q)
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    lengths: torch.Tensor | None = None,
    variant: str | None = None,
) -> torch.Tensor:
    """Return `softmax(scale * q @ k.mT) @ v` for float16 or bfloat16, with no gradient.

    Args:
        q: The queries, of shape `(batch, heads, seq_len, head_dim)`. `head_dim` is 64 or 128.
        k: The keys. Their sequence length may differ. They may also have fewer heads (GQA), each
            of which then serves a group of neighbouring heads of `q`.
        v: The values, of the keys' shape.
        causal: Whether a query sees only the keys up to its own position. Query i has position i,
            as with torch's `is_causal`. But with `lengths`, the queries are the last positions of
            their sequence.
        scale: The factor for the scores, by default `1 / sqrt(head_dim)`.
        lengths: An integer tensor with each sequence's number of valid keys. The other keys and
            values may hold anything.
        variant: One of `.variants`, which lists them slowest first, or "hopper". By default,
            "hopper" on a GPU of compute capability 9.0, and elsewhere the last in that list.

    >>> q = torch.ones(1, 1, 2, 64, dtype=torch.float16)
    >>> dp.kernels.attention(q, q, q.cumsum(2), causal=True, variant="key by key")[..., 0].tolist()
    [[[1.0, 1.5]]]
    """
    check_halves("attention", q=q, k=k, v=v)
    variant = "hopper" if variant is None and on_hopper(q) else variant
    plan_for = pick("attention", STEPS, variant, hopper=plan_hopper)
    check_shapes(q, k, v)
    batch, heads, seq_len, head_dim = q.shape
    if not isinstance(causal, int):
        raise TypeError(f"`causal` must be True or False, but got {causal!r}.")
    if scale is None:
        scale = 1 / math.sqrt(head_dim)
    elif not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise TypeError(f"`scale` must be a finite number, but got {scale!r}.")
    if lengths is None:
        lengths = q.new_empty(0, dtype=torch.int32)
    else:
        check_lengths(lengths, k)
    if not q.numel() * k.numel():
        return q.new_zeros(q.shape)
    if scale <= 0:  # the kernels find a row's max before they scale it
        q = -q if scale else 0 * q
        scale = -scale or 1
    plan = plan_for(head_dim, q.device)
    blocks = batch * heads * blocks_for(seq_len, plan.block_m)
    out = q.new_empty(q.shape)
    launch = plan.kernel[blocks, plan.threads, 0, plan.shared_bytes]
    launch(aligned(q), aligned(k), aligned(v), out, bool(causal), float(scale), lengths)
    return out
