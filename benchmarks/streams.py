"""Priority, the pipeline, serving threads, and pinned memory for one operator."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from tables import print_comparisons, print_table

import d2l_parallel as dp
from d2l_parallel._support.text import duration


def latency(context: dp.ThreadContext, load: Callable, x: torch.Tensor) -> float:
    dp.synchronize()
    with context:
        with torch.cuda.stream(torch.cuda.default_stream()):
            for _ in range(12):
                load()
        start = time.perf_counter()
        for _ in range(10):
            x.add_(1)
        torch.cuda.current_stream().synchronize()
        return time.perf_counter() - start


def priority() -> None:
    large, square, x = (torch.rand(s, device=dp.gpu()) for s in [2**28, (4096, 4096), 8])  # type: ignore[call-overload]
    contexts = [dp.ThreadContext("normal"), dp.ThreadContext("high")]
    rows = []
    for name, load in [
        ("`sin_` of 1 GiB", large.sin_),
        ("`mm` at 4096", partial(square.mm, square)),
    ]:
        rounds = [[latency(context, load, x) for context in contexts] for _ in range(21)]
        normal, high = map(dp.Measurement, zip(*rounds[1:], strict=True))
        cells = [f"{duration(m.median)} ({duration(max(m.samples))})" for m in (normal, high)]
        rows.append([name, *cells, f"{normal.median / high.median:.1f}×"])
    heading = ["Background load", "Normal priority: median (worst)", "High priority", "Ratio"]
    print_table(heading, rows)


def used(results: Iterable[torch.Tensor]) -> list[float]:
    return [result[0, 0].item() for result in results]


def pipeline() -> None:
    ordinary = list(torch.rand(16, 2048, 4096))  # 32 MiB each
    pinned = [batch.pin_memory() for batch in ordinary]
    x = pinned[0].cuda()
    out = torch.empty_like(pinned[0], pin_memory=True)
    upload = dp.measure(partial(x.copy_, pinned[0]), budget=0.05).median
    weights = torch.rand(4096, 2048, device=dp.gpu())
    width = 64 * round(32 * upload / dp.measure(partial(x.mm, weights), budget=0.05).median)
    weights = torch.rand(4096, width, device=dp.gpu()) / 4096

    def fn(x: torch.Tensor) -> torch.Tensor:
        return x + (x @ weights)[:, :1]

    def in_series(batch: torch.Tensor) -> torch.Tensor:
        return out.copy_(fn(batch.cuda(non_blocking=True)))

    up = torch.cuda.Stream()
    down = torch.cuda.Stream()
    y = x.clone()

    def copies_alone() -> None:
        for batch in pinned:
            with up:
                x.copy_(batch, non_blocking=True)
            with down:
                out.copy_(y, non_blocking=True)

    stages = [partial(x.copy_, pinned[0]), partial(fn, x), partial(out.copy_, y)]
    times = [duration(dp.measure(stage, budget=0.05).median) for stage in stages]
    print_table(["Upload of one batch", "Compute", "Download"], [times])

    def series() -> list[float]:
        return used(map(in_series, pinned))

    usual = {"a": lambda: used(fn(b.cuda()).cpu() for b in ordinary)}
    pairs: dict[str, dict[str, Any]] = {
        "Pinned batches: in series, `pipeline`": {
            "a": series,
            "b": lambda: used(dp.pipeline(fn, pinned)),
        },
        "Pageable batches: `fn(x.cuda()).cpu()`, `pipeline`": usual
        | {"b": lambda: used(dp.pipeline(fn, ordinary))},
    }
    results = {name: dp.compare(pair, repeats=9) for name, pair in pairs.items()}
    limit = dp.compare({"a": series, "b": copies_alone}, repeats=9, check=False)
    print_comparisons(results | {"Upper bound: in series, the two copies alone": limit})


def serving() -> None:
    model = dp.course.resnet50().to(dp.gpu()).eval().requires_grad_(False)
    image = torch.rand(1, 3, 224, 224, device=dp.gpu())
    lanes: dict[str, list] = {"a": [nullcontext()] * 4, "b": [dp.ThreadContext() for _ in range(4)]}

    waits: dict[str, Callable] = {
        "no wait": lambda answer: None,
        "an event": lambda answer: torch.cuda.current_stream().record_event().synchronize(),
        "`.cpu()`": torch.Tensor.cpu,
    }

    def serve(fn: Callable, requests: int, wait: Callable, context: Any) -> torch.Tensor:
        with context:
            for _ in range(requests):
                wait(answer := fn(image))
        return answer

    results = {}
    with ThreadPoolExecutor(4) as pool:

        def everyone(work: Callable, contexts: list) -> list:
            return list(pool.map(work, contexts))

        fast = dp.graphed(model)
        cases: list[tuple] = [("eager", model, 4, "an event")]
        for name, fn, requests, wait in cases + [("graphs", fast, 40, wait) for wait in waits]:
            work = partial(serve, fn, requests, waits[wait])
            jobs = {lane: partial(everyone, work, contexts) for lane, contexts in lanes.items()}
            label = f"{4 * requests} requests, {name}, {wait}: one stream, a stream each"
            results[label] = dp.compare(jobs, repeats=9)
        # The same streams with nothing watching them, and bare replays with nothing checked.
        work = partial(serve, fast, 40, torch.Tensor.cpu)
        streams = [torch.cuda.stream(context.stream) for context in lanes["b"]]
        ours = partial(everyone, work, lanes["b"])
        peers: dict[str, Callable] = {"plain streams": partial(everyone, work, streams)}
        replays = [bare_replay(model, image) for _ in streams]

        def serve_bare(replay: Callable, stream: Any) -> torch.Tensor:
            return serve(replay, 40, torch.Tensor.cpu, stream)

        peers["bare replays"] = lambda: list(pool.map(serve_bare, replays, streams))
        for name, peer in peers.items():
            label = f"160 requests, graphs, `.cpu()`: {name}, `ThreadContext` and `graphed`"
            results[label] = dp.compare({"a": peer, "b": ours}, repeats=15)
    print_comparisons(results)


def bare_replay(model: torch.nn.Module, image: torch.Tensor) -> Callable:
    graph = torch.cuda.CUDAGraph()
    buffer = image.clone()
    model(buffer)  # cuDNN sets itself up for each thread, which it cannot do during a capture
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        answer = model(buffer)

    def replay(image: torch.Tensor) -> torch.Tensor:
        buffer.copy_(image)
        graph.replay()
        return answer.clone()

    return replay


@dp.kernel
def nothing(x: Any) -> None:
    pass


def context_cost() -> None:
    x = torch.ones(8, device=dp.gpu())
    context = dp.ThreadContext()
    calls = 1000
    fast = dp.graphed(torch.neg)
    uses = {"`x + x`": lambda: x + x, "`@dp.kernel`": lambda: nothing[1, 1](x)}
    uses["A graphed call"] = lambda: fast(x)

    def inside(block: Any, use: Callable) -> None:
        with block:
            for _ in range(calls):
                use()

    rows = []
    for name, use in uses.items():
        blocks = {"a": torch.cuda.stream(context.stream), "b": context}
        c = dp.compare(
            {key: partial(inside, b, use) for key, b in blocks.items()}, repeats=15, check=False
        )
        rows.append([name, *(duration(c[key].median / calls) for key in c)])
    print_table(["Host time per call", "In `torch.cuda.stream`", "In `ThreadContext`"], rows)


def pinning() -> None:
    x = torch.randn(6_400_000)
    slow, fast = (
        dp.benchmark_op(torch.abs, x, repeat=30, pinned=p)["speed"] for p in (False, True)
    )
    parts = ["feed", "compute", "fetch", "total"]
    rows = [
        [name, *(f"{speed[p]:.3f}" for p in parts), f"{slow['total'] / speed['total']:.1f}×"]
        for name, speed in [("pageable", slow), ("pinned", fast)]
    ]
    print_table(["Host memory", *(f"{part} (ms)" for part in parts), "Speed-up"], rows)


if __name__ == "__main__":
    for table in (pinning, priority, pipeline, serving, context_cost):
        table()
