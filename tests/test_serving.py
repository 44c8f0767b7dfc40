"""The engine of chapter 16 and examples/generate.py: every request gets what it would get alone."""

import json
import math
import random
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import fake_graphs
import pytest
import torch
from cells import code_of, functions_in, require_prerequisites
from gpus import skip_unless_supported
from serving.blocks import BLOCK, Pool, PrefixPool
from serving.paged_attention import make_split_attention, paged_attention
from serving.runner import GraphRunner, Runner, gather_and_attend
from serving.scheduler import Batcher, Engine, OverlappedEngine, SpeculativeEngine
from torch.testing import assert_close

import d2l_parallel as dp
from d2l_parallel.course.paths import chapters

EXAMPLES = Path(__file__).parents[1] / "examples"
# With so few tokens, the answers repeat themselves and stop at all sorts of lengths.
TINY = {
    "vocab_size": 12,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.4,
}
STOP = [0]


@pytest.fixture
def model():
    return dp.course.llama(TINY, dtype=torch.float64)


def alone(model, prompt, max_new, stop=STOP):
    """Return greedy tokens from the plain model, with its own cache."""
    cache, output = {}, []
    while len(output) < max_new and not set(output[-1:]) & set(stop):
        tokens = torch.tensor([output[-1:] or prompt], device=model.norm.device)
        output.append(int(model(tokens, cache)[0, -1].argmax()))
    return output


def workload(rng, count):
    """Return prompts, many with a common beginning, each with its number of new tokens."""
    stems = [[rng.randrange(1, 12) for _ in range(50)] for _ in range(2)]
    for _ in range(count):
        stem = rng.choice(stems)[: rng.choice([0, 16, 32, 33, 50])]
        tail = [rng.randrange(1, 12) for _ in range(rng.choice([0, 0, 1, 9]))]
        yield stem + tail or [5], rng.choice([1, 2, 17, 30])


def require_no_leak(engine):
    assert not any(engine.pool.users) and len(engine.pool.free) == len(engine.pool.users)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("pool", [Pool, PrefixPool])
@pytest.mark.parametrize("kind", [Engine, OverlappedEngine, SpeculativeEngine])
def test_random_workload_with_arrivals_cancellations_and_a_full_cache(model, kind, pool, seed):
    rng = random.Random(seed)
    blocks = [6, 9, 40][seed % 3]
    padding = kind is OverlappedEngine or seed % 2
    runner = (GraphRunner if padding else Runner)(model, blocks, max_len=96)
    runner.cache.fill_(math.nan)
    stop = STOP if seed < 3 else []
    engine = kind(runner, pool(blocks), rng.choice([2, 8]), rng.choice([3, 20, 500]), stop)
    arriving, requests, cancelled = list(workload(rng, 10)), {}, set()
    while arriving or engine.running or engine.waiting:
        if arriving and (rng.random() < 0.5 or not (engine.running or engine.waiting)):
            job = arriving.pop()
            requests[engine.submit(*job)] = job
        pieces = engine.step()
        assert sum(len(piece.tokens) for piece in pieces) <= engine.budget
        assert len(engine.running) <= engine.max_requests
        held = [block for request in requests for block in request.blocks]
        assert engine.pool.users == [held.count(block) for block in range(blocks)]
        if rng.random() < 0.03:
            cancelled.add(victim := rng.choice(list(requests)))
            engine.finish(victim)
    for request, job in requests.items():
        want = alone(model, *job, stop)
        assert request.output == (want[: len(request.output)] if request in cancelled else want)
    require_no_leak(engine)


@pytest.mark.parametrize("kind", [Engine, OverlappedEngine, SpeculativeEngine])
@pytest.mark.parametrize("pool", [Pool, PrefixPool])
def test_full_cache_stops_the_batcher_and_makes_an_engine_preempt(model, kind, pool):
    jobs = [([n + 1] * 15, 33) for n in range(3)]
    batcher = Batcher(Runner(model, 4, 64), pool(4))
    engine = kind(GraphRunner(model, 4, 64), pool(4))
    requests = [(batcher.submit(*job), engine.submit(*job))[1] for job in jobs]
    with pytest.raises(MemoryError):
        list(batcher.steps())
    assert any(request.output for _ in engine.steps() for request in engine.waiting)
    list(engine.steps())
    assert [request.output for request in requests] == [alone(model, *job, []) for job in jobs]
    require_no_leak(engine)


def test_equal_block_after_a_different_beginning_is_not_shared(model):
    engine = Engine(Runner(model, 20, 64), PrefixPool(20))
    first_pieces = []
    for beginning in (1, 2, 1):
        engine.submit([beginning] * BLOCK + [3] * (BLOCK + 1), 1)
        [[piece]] = engine.steps()
        first_pieces.append(len(piece.tokens))
    assert first_pieces == [33, 33, 1]


