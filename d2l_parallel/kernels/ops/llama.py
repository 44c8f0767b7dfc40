"""A Llama's three small operations, each fused into one kernel. Chapter 15 builds them."""

import math
import numbers

import torch
from numba import cuda, float32

from ...interpreter.limits import ALL_LANES, blocks_for
from ...launch.arguments import check_tensor
from ...launch.launcher import kernel
from ...launch.operations import Array, check_inputs, operation
from ..tiles import inline

WARPS = 8
THREADS = 32 * WARPS
LOADS = 8  # that a thread has in flight at once
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@inline
def load_columns(values: Array, vector: Array, start: int) -> None:
    """Load LOADS elements that are THREADS apart, with zeros past the end."""
    for n in range(LOADS):
        col = start + n * THREADS
        value = float32(vector[min(col, len(vector) - 1)])
        values[n] = value if col < len(vector) else float32(0)


@kernel
def rms_norm_kernel(x: Array, weight: Array, out: Array, eps: float) -> None:
    # x, out: (rows, hidden_size), with a block for each row
    sums = cuda.shared.array(WARPS, float32)
    values = cuda.local.array(LOADS, float32)
    weights = cuda.local.array(LOADS, float32)
    row, thread, size = cuda.blockIdx.x, cuda.threadIdx.x, len(weight)
    load_columns(weights, weight, thread)
    total = float32(0)
    for start in range(thread, size, LOADS * THREADS):
        load_columns(values, x[row], start)
        for n in range(LOADS):
            total += values[n] * values[n]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(ALL_LANES, total, distance)
    if thread % 32 == 0:
        sums[thread // 32] = total
    cuda.syncthreads()
    total = float32(0)
    for warp in range(WARPS):
        total += sums[warp]
    rstd = float32(1) / math.sqrt(total / float32(size) + eps)
    for start in range(thread, size, LOADS * THREADS):
        if size > LOADS * THREADS:  # a shorter row is still in the registers
            load_columns(values, x[row], start)
            load_columns(weights, weight, start)
        for n in range(LOADS):
            if start + n * THREADS < size:
                out[row, start + n * THREADS] = values[n] * rstd * weights[n]


@kernel
def rope_kernel(x: Array, positions: Array, frequencies: Array, out: Array, heads: int) -> None:
    # x, out: (tokens, all heads, head_dim), with a thread for each pair of elements
    half = len(frequencies)
    token = cuda.blockIdx.x
    head, pair = divmod(cuda.blockIdx.y * THREADS + cuda.threadIdx.x, half)
    if head < x.shape[1]:
        first, second = float32(x[token, head, pair]), float32(x[token, head, half + pair])
        if head < heads:
            angle = float32(positions[token]) * frequencies[pair]
            cos, sin = math.cos(angle), math.sin(angle)
            first, second = first * cos - second * sin, second * cos + first * sin
        out[token, head, pair] = first
        out[token, head, half + pair] = second


@kernel
def swiglu_kernel(gate_up: Array, out: Array) -> None:
    # gate_up: (rows, 2 * size), out: (rows, size)
    row = cuda.blockIdx.x
    col = cuda.blockIdx.y * THREADS + cuda.threadIdx.x
    if col < out.shape[1]:
        gate, up = float32(gate_up[row, col]), float32(gate_up[row, out.shape[1] + col])
        out[row, col] = gate / (float32(1) + math.exp(-gate)) * up


@operation((), output_shape=lambda x, weight: x)
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    """Return `x` divided by its root mean square along the last axis, times `weight`.

    Args:
        x: A tensor of float32, float16 or bfloat16. The arithmetic is in float32.
        weight: A vector of the same type, as long as that axis.
        eps: A number to add to the mean square.

    >>> dp.kernels.rms_norm(torch.full((4,), 3.0), torch.arange(4.0), eps=0).tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    check_inputs("rms_norm", FLOATS, matrices=False, x=x, weight=weight)
    if not x.dim() or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"rms_norm got `x` of shape {tuple(x.shape)} but `weight` of shape "
            f"{tuple(weight.shape)}. They must be (..., size) and (size,)."
        )
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"`eps` must be a number, but got {eps!r}.")
    out = x.new_empty(x.shape)
    if x.numel():
        rows = x.reshape(-1, len(weight))
        rms_norm_kernel[len(rows), THREADS](rows, weight, out.view(rows.shape), float(eps))
    return out


@operation((), output_shape=lambda x, positions, frequencies: x)
def rope(
    x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, heads: int | None = None
) -> torch.Tensor:
    """Return `x` with rotary position embeddings. Element i is paired with `i + head_dim / 2`.

    Args:
        x: A tensor of shape `(..., heads, head_dim)`, of float32, float16 or bfloat16.
        positions: Each token's position, in an integer tensor that broadcasts to the `...` axes.
        frequencies: Each pair's angle per position, in a float32 vector of `head_dim / 2`.
        heads: How many of the first heads to rotate, by default all. The others are copied, as
            the values must be if `x` holds queries, keys and values together.

    >>> x = torch.tensor([[[1.0, 0.0]]])
    >>> dp.kernels.rope(x, torch.tensor([1]), torch.tensor([torch.pi / 6])).round(decimals=3)
    tensor([[[0.8660, 0.5000]]])
    """
    check_inputs("rope", FLOATS, matrices=False, x=x)
    check_inputs("rope", [torch.float32], matrices=False, frequencies=frequencies)
    if not isinstance(positions, torch.Tensor) or positions.dtype not in (torch.int32, torch.int64):
        raise TypeError("`positions` must be a tensor of int32 or int64.")
    check_tensor("rope", "positions", positions, grad=False)
    tokens = x.shape[:-2]
    fits = positions.dim() <= len(tokens) and all(
        size in (1, needed)
        for size, needed in zip(positions.shape[::-1], tokens[::-1], strict=False)
    )
    if x.dim() < 2 or frequencies.dim() != 1 or x.shape[-1] != 2 * len(frequencies) or not fits:
        shapes = [tuple(tensor.shape) for tensor in (x, positions, frequencies)]
        raise ValueError(
            f"rope got `x`, `positions` and `frequencies` of shapes {shapes}. They must be "
            "(..., heads, head_dim), (...) and (head_dim / 2,)."
        )
    heads = x.shape[-2] if heads is None else heads
    if not isinstance(heads, int) or not 0 <= heads <= x.shape[-2]:
        raise ValueError(f"`heads` must be from 0 to {x.shape[-2]}, but got {heads!r}.")
    out = x.new_empty(x.shape)
    if x.numel():
        flat = x.reshape(-1, *x.shape[-2:])
        launch = rope_kernel[
            (len(flat), blocks_for(x.shape[-2] * len(frequencies), THREADS)), THREADS
        ]
        launch(flat, positions.expand(tokens).reshape(-1), frequencies, out.view(flat.shape), heads)
    return out


@operation((), output_shape=lambda gate_up: (*gate_up[:-1], gate_up[-1] // 2))
def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """Return `silu(gate) * up`, where those are the two halves of the last axis.

    Args:
        gate_up: A tensor of float32, float16 or bfloat16. The arithmetic is in float32.

    >>> dp.kernels.swiglu(torch.tensor([0.0, 100.0, 5.0, 2.0])).tolist()
    [0.0, 200.0]
    """
    check_inputs("swiglu", FLOATS, matrices=False, gate_up=gate_up)
    if not gate_up.dim() or gate_up.shape[-1] % 2:
        raise ValueError(
            f"swiglu needs a last axis of even length, but got shape {tuple(gate_up.shape)}."
        )
    size = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], size)
    if out.numel():
        rows = gate_up.reshape(-1, 2 * size)
        swiglu_kernel[(len(rows), blocks_for(size, THREADS)), THREADS](rows, out.view(-1, size))
    return out
