"""Chapter 15: that its model and kernels are the package's, and its int4 GEMV at other sizes."""

import inspect

import pytest
import torch
from cells import code_of, definitions_only, functions_in, run_as_cell
from gpus import skip_unless_supported

from d2l_parallel.course.models import llama
from d2l_parallel.course.paths import chapters
from d2l_parallel.course.prerequisites import needs_of
from d2l_parallel.kernels.ops import llama as fused

SOURCE = "\n".join(code_of(chapters()[15]))


@pytest.fixture(scope="module")
def chapter():
    cells = [cell for cell in code_of(chapters()[15]) if "hf_hub_download" not in cell]
    cells = [cell for cell in cells if "tokenizer" not in cell]
    return run_as_cell(definitions_only("\n".join(cells), "= cuda.jit"), {})


def test_chapter_shows_the_whole_model_and_the_packages_kernels(chapter):
    kernels = functions_in(inspect.getsource(fused))
    shipped = {
        name: code for name, code in kernels.items() if name.endswith(("_kernel", "_columns"))
    }
    shipped |= functions_in(inspect.getsource(llama).replace("    frequency_bits: Tensor\n", ""))
    assert len(shipped) == 12 and shipped.items() <= functions_in(SOURCE).items()
    assert (chapter["THREADS"], chapter["LOADS"]) == (fused.THREADS, fused.LOADS)


@pytest.mark.parametrize("number", [15, 16])
def test_tests_download_what_the_chapter_does(number):
    path = chapters()[number]
    model = needs_of(path)["model"]
    [cell] = [cell for cell in code_of(path) if "hf_hub_download" in cell]
    assert all(f'"{text}"' in cell for text in [model["name"], model["revision"], *model["files"]])


@pytest.mark.parametrize("shape", [(16, 128), (32, 4736)])
def test_int4_gemv_equals_torch_on_the_rounded_weights(chapter, device, shape):
    skip_unless_supported(None, torch.bfloat16, device)
    weight = torch.randint(-7, 8, shape, device=device).float()
    weight[:, ::64] = 7  # so that no weight is rounded
    weight *= 2.0 ** torch.randint(-2, 2, (shape[0], shape[1] // 64, 1)).expand(-1, -1, 64).flatten(
        1
    ).to(device)
    x = torch.randint(-3, 4, shape[1:], device=device).bfloat16()
    got = chapter["int4_gemv"](*chapter["pack_int4"](weight), x)
    assert got.equal((weight @ x.float()).bfloat16())


def test_int4_gemv_compiles_with_one_conversion_for_two_weights(chapter, to_ptx):
    x = torch.zeros(128).bfloat16()
    compiled = chapter["int4_gemv_kernel"].compile(*chapter["pack_int4"](torch.ones(16, 128)), x, x)
    assert compiled.spilled_bytes == 0 and ".f64" not in compiled.ptx
    assert compiled.ptx.count("983055") == 4 * 32  # 0x000F000F, for 64 weights in each of 4 chunks
