"""The two clocks: time on the wall, and time in which a GPU was busy."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .devices import synchronize

# The kernel interpreter counts its launches here, so that a timing of one can carry a warning.
launches: Counter[str] = Counter()


def wall_time(fn: Callable[[], Any], calls: int) -> float:
    """Return the seconds from the first of `calls` calls until all their work is done."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    synchronize()
    return time.perf_counter() - start


def device_time(fn: Callable[[], Any], calls: int) -> float:
    """Return the seconds in which `calls` calls kept any stream of any GPU busy.

    CUDA events would see one stream only, and would count its idle gaps. The profiler sees
    each kernel and copy on every stream, those that a graph launches included.
    """
    prepare_profiler()
    synchronize()
    profiler = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    with profiler:
        wall_time(fn, calls)
    assert profiler.kineto_results is not None
    work = [
        (event.start_ns(), event.end_ns())
        for event in profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    return sum(end - start for start, end in merged(work)) / 1e9


def prepare_profiler() -> None:
    if torch.autograd._profiler_enabled():
        raise RuntimeError(
            "A profiler is already running, and torch allows one at a time. "
            "Move this call out of the `with profile()` block."
        )
    # Otherwise each start and stop is logged to the notebook as red text.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def merged(intervals: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the same stretches of time in order, with those that touch joined."""
    joined: list[tuple[int, int]] = []
    reach = -math.inf
    for start, end in sorted(intervals):
        if start > reach:
            joined.append((start, end))
        elif end > reach:
            joined[-1] = (joined[-1][0], end)
        reach = joined[-1][1]
    return joined
