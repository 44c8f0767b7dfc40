"""Every kernel that a chapter defines must compile, and not only pass the interpreter."""

import ast
import inspect
import re
from unittest.mock import Mock

import pytest
import torch
from cells import code_of, definitions_only, require_prerequisites, run_as_cell

import d2l_parallel as dp
from d2l_parallel.course import experiments
from d2l_parallel.course.check import is_unfinished
from d2l_parallel.course.paths import chapters
from d2l_parallel.kernels.ops import add, matmul, softmax, transpose
from d2l_parallel.kernels.ops import sum as sum_module
from d2l_parallel.launch.launcher import Kernel

# Chapter 16's kernels are those of examples/serving, which has its own tests.
CHAPTERS = [p for p in chapters()[:16] if "from numba import" in "".join(code_of(p))]
[FAST_KERNELS] = [p for p in CHAPTERS if p.stem == "03_fast_kernels"]

# The functions that are the same in chapter 3 and in the package.
SHIPPED = {
    "uncoalesced": add.uncoalesced,
    "coalesced": add.coalesced,
    "naive_transpose": transpose.naive,
    "atomics": sum_module.atomics,
    "tree": sum_module.tree,
    "maximum": softmax.maximum,
    "plus": softmax.plus,
    "naive_matmul": matmul.naive,
    "load_or_zero": matmul.load_or_zero,
    "shared_tiles": matmul.shared_tiles,
}


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_taught_kernels_compile(path, to_ptx, launched, monkeypatch):
    require_prerequisites(path)
    monkeypatch.setattr(experiments, "num_gpus", lambda: 0)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # or later tests inherit it
    for verb in ("plot", "explore"):  # nbval draws them
        monkeypatch.setattr(dp, verb, Mock())
    scope = {}
    for source in code_of(path):
        run_as_cell(source, scope)
    for kernel, signature in launched:
        if kernel.__module__ == "__main__":  # the package's own have their own test
            to_ptx(kernel, signature)

    raw = [v for v in scope.values() if "py_func" in dir(v) and not v.targetoptions.get("device")]
    taught = {
        v.__wrapped__ for v in [*scope.values()] if isinstance(v, Kernel) and not is_unfinished(v)
    }
    taught |= {v.py_func for v in raw}
    assert launched
    assert not taught - {kernel.__wrapped__ for kernel, _ in launched}, "launch each one live"


def functions_in(source):
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("name", SHIPPED)
def test_kernel_in_a_cell_is_the_packages(name):
    def signature_and_body(function):
        return [arg.arg for arg in function.args.args], [ast.dump(line) for line in function.body]

    taught = functions_in("\n".join(code_of(FAST_KERNELS)))[name]
    [shipped] = functions_in(inspect.getsource(SHIPPED[name])).values()
    assert signature_and_body(taught) == signature_and_body(shipped)


@pytest.fixture(scope="module")
def fast_kernels():
    """Return what chapter 3 imports and defines, with its constants, and run nothing else."""
    return run_as_cell(
        definitions_only("\n".join(code_of(FAST_KERNELS)), also="= .*make_tiled"), {}
    )


def test_constants_of_those_kernels_are_the_packages(fast_kernels):
    assert fast_kernels["THREADS"] == sum_module.THREADS
    assert fast_kernels["TILE"] == matmul.TILE


@pytest.mark.parametrize("name", ["tiled", "padded"])
def test_taught_transposes_are_right_at_ragged_edges(fast_kernels, name, device):
    a, out = torch.rand(35, 70, device=device), torch.zeros(70, 35, device=device)
    fast_kernels[name][(3, 2), (32, 8)](a, out)
    assert torch.equal(out, a.T)


@pytest.mark.parametrize(("size", "threads"), [(1, 256), (700, 256), (70, 4)])
def test_taught_prefix_sum_is_right_at_any_depth(fast_kernels, size, threads, device):
    a = torch.randint(-9, 10, (size,), device=device).float()
    assert torch.equal(fast_kernels["prefix_sum"](a, threads), a.cumsum(0))


@pytest.mark.parametrize("name", ["register_tiles", "prefetch"])
def test_taught_matmuls_are_right_beyond_one_block(fast_kernels, name, device):
    a, b = torch.rand(64, 48, device=device), torch.rand(48, 128, device=device)
    out = torch.zeros(64, 128, device=device)
    fast_kernels[name][(2, 1), (16, 16)](a, b, out)
    torch.testing.assert_close(out, a @ b)


def run_edited(edits, *cells):
    """Define chapter 3's names with some constants changed, and run the cells that hold `cells`."""
    sources = code_of(FAST_KERNELS)
    for name, value in edits.items():
        assignment = re.compile(rf"^{name} = \d+", re.MULTILINE)
        assert any(map(assignment.search, sources))
        sources = [assignment.sub(f"{name} = {value}", source) for source in sources]
    scope = run_as_cell(definitions_only("\n".join(sources)), {})
    for words in cells:
        [source] = [source for source in sources if words in source]
        *statements, last = ast.parse(source).body
        if isinstance(last, ast.Expr):  # a notebook would show its value
            shown = ast.parse(f"print({ast.unparse(last)})")
            source = "\n".join(map(ast.unparse, [*statements, shown]))
        run_as_cell(source, scope)


@pytest.mark.parametrize("edits", [{"THREADS": 32}, {"LOADS": 1}, {"THREADS": 64, "LOADS": 3}])
def test_fewer_threads_or_loads_still_give_right_answers(edits, capsys):
    run_edited(edits, "def in_flight(", "def tree(", "def shuffles(", "def in_registers(")
    printed = capsys.readouterr().out.split()
    assert printed == ["True", "tensor(500500.)", "tensor(10000.)", "True", "True", "True"]


@pytest.mark.parametrize("edits", [{"TILE": 4, "THREAD_TILE": 8}, {"TILE": 8, "THREAD_TILE": 2}])
def test_tile_sizes_that_the_text_offers_give_right_answers(edits):
    run_edited(edits, "MATMULS = {")  # the cell asserts each kernel's answer
