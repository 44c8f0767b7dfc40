"""Chapters 9 and 10: that their kernels are the package's, and what their recordings must show."""

import functools
import inspect
import re

import pytest
import torch
from cells import code_of, definitions_only, functions_in, run_as_cell
from recorded import result, runs

import d2l_parallel as dp
from d2l_parallel.course.paths import chapters
from d2l_parallel.kernels import tiles
from d2l_parallel.kernels.ops import attention_flash, linear

SOURCES = {number: "\n".join(code_of(chapters()[number])) for number in (9, 10)}
# These only check arguments and choose a launch, and so are not taught.
PLUMBING = {"check_halves", "on_hopper", "aligned", "choose_tiles", "linear"}
PLUMBING |= {"launch_one_warp", "launch_shared_tiles", "launch_multistage"}


@functools.cache
def definitions_of(number):
    return run_as_cell(definitions_only(SOURCES[number], also="cuda.jit"), {})


@pytest.mark.parametrize("module", [tiles, linear, attention_flash])
def test_chapters_teach_the_packages_own_code(module):
    shipped = functions_in(inspect.getsource(module))
    taught = functions_in(SOURCES[10]) | functions_in(SOURCES[9])
    names = shipped.keys() - PLUMBING
    assert names >= set(getattr(module, "__all__", []))
    for name in names:
        assert taught[name] == shipped[name]


@pytest.mark.parametrize(
    ("number", "module", "names"),
    [
        (9, linear, ["BLOCK_N", "BLOCK_K", "GROUP_M"]),
        (10, attention_flash, ["WARPS", "THREADS", "LOG2_E", "LOWEST"]),
    ],
)
def test_chapter_has_the_packages_constants(number, module, names):
    for name in names:
        assert definitions_of(number)[name] == getattr(module, name)


def test_chapter_10_imports_the_tile_functions_and_does_not_repeat_them():
    used = definitions_of(10).keys() & set(tiles.__all__) & definitions_of(9).keys()
    assert used and all(definitions_of(10)[name] is getattr(tiles, name) for name in used)


def test_double_buffering_is_correct_when_a_stage_is_used_again(device):
    chapter = definitions_of(9)
    x = chapter["small_integers"](70, 192, device)
    weight = chapter["small_integers"](8, 192, device)
    got = chapter["double_buffered_matmul"](128)(x, weight)
    assert torch.equal(got, (x.float() @ weight.float().T).half())


def test_a_gpu_has_the_same_fragment_layout_as_the_interpreter():
    assert runs("real_mma")[0].printed == "The matmul is correct: True\n"


def test_one_warp_loses_even_to_float32():
    c = result("first_tensor_cores")
    assert c.verdict("one warp") == "slower"


def test_each_version_is_faster_than_the_last():
    versions = result("tensor_core_versions")
    times = [result("first_tensor_cores")["one warp"].median]
    times += [versions[name].median for name in ("shared tiles", "ldmatrix", "stages")]
    assert all(before > 1.2 * after for before, after in zip(times, times[1:], strict=False))
    assert versions["double buffering"].median < versions["ldmatrix"].median


def test_the_instruction_itself_is_the_upper_limit():
    c = result("mma_limit")
    assert 0.75 < c["only mma"].median / c["stages"].median < 1
    if re.search("H100|H200", c.machine["device"]):
        assert c.verdict("only mma") == "slower"


def test_plain_attention_takes_memory_quadratic_in_the_sequence_length():
    peaks, _ = result("attention_memory")
    growth = {name: sizes[-1] / sizes[-2] for name, sizes in peaks.items()}
    assert growth == pytest.approx({"plain": 4, "fused": 2}, rel=0.05)
    assert peaks["plain"][-1] == pytest.approx(2 * 16 * 8192**2 * 2, rel=0.02)  # S and P


def test_attention_needs_both_fusion_and_tensor_cores():
    simple = result("simple_attention")
    full = result("flash_comparison")
    causal = result("flash_comparison", 1)
    assert simple.verdict("key by key") == "slower"
    assert result("flash_against_plain").speedup("ours").low > 2
    assert simple["plain"].median > 3 * full["ours"].median
    assert all(0.8 < c.speedup("ours").value < 1.3 for c in (full, causal))
    assert 0.5 < causal["ours"].median / full["ours"].median < 0.65


def test_decoding_gains_from_a_graph_and_from_fewer_kernels():
    timed, fused = result("decoding"), result("fused_decoding")["fused, graph"]
    assert "The same logits: True" in runs("fused_decoding")[0].printed
    assert timed.speedup("graph").low > 3 and timed["graph"].median > 1.4 * fused.median
    assert fused.median / 128 > 2 * 124_373_760 / result("read_rate")


def test_batching_is_nearly_free_until_the_caches_outweigh_the_parameters():
    one, _, sixteen, _, many, most = (row["median"] for row in result("batched_decoding").rows())
    assert sixteen < 1.5 * one and most > 2.5 * many


@pytest.fixture(scope="module")
def generation():
    return definitions_of(10)


def test_generation_matches_the_model_with_no_cache(generation, device):
    model = dp.course.gpt(2, 16, 2, 30, context=128).to(device, torch.float64).requires_grad_(False)
    for weight in model.blocks.parameters():
        weight.normal_()  # or it would only repeat its input
    tokens = generation["make_generate"](model, 2, graph=True)()
    assert len(tokens.unique()) > 1
    assert torch.equal(tokens[:, 1:], model(tokens[:, :-1]).argmax(-1))


@pytest.mark.parametrize("position", [0, 130])
def test_decode_attention_with_idle_groups_and_several_rounds(generation, position, device):
    qkv, kv = (torch.randn(s, device=device).half() for s in [(1, 192), (1, 140, 128)])
    out, end = qkv.new_empty(1, 64), torch.tensor([position], device=device)
    generation["decode_attention"][1, 256](qkv, kv, end, out)
    assert torch.equal(kv[0, position], qkv[0, 64:])
    assert generation["matches_torch"](out, qkv[:, :64], *kv[0, : position + 1].chunk(2, -1), False)
