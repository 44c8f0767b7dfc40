"""Chapter 16's engine against transformers, and chapters 15 and 16's kernels against their limits.

Usage: python benchmarks/inference.py [PART...], where the parts are: kernels, one, many

It needs transformers. The weights are random, in the shapes of Llama 3.2 1B, and in bfloat16.
"""

import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from chapters import definitions_in
from tables import print_table
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM

import d2l_parallel as dp

Jobs = list[tuple[list[int], int]]  # each request's prompt, and its number of new tokens
REQUESTS = 256
PROMPTS = (32, 512)  # the shortest and the longest
ANSWERS = (16, 256)
ALONE = (128, 256)  # the prompt and the answer of the single sequence
# Of bfloat16 weights in one graph. Even at 4 bits they overflow the L2 cache, and take longer to
# read than the graph takes to launch.
COLD_BYTES = 3e9


def torch_int4(shape: tuple[int, int], copies: int) -> Callable:
    """Return a graph of torch's own int4 kernel, on random weights with groups of 64."""
    rows, cols = shape
    pairs = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, device=dp.gpu())
    weights = [torch._convert_weight_to_int4pack(pairs, 8) for _ in range(copies)]
    scales = torch.rand(copies, cols // 64, rows, 2, device=dp.gpu()).bfloat16().unbind()

    def gemvs(x: torch.Tensor) -> torch.Tensor:
        layers = zip(weights, scales, strict=True)
        return torch.cat([torch._weight_int4pack_mm(x, w, 64, s) for w, s in layers])

    return partial(dp.graphed(gemvs), torch.randn(1, cols, device=dp.gpu()).bfloat16())


def report_int4(chapter: Any) -> None:
    speedups = {}
    for rows, cols in chapter.LLAMA_8B_SHAPES:
        copies = int(COLD_BYTES / (2 * rows * cols))
        variants = chapter.gemv_variants([(rows, cols)], copies)
        variants["torch's int4"] = torch_int4((rows, cols), copies)
        c = dp.compare(variants, check=False, budget=0.2)
        speedups[f"{rows} × {cols}"] = [c.speedup(name).value for name in list(c)[1:]]
    columns = zip(*speedups.values(), strict=True)
    speedups["Geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    table = [[label, *(f"{x:.2f}" for x in row)] for label, row in speedups.items()]
    print_table(["GEMV", "Our int4 against bfloat16", "Torch's int4 against bfloat16"], table)


def report_paged_attention(chapter: Any) -> None:
    rows = []
    for sequences in (64, 4):
        variants, nbytes = chapter.paged_variants(sequences)
        c = dp.compare(variants, check=False, clock="device", budget=0.1)
        shares = [f"{c.speedup(name).value:.2f}" for name in ("no splits", "splits")]
        rows.append([sequences, f"{nbytes / c['splits'].median / 1e9:,.0f}", *shares])
    print_table(["Sequences of 2,048", "GB/s", "Unsplit, of a copy's", "Split, of a copy's"], rows)


def their_model(chapter: Any) -> Any:
    with dp.gpu():
        config = LlamaConfig(**chapter.LLAMA_1B, eos_token_id=None)
        return LlamaForCausalLM(config).bfloat16().eval()


def padded_batch(model: Any, jobs: Jobs, **options: Any) -> None:
    """Every row runs for as long as the longest answer, as it would until the last stop token."""
    width = max(len(prompt) for prompt, _ in jobs)
    rows = [[0] * (width - len(prompt)) + prompt for prompt, _ in jobs]
    tokens = torch.tensor(rows, device=model.device)
    steps = max(count for _, count in jobs)
    options |= {"max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    out = model.generate(tokens, attention_mask=tokens != 0, **options)
    assert out.shape[1] == width + steps


def continuous_batch(manager: Any, jobs: Jobs) -> None:
    for prompt, count in jobs:
        manager.add_request(prompt, max_new_tokens=count)
    results = [manager.get_result(timeout=120) for _ in jobs]
    assert sum(len(r.generated_tokens) for r in results) == sum(count for _, count in jobs)


def our_engine(chapter: Any, jobs: Jobs) -> Callable:
    lengths = [len(prompt) + count for prompt, count in jobs]
    runner = chapter.gpu_runner(sum(n // chapter.BLOCK + 1 for n in lengths), max(lengths))
    run = partial(chapter.run_jobs, chapter.OverlappedEngine, runner, jobs)
    for _ in range(3):  # until every size of step has its graph
        run()
    return run


def report_one(chapter: Any) -> None:
    prompt_len, count = ALONE
    jobs = [(list(range(1, prompt_len + 1)), count)]
    model = their_model(chapter)
    theirs = partial(padded_batch, model, jobs, cache_implementation="static")
    theirs()  # with a static cache, this compiles
    # They are not interleaved, since torch.compile's own graphs can make ours be captured again.
    variants = {"transformers, static cache, compiled": dp.measure(theirs, repeats=7)}
    variants["ours"] = dp.measure(our_engine(chapter, jobs), repeats=7)
    c = dp.compare(variants)
    source = torch.empty(2**30, dtype=torch.uint8, device=dp.gpu())
    bandwidth = 2 * source.nbytes / dp.measure(source.clone, budget=0.1).median
    limit = bandwidth / sum(weight.nbytes for weight in model.parameters())
    rates = {name: count / c[name].median for name in c}
    rows = [[n, f"{rate:,.0f}", c.speedup(n), f"{rate / limit:.0%}"] for n, rate in rates.items()]
    print_table(["One sequence", "Tokens per second", "Speed-up", "Share of the limit"], rows)


def time_once(name: str, run: Callable[[Jobs], None], jobs: Jobs) -> float:
    """Time a run of many seconds, after a warm-up with the same prompts and short answers."""
    run([(prompt, 8) for prompt, _ in jobs])
    with dp.Benchmark(name) as timer:
        run(jobs)
    return timer.seconds


def report_many(chapter: Any) -> None:
    rng = random.Random(0)
    vocabulary = range(1, chapter.LLAMA_1B["vocab_size"])
    jobs = [
        (rng.choices(vocabulary, k=rng.randint(*PROMPTS)), rng.randint(*ANSWERS))
        for _ in range(REQUESTS)
    ]
    seconds = {"ours": dp.measure(our_engine(chapter, jobs), repeats=3).median}
    # cuDNN's attention would build a plan for each new length, which only slows transformers.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = their_model(chapter)
    name = "transformers, one padded batch"
    seconds[name] = time_once(name, partial(padded_batch, model), jobs)
    # No run may find its prompts in a prefix cache. Ours has none here either.
    settings = ContinuousBatchingConfig(allow_block_sharing=False, max_memory_percent=0.3)
    with model.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1), continuous_batching_config=settings
    ) as manager:
        name = "transformers, continuous batching"
        seconds[name] = time_once(name, partial(continuous_batch, manager), jobs)
    tokens = sum(count for _, count in jobs)
    rows = [[n, f"{tokens / s:,.0f}", f"{s / seconds['ours']:.1f}×"] for n, s in seconds.items()]
    print_table([f"{REQUESTS} requests", "New tokens per second", "Ours against it"], rows)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["one", "many", "kernels"]
    with tempfile.TemporaryDirectory() as folder:
        serving = definitions_in("16_serving.ipynb", folder)
        if "one" in parts:
            report_one(serving)
        if "many" in parts:
            report_many(serving)
        if "kernels" in parts:  # last, since the profiler slows later launches
            report_int4(definitions_in("15_a_real_model.ipynb", folder))
            report_paged_attention(serving)
