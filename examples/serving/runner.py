"""Running one step's tokens through the model, on a paged KV cache."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import d2l_parallel as dp

from .blocks import BLOCK, Request


class Piece(NamedTuple):
    """One request's part of a step."""

    request: Request
    tokens: list  # those that follow the ones in the cache
    outputs: int  # how many of the last of them need a next token


class Pending(NamedTuple):
    """Stands for a token that the step before has chosen, but that is still on the GPU."""

    row: int


def flatten(pieces: list[Piece], width: int) -> dict[str, Any]:
    """Describe a step as arrays. Each request has a row of `tables`, of that width."""
    batch: dict[str, Any] = defaultdict(list)
    tables = np.zeros((len(pieces), width), np.int32)
    for owner, (request, tokens, outputs) in enumerate(pieces):
        tables[owner, : len(request.blocks)] = request.blocks
        positions = range(request.computed, request.computed + len(tokens))
        batch["tokens"] += tokens
        batch["positions"] += positions
        batch["slots"] += [request.blocks[p // BLOCK] * BLOCK + p % BLOCK for p in positions]
        batch["owners"] += [owner] * len(tokens)
        batch["wanted"] += range(len(batch["tokens"]) - outputs, len(batch["tokens"]))
    return batch | {"tables": tables}


def gather_and_attend(
    q: Tensor, kv: Tensor, tables: Tensor, owners: Tensor, positions: Tensor
) -> Tensor:
    """Paged attention in plain torch: copy each request's blocks together, and call SDPA."""
    # q: (tokens, heads, head_dim), kv: (slots, 2 * kv_heads, head_dim)
    out = torch.empty_like(q)
    for owner in owners.unique().tolist():
        own = owners == owner
        length = int(positions[own].max()) + 1
        blocks = kv.unflatten(0, (-1, BLOCK))[tables[owner, : (length - 1) // BLOCK + 1]]
        k, v = blocks.flatten(0, 1)[None, :length].transpose(1, 2).chunk(2, 1)
        mask = torch.arange(length, device=q.device) <= positions[own, None]
        queries = q[None, own].transpose(1, 2)
        attended = F.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=True)
        out[own] = attended[0].transpose(0, 1)
    return out


def argmax(logits: Tensor) -> Tensor:
    """Take two stages, since torch would give the whole of a single row to one block of threads."""
    size = math.gcd(logits.shape[1], 256)
    largest, places = logits.unflatten(1, (-1, size)).max(2)
    group = largest.argmax(1, keepdim=True)
    return places.gather(1, group).add(group, alpha=size).flatten()


def forward(
    model: Any,
    ops: Any,
    cache: Tensor,
    temperature: float,
    *,
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    owners: Tensor,
    wanted: Tensor,
    tables: Tensor,
) -> Tensor:
    """Store the tokens' keys and values, and return the next token for each that is wanted."""
    c = model.config
    x = model.embedding(tokens)  # (tokens, hidden_size)
    for block, kv in zip(model.blocks, cache, strict=True):
        qkv = block.qkv(ops.rms_norm(x, block.norm1, c.eps)).unflatten(1, (-1, c.head_dim))
        qkv = ops.rope(qkv, positions, model.frequencies, c.heads + c.kv_heads)
        kv.index_copy_(0, slots, qkv[:, c.heads :])
        attended = ops.attend(qkv[:, : c.heads], kv, tables, owners, positions)
        x.addmm_(attended.flatten(1), block.out.weight.T)  # the matmul adds the residual
        hidden = ops.swiglu(block.gate_up(ops.rms_norm(x, block.norm2, c.eps)))
        x.addmm_(hidden, block.down.weight.T)
    logits = model.head(ops.rms_norm(x[wanted], model.norm, c.eps))
    if temperature:  # the argmax with this noise is a sample from the softmax
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        logits = logits.float() / temperature - noise
    return argmax(logits)


class Runner:
    """Owns the cache, and runs steps on it."""

    def __init__(self, model: Any, blocks: int, max_len: int, temperature: float = 0) -> None:
        c = model.config
        self.max_len = min(max_len, c.max_len, blocks * BLOCK)
        self.width = (self.max_len - 1) // BLOCK + 1  # of a block table
        self.blocks = blocks
        self.vocab_size = c.vocab_size
        slots = (blocks + 1) * BLOCK  # one spare block, for padding to write to
        self.cache = model.norm.new_zeros(c.layers, slots, 2 * c.kv_heads, c.head_dim)
        self.ops = SimpleNamespace(**vars(model.ops), attend=gather_and_attend)
        self.forward: Callable = partial(forward, model, self.ops, self.cache, temperature)

    def start(self, pieces: list[Piece]) -> Callable[[], list[int]]:
        """Start a step. Return a function that waits for its tokens."""
        batch = flatten(pieces, self.width)
        return self.forward(**{name: self.upload(batch[name]) for name in batch}).tolist

    def upload(self, values: Any) -> Tensor:
        tensor = torch.from_numpy(np.asarray(values, getattr(values, "dtype", np.int64)))
        if self.cache.is_cuda:
            return tensor.pin_memory().to(self.cache.device, non_blocking=True)
        return tensor.to(self.cache.device)


def padded(values: Any, count: int, filler: int = 0) -> np.ndarray:
    """Return values whose length is `count`, rounded up to a power of two."""
    values = np.asarray(values, getattr(values, "dtype", np.int64))
    result = np.full((2 ** (count - 1).bit_length(), *values.shape[1:]), filler, values.dtype)
    result[: len(values)] = values
    return result


class GraphRunner(Runner):
    """Pads each step to one of a few sizes, and never waits for the GPU until it is asked to."""

    def use_kernels(self, attend: Callable) -> None:
        """Replace torch's operations with our kernels, and replay each size as a CUDA graph."""
        for name in ("rms_norm", "rope", "swiglu"):
            setattr(self.ops, name, getattr(dp.kernels, name))
        self.ops.attend = attend
        self.forward = dp.graphed(self.forward)

    def start(self, pieces: list[Piece]) -> Callable[[], list[int]]:
        batch = flatten(pieces, self.width)
        size, outputs = len(batch["tokens"]), len(batch["wanted"])
        is_pending = [isinstance(token, Pending) for token in batch["tokens"]]
        tokens = [token.row if isinstance(token, Pending) else token for token in batch["tokens"]]
        parts = (tokens, is_pending, batch["positions"], batch["owners"])
        columns = [padded(part, size) for part in parts]
        columns.append(padded(batch["slots"], size, filler=self.blocks * BLOCK))
        ids, pending, positions, owners, slots = self.upload(np.stack(columns))
        if any(is_pending):
            ids = torch.where(pending.bool(), self.chosen[ids * pending], ids)
        rows = max(len(pieces), outputs, min(size, 256))  # so that it seldom adds a second shape
        rest = {name: self.upload(padded(batch[name], rows)) for name in ("wanted", "tables")}
        self.chosen: Tensor = self.forward(
            tokens=ids, positions=positions, slots=slots, owners=owners, **rest
        )
        return self.download(self.chosen[:outputs])

    def download(self, chosen: Tensor) -> Callable[[], list[int]]:
        if not chosen.is_cuda:
            return chosen.tolist
        on_host = chosen.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(chosen.device).record_event()

        def read() -> list[int]:
            copied.synchronize()  # for this step alone, and not for any that was queued after it
            return on_host.tolist()

        return read