def test_long_prompt_is_shared_while_it_is_still_being_computed(model):
    engine = Engine(Runner(model, 20, 99), PrefixPool(20), budget=2 * BLOCK)
    engine.submit([1, 2, 3] * 30, 1)
    engine.step()
    assert len(engine.pool.by_digest) == 2


def test_overlap_runs_no_token_past_a_known_limit(model):
    engine = OverlappedEngine(GraphRunner(model, 2, 32), Pool(2))
    engine.submit([1, 2], 4)
    assert [len(pieces) for pieces in engine.steps()] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("kind", [OverlappedEngine, SpeculativeEngine])
def test_varying_load_has_few_enough_shapes_for_graphed_to_keep(model, kind):
    shapes = set()

    def forward(tokens, wanted, tables, **_):
        shapes.add((len(tokens), len(wanted), len(tables)))
        return torch.ones_like(wanted)

    runner = GraphRunner(model, 4000, 1200)
    runner.forward = forward
    engine, rng = kind(runner, Pool(4000)), random.Random(0)
    for burst in [1, 3, 10, 40, 300] * 4:
        for _ in range(burst):
            engine.submit([1] * rng.choice([1, 5, 40, 300]), rng.randint(1, 20))
        list(engine.steps())
    assert 10 < len(shapes) <= 32


def test_speculation_saves_steps(model):
    engine = SpeculativeEngine(Runner(model, 20, 200), Pool(20))
    engine.submit([1, 2, 3], 150)
    assert len(list(engine.steps())) == 150 - engine.accepted
    assert 0 < engine.accepted < engine.drafted


@pytest.mark.parametrize(
    ("prompt", "max_new", "says"),
    [
        ([1] * 30, 3, "do not fit in this engine's 32"),
        ([], 1, "needs a prompt"),
        ([12], 1, "vocab"),
    ],
)
def test_bad_request_is_refused_and_disturbs_no_other(model, prompt, max_new, says):
    engine = Engine(Runner(model, 2, max_len=99), Pool(2))
    good = engine.submit([1] * 30, 2)
    with pytest.raises(ValueError, match=says):
        engine.submit(prompt, max_new)
    list(engine.steps())
    assert good.output == alone(model, [1] * 30, 2, [])


def test_temperature_samples_from_the_softmax(model):
    engine = Engine(Runner(model, 2000, 16, temperature=2), Pool(2000), max_requests=500)
    requests = [engine.submit([3], 1) for _ in range(2000)]
    list(engine.steps())
    counts = torch.tensor([request.output[0] for request in requests]).bincount(minlength=12)
    want = (model(torch.tensor([[3]]))[0, 0] / 2).softmax(0)
    assert_close(counts.double() / 2000, want, atol=0.035, rtol=0)


def require_near_ties(model, requests, tolerance):
    """Each token must be the best, or nearly, by the plain model in float64 on the same tokens."""
    model = model.double()
    for request in requests:
        tokens = torch.tensor([request.tokens], device=model.norm.device)
        logits = model(tokens)[0, request.prompt_len - 1 : -1]
        chosen = logits.gather(1, tokens[0, request.prompt_len :, None])[:, 0]
        assert (logits.amax(1) - chosen).max() <= tolerance * logits.std()


def attend_without_syncs(q, kv, tables, owners, positions):
    k, v = kv.unflatten(0, (-1, BLOCK))[tables[owners]].flatten(1, 2).transpose(1, 2).chunk(2, 1)
    mask = torch.arange(k.shape[2]) <= positions[:, None, None, None]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(q[:, :, None], k, v, mask, enable_gqa=True)[:, :, 0]


def test_float32_steps_replay_as_emulated_graphs(monkeypatch):
    fake_graphs.install(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Mock())
    replays = []
    replay = fake_graphs.Graph.replay
    monkeypatch.setattr(fake_graphs.Graph, "replay", lambda g: replays.append(replay(g)))
    model = dp.course.llama(TINY)
    runner = GraphRunner(model, 12, 96)
    runner.ops.attend = attend_without_syncs
    runner.forward = dp.graphed(runner.forward)
    engine = OverlappedEngine(runner, PrefixPool(12), max_requests=4, budget=32)
    requests = [engine.submit(*job) for job in workload(random.Random(0), 12)]
    steps = len(list(engine.steps()))
    assert len(replays) > steps / 2
    require_near_ties(model, requests, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [OverlappedEngine, SpeculativeEngine])
