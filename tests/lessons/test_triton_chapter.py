"""Chapter 14: its kernels at awkward sizes, in Triton's interpreter and through its compiler."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from cells import code_of, definitions_only, run_as_cell

import d2l_parallel as dp
from d2l_parallel.course.fingerprints import fingerprint
from d2l_parallel.course.paths import chapters, course_folder

pytestmark = [pytest.mark.gpu] if dp.num_gpus() else []  # they run wherever the chapter does
triton = pytest.importorskip("triton")
SOURCE = definitions_only("\n".join(code_of(chapters()[14])), r"= autotune|\.register_")
COMPILE = Path(__file__).parents[1] / "compile_triton.py"


@pytest.fixture(scope="module")
def chapter():
    return run_as_cell(SOURCE, {})


@pytest.fixture(params=range(3))
def one_config(request, chapter, monkeypatch):
    """Leave each attention kernel one of its configurations, in turn."""
    for name in ("attention_forward", "attention_dq", "attention_dkdv"):
        monkeypatch.setattr(chapter[name], "configs", [chapter[name].configs[request.param]])


@pytest.mark.parametrize(("seq_len", "causal"), [(1, True), (201, True), (137, False)])
def test_attention_and_its_gradients_match_torch(chapter, one_config, seq_len, causal):
    ours, theirs = (partial(chapter[name], causal=causal) for name in ("attention", "sdpa"))
    assert all(chapter["agree"](ours, theirs, [(2, 1, seq_len, 32)] * 3, torch.float16, 6e-3))


def test_forgetting_delta_spoils_only_dq():
    edited = run_as_cell(SOURCE.replace("d_p - row_delta[:, None]", "d_p"), {})
    agree = edited["agree"](
        edited["attention"], edited["sdpa"], [(1, 1, 9, 16)] * 3, torch.float16, 5e-3
    )
    assert agree == [True, False, True, True]


@pytest.mark.parametrize("shape", [(1, 1), (35, 129)])
def test_rms_norm_and_its_gradients_match_torch(chapter, shape):
    assert all(
        chapter["agree"](
            chapter["RMSNorm"].apply, chapter["torch_rms_norm"], [shape, shape[1:]], atol=1e-4
        )
    )


def test_matmul_over_a_short_group_of_tiles(chapter):
    x, weight = (torch.randint(-3, 4, (rows, 65)).half().to(dp.try_gpu()) for rows in (590, 70))
    assert chapter["matmul"](x, weight).equal((x.float() @ weight.float().T).half())


def compiled_by(source, folder):
    script = folder / "script.py"
    script.write_text(source, encoding="utf-8")
    printed = subprocess.check_output([sys.executable, COMPILE, script], text=True)
    return [line.split()[1:] for line in printed.splitlines() if line.startswith("compiled ")]


@pytest.mark.dev
@pytest.mark.skipif(dp.num_gpus() > 0, reason="the other tests compile them")
def test_every_kernel_and_solution_compiles_for_an_h100(tmp_path):
    solutions = code_of(chapters(course_folder() / "solutions")[14])[1:]
    calls = """
x = torch.ones(64, 64).half()
add_kernel[(1,)](x, x, x, 10, BLOCK=4), softmax(x.float()), matmul(x, x)
agree(RMSNorm.apply, torch_rms_norm, [(19, 100), (100,)])
agree(attention, sdpa, [(1, 2, 150, 64)] * 3, torch.float16)
"""
    source = "\n".join([SOURCE, calls, *solutions])
    compiled = {name: wgmma for name, _, wgmma in compiled_by(source, tmp_path)}
    assert len(compiled) == 12
    assert all(compiled[f"attention_{name}"] == "True" for name in ("forward", "dq", "dkdv"))


KERNEL = """
import torch, triton, triton.language as tl
STEP = tl.constexpr(1)
@triton.jit
def helper(x):
    return x + STEP
@triton.jit
def plain(x, BLOCK: tl.constexpr):
    tl.store(x, helper(tl.load(x)))
tuned = triton.autotune([triton.Config({"BLOCK": 4}, num_warps=2)], [])(plain)
@torch.library.custom_op("fingerprints::operator", mutates_args=["x"])
def operator(x: torch.Tensor) -> None:
    tuned[(1,)](x)
def trial(x):
    operator(x)
"""


def fingerprint_of(source, scheme=3):
    trial = run_as_cell(source, {})["trial"]
    return fingerprint(trial, trial, scheme)


@pytest.mark.parametrize(
    "edit", [("x + STEP", "x - STEP"), ("constexpr(1)", "constexpr(2)"), ("warps=2", "warps=4")]
)
def test_fingerprint_reads_a_triton_kernel_and_released_schemes_do_not_change(edit):
    assert fingerprint_of(KERNEL) != fingerprint_of(KERNEL.replace(*edit))
    assert fingerprint_of(KERNEL, 2) == fingerprint_of(KERNEL.replace(*edit), 2)


def test_fingerprint_is_the_same_compiled_or_interpreted(monkeypatch):
    kinds = {}
    for setting in "01":
        monkeypatch.setenv("TRITON_INTERPRET", setting)
        kinds[type(run_as_cell(KERNEL, {})["plain"])] = fingerprint_of(KERNEL)
    assert len(kinds) == 2 and len(set(kinds.values())) == 1


def test_dp_kernel_says_where_a_triton_function_goes():
    with pytest.raises(TypeError, match="Remove @dp.kernel.*TRITON_INTERPRET=1"):
        dp.kernel(run_as_cell(KERNEL, {})["plain"])
