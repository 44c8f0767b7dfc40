"""Our interpreter, with its checks on, against numba's simulator. Needs no GPU."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numba import cuda, float32
from tables import print_table

import d2l_parallel as dp
from d2l_parallel.text import duration

TILE = 16


def add(a: Any, b: Any, out: Any) -> None:
    col, row = cuda.grid(2)
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = a[row, col] + b[row, col]


def tiled_matmul(a: Any, b: Any, out: Any) -> None:
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    col, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x] = a[row, start + x]
        right[y, x] = b[start + y, col]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    out[row, col] = total


CASES = [(add, 64, torch.add), (tiled_matmul, 32, torch.mm), (tiled_matmul, 64, torch.mm)]


def medians(wrap: Callable, convert: Callable) -> list[float]:
    times = []
    for fn, size, reference in CASES:
        a, b, out = (torch.rand(size, size) for _ in range(3))
        launch = wrap(fn)[(size // TILE, size // TILE), (TILE, TILE)]
        times.append(dp.measure(partial(launch, *map(convert, (a, b, out))), repeats=3).median)
        torch.testing.assert_close(out, reference(a, b))  # type: ignore[operator]
    return times


def main() -> None:
    if os.environ.get("NUMBA_ENABLE_CUDASIM"):  # the simulator takes over its whole process
        print(medians(cuda.jit, torch.Tensor.numpy))
        return
    env = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    theirs = json.loads(subprocess.check_output([sys.executable, __file__], env=env))
    ours = medians(dp.kernel, lambda tensor: tensor)
    rows = [
        [f"`{fn.__name__}`, {size} × {size}", duration(slow), duration(fast), f"{slow / fast:.1f}×"]
        for (fn, size, _), slow, fast in zip(CASES, theirs, ours, strict=True)
    ]
    print_table(["Kernel", "Numba's simulator", "Interpreter", "Speed-up"], rows)


if __name__ == "__main__":
    main()