def test_kernels_and_graphs_choose_the_best_tokens_or_nearly(kind):
    sizes = TINY | {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.1}
    model = dp.course.llama(sizes, dtype=torch.float16, device="cuda")
    runner = GraphRunner(model, 14, 96)
    runner.use_kernels(paged_attention)
    engine = kind(runner, PrefixPool(14), max_requests=8, budget=32)
    requests = [engine.submit(*job) for job in workload(random.Random(0), 40)]
    list(engine.steps())
    require_near_ties(model, requests, 0.03)
    require_no_leak(engine)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "splits"),
    [(6, 2, 64, torch.float16, 2), (8, 1, 128, torch.bfloat16, 1), (1, 1, 64, torch.float16, 7)],
)
def test_kernel_matches_torch_and_ignores_stale_slots(
    device, heads, kv_heads, head_dim, dtype, splits
):
    skip_unless_supported(None, dtype, device)
    tables = torch.tensor([[7, 2, 5, 0, 3], [4, 1, 0, 0, 0]], dtype=torch.int32, device=device)
    owners, positions = torch.tensor([[0, 0, 1, 1], [69, 70, 0, 16]], device=device)
    kv = torch.randn(8 * BLOCK, 2 * kv_heads, head_dim, device=device).to(dtype)
    kv[3 * BLOCK + 7 : 4 * BLOCK] = kv[BLOCK + 1 : 2 * BLOCK] = math.nan
    q = torch.randn(4, heads + 1, head_dim, device=device).to(dtype)[:, :heads]
    want = gather_and_attend(q.double(), kv.double(), tables, owners, positions)
    got = paged_attention(q, kv, tables, owners, positions, splits)
    assert_close(got.double(), want, atol=3 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_kernel_compiles_into_registers_and_float32(to_ptx, head_dim):
    q, indices = torch.zeros(2, 3, head_dim).bfloat16(), torch.zeros(2).long()
    arguments = q[:, :2], q, indices[None].int(), indices, indices, q[None].float()
    compiled = make_split_attention(head_dim).compile(*arguments)
    assert make_split_attention(head_dim)._written == {5}  # or a graph could not take views
    assert compiled.spilled_bytes == 0 and ".f64" not in compiled.ptx


@pytest.mark.parametrize("name", ["blocks", "runner", "scheduler", "paged_attention"])
def test_example_has_the_chapters_code(name):
    shipped = functions_in((EXAMPLES / f"serving/{name}.py").read_text(encoding="utf-8"))
    assert shipped and shipped.items() <= functions_in("\n".join(code_of(chapters()[16]))).items()


@pytest.mark.parametrize(("heads", "head_dim"), [(9, 64), (2, 80)])
def test_kernel_refuses_heads_that_it_would_get_wrong(heads, head_dim):
    q, kv = torch.ones(1, heads, head_dim).half(), torch.ones(BLOCK, 2, head_dim).half()
    with pytest.raises(ValueError, match="64 or 128, and groups of up to 8"):
        paged_attention(q, kv, torch.zeros(1, 1).int(), *torch.zeros(2, 1).long())


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none %}{{ tools | tojson }}{% endif %}a {{ messages[0].content }}",
        "{% for m in messages %}a {{ m.content }}{% break %}{% endfor %}",
        "{%- generation %}a {% endgeneration -%} {{ messages[0].content }}",
    ],
)
def test_chat_template_may_use_what_transformers_offers(tmp_path, template):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (tmp_path / "chat_template.jinja").write_text(template)
    encoder_for = runpy.run_path(str(EXAMPLES / "generate.py"))["encoder_for"]
    assert encoder_for(tmp_path, tokenizer, raw=False)("b") == [0, 1]


def generate(*words):
    command = [sys.executable, EXAMPLES / "generate.py", "--device=cpu", *words]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8")


@pytest.mark.slow
def test_command_answers_as_transformers_does():
    require_prerequisites(chapters()[16])
    transformers = pytest.importorskip("transformers")
    questions = ["What is the capital of France?", "Count from 1 to 5."]
    chat = transformers.pipeline(
        "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, device="cpu"
    )
    for flags in ([], ["--speculate", "--cache=64"]):
        printed = generate(*questions, "--max-new=12", *flags).stdout
        for question in questions:
            [result] = chat(
                [{"role": "user", "content": question}], max_new_tokens=12, do_sample=False
            )
            assert f"> {question}\n{result['generated_text'][-1]['content']}\n" in printed


@pytest.mark.slow
def test_command_names_what_it_cannot_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "gemma"}))
    result = generate("Hello", "--model", tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "model_type='gemma'" in result.stderr
    assert "torch cannot use 'gpu' here" in generate("Hello", "--device=gpu").stderr
