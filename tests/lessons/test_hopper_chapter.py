"""Chapter 13: that its kernels are the package's, and that its invited mistakes do as it says."""

import inspect
import re

import nbformat
import pytest
import torch
from cells import code_of, definitions_only, functions_in, run_as_cell
from sass import exponentials_during_a_wgmma, sass_of

import d2l_parallel as dp
from d2l_parallel.course.paths import chapters
from d2l_parallel.kernels.ops import linear_hopper
from d2l_parallel.launch import compiler

CHAPTER = chapters()[13]
SOURCE = "\n".join(code_of(CHAPTER))
MADE = r"= (cuda\.jit|make_multiply|launcher)\("
needs_compiler = pytest.mark.skipif(not compiler.has_compiler(), reason="needs numba-cuda")


def definitions(old="", new=""):
    assert old in SOURCE
    return run_as_cell(definitions_only(SOURCE.replace(old, new), MADE), {})


@pytest.fixture(scope="module")
def chapter():
    return definitions()


def test_chapter_teaches_the_packages_own_code(chapter):
    shipped = functions_in(inspect.getsource(linear_hopper))
    del shipped["launch_persistent"]
    assert shipped.items() <= functions_in(SOURCE).items()
    for name in ("THREADS", "BLOCK_M", "BLOCK_K", "GROUP_M", "RING_ROWS", "SMEM_ROWS"):
        assert chapter[name] == getattr(linear_hopper, name)


@pytest.mark.parametrize(
    ("old", "new", "matmul", "k", "kind"),
    [
        ("stage, k_tile // 2 % 2)", "stage, 0)", "tma", 136, "deadlock"),
        (
            "0:\n            release(empty, k_tile - 1)",
            "-1: release(empty, k_tile)",
            "ring",
            392,
            "race",
        ),
        ("empty, CONSUMERS)", "empty, CONSUMERS + 1)", "specialised", 392, "deadlock"),
        ("release(empty, k_tile - 1)", "pass", "specialised", 392, "deadlock"),
        ("parity ^ 1", "parity", "specialised", 392, "deadlock"),
    ],
)
def test_invited_mistake_is_reported(old, new, matmul, k, kind):
    edited = definitions(old, new)
    with pytest.raises(dp.KernelHazard) as raised:
        edited["is_correct"](edited[f"{matmul}_matmul"], k=k)
    assert raised.value.hazards[0].kind == kind


def test_one_turn_of_the_ring_misses_a_forgotten_release():
    edited = definitions("release(empty, k_tile - 1)", "pass")
    assert edited["is_correct"](edited["specialised_matmul"], k=256)


@pytest.mark.dev
@needs_compiler
@pytest.mark.parametrize("name", ["with_wgmma", "with_tma", "with_ring", "specialised", 0, 1])
def test_kernel_assembles_with_no_spill_or_serialized_wgmma(chapter, link_logs, name):
    x = torch.empty(8, 64).half()
    if name in chapter:
        compiled = chapter[name].compile(x, x, x)
    else:
        compiled = chapter["make_attention"](name).compile(x, x, x, x, 2)
    assert compiled.spilled_bytes == 0
    assert not re.search(r"wgmma\.|setmaxnreg", link_logs[0])  # each is named in its warnings


def test_assembler_leaves_the_softmax_overlapping_a_wgmma(chapter, to_ptx, tmp_path):
    x = torch.empty(8, 64).half()
    sass = sass_of(chapter["make_attention"](1), [x, x, x, x, 2], tmp_path)
    assert exponentials_during_a_wgmma(sass) > 40  # most of a thread's 64


@pytest.mark.dev
@needs_compiler
def test_cpp_kernel_compiles_to_the_same_instructions(chapter):
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    text = "".join(cell.source for cell in nbformat.read(CHAPTER, as_version=4).cells)
    source = re.search(r"(?s)```cpp\n(.*?)```", text)[1]
    # cuda.h needs the host's C library, which the runtime compiler lacks.
    source = source.replace("#include <cuda.h>", "struct alignas(64) CUtensorMap { char b[128]; };")
    headers = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    options = [b"-arch=compute_90", *(f"-I{folder}".encode() for folder in headers)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"copy_tile.cu", 0, [], [])
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    theirs = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, theirs)
    x = torch.empty(8, 64).half()
    ours = chapter["copy_tile"].compile(x, x, 8192).ptx
    kinds = r"mbarrier\.(?:init|arrive|try_wait)|fence\.proxy|cp\.async\.bulk\.\w+"
    assert re.findall(kinds, theirs.decode()) == re.findall(kinds, ours) != []
