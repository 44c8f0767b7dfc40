"""What holds for every chapter, and lessons that have no file of their own here."""

import ast
import base64
import io
import re

import nbformat
import pytest
import torch
from cells import code_cells, code_of, run_as_cell
from PIL import Image
from recorded import folders, result, runs

import d2l_parallel as dp
from d2l_parallel.charts.canvas import png_of
from d2l_parallel.course.paths import chapters
from d2l_parallel.course.recorder import smaller


@pytest.mark.parametrize("path", chapters(), ids=lambda path: path.stem)
def test_chapter_is_light_and_stored_from_a_whole_gpu_run(path):
    path = folders[-1] / path.name
    text = path.read_text(encoding="utf-8")
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 1_000_000
    assert "Recorded on" in text
    assert not re.search(r'"stderr"|Measured here on|was not run|/home/|/root/|/tmp/', text)
    assert "widget-view" not in str([cell["outputs"] for cell in cells])  # code may name one


@pytest.mark.parametrize("path", chapters(), ids=lambda path: path.stem)
def test_chapter_has_the_whole_skeleton(path):
    cells = nbformat.read(path, as_version=4).cells
    text = "\n".join(c.source if c.cell_type == "markdown" else f"CODE {c.source}" for c in cells)
    following = chapters()[chapters().index(path) + 1 :]
    parts = [
        rf"\A# {int(path.name[:2])}\. ",
        r"\?\*\*",
        r"[Aa]llow\s[^.]*(minutes|hour)",
        "\nCODE ",
    ]
    parts += ["\n## Summary\n\n[^#]", "\n## Exercises\n", rf"\(solutions/{path.name}\)"]
    parts += [r"\n\*\*1\. ", r"dp\.check\(", "\n## Further reading\n"]
    parts += [*(rf"\({later.name}\)" for later in following[:1]), r"\(contents\.ipynb\)"]
    position = 0
    for part in parts:
        found = re.compile(part).search(text, position)
        assert found, f"{part!r} is missing, or out of order"
        position = found.end()
    assert "dp.check(" not in text.partition("\n## Exercises\n")[0].replace("`dp.check(", "")


@pytest.mark.parametrize("path", chapters(), ids=lambda path: path.stem)
def test_experiment_that_reaches_a_kernel_says_that_it_needs_numba_cuda(path):
    nodes = [node for source in code_of(path) for node in ast.parse(source).body]
    code = {n.name: ast.unparse(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    launching = set()
    for _ in range(9):
        pattern = "|".join([r"@dp\.kernel|dp\.kernels\.", *(rf"\b{name}\b" for name in launching)])
        launching |= {name for name, text in code.items() if re.search(pattern, text)}
    experiments = [code[name] for name in launching if code[name].startswith("@dp.experiment")]
    assert [text for text in experiments if "numba_cuda" not in text.partition("\n")[0]] == []


def test_every_recording_belongs_to_exactly_one_experiment():
    source = "\n".join(source for path in chapters() for source in code_of(path))
    names = re.findall(r"^@dp.experiment.*\n(?:@.*\n)*def (\w+)", source, re.MULTILINE)
    files = {path.stem for path in folders[-1].glob("recordings/*")}
    assert len(set(names)) == len(names) and set(names) == files


def test_timer_that_does_not_synchronize_can_read_too_low_or_too_high():
    returned, finished = result("naive_timing")
    end_only, both_ends = result("sync_at_both_ends")
    assert finished > 5 * returned
    assert end_only > 5 * both_ends


def test_first_call_is_by_far_the_slowest():
    m = result("first_calls")
    assert m.samples[0] > 20 * m.median


def test_lines_that_need_values_synchronize_and_cost_time():
    assert list(result("implicit_syncs").values()) == [False] * 3 + [True] * 5
    assert result("reading_every_step").verdict(".item() at the end") == "faster"


def test_clocks_differ_for_small_work_only():
    wall, device = result("two_clocks").values()
    assert device[100].median < 0.6 * wall[100].median
    assert device[2048].median == pytest.approx(wall[2048].median, rel=0.1)


def test_streams_alone_gain_little_for_small_or_large_kernels():
    assert result("textbook") < 1.3
    assert result("eager_streams").speedup("parallel").value < 1.15
    by_size = result("eager_by_size")
    assert all(by_size.at(size=n).speedup("parallel").value < 1.15 for n in (64, 4096))
    fractions = result("launch_fraction_by_size")
    assert fractions[100] > 0.9 and fractions[2048] < 0.2


def test_cpu_and_gpu_overlap():
    assert result("cpu_and_gpu").speedup("GPU first: parallel").low > 1.4


def test_raw_graph_goes_stale():
    assert re.findall(r"is (\d)", runs("a_graph_by_hand")[0].printed) == ["4", "4", "9"]


def test_graphs_are_faster_in_series_and_faster_again_in_parallel():
    c = result("graphs_on_streams")
    assert c.verdict("graphs, serial") == "faster"
    assert c["graphs, serial"].median > 1.5 * c["graphs, parallel"].median


def test_overlap_grows_with_jobs_and_shrinks_with_size():
    s = result("overlap_by_size_and_jobs")
    small, large = (
        [s.at(size=size, jobs=jobs).speedup("parallel").value for jobs in (2, 4, 8)]
        for size in (128, 2048)
    )
    assert small == sorted(small) and 1.5 < small[0] < small[-1] < 8
    assert max(large) < 1.2


def test_the_two_questions_predict_overlap():
    by_call = {run.call: run.decoded() for run in runs("your_workload")}
    fraction, ratio, small_speedup = by_call["your_workload(16)"]
    assert fraction > 0.9 and ratio < 4 and small_speedup > 1.25
    fraction, ratio, large_speedup = by_call["your_workload(32768)"]
    assert fraction < 0.7 and ratio > 6 and large_speedup < small_speedup


def test_timelines_show_launch_gaps_and_then_overlap():
    eager, graphs = (trace.summary() for trace in result("timelines"))
    assert eager.idle > 0.3 * eager.span and eager.overlap < 0.02 * eager.span
    assert graphs.overlap > 0.2 * graphs.span


def test_raw_kernels_go_wrong_silently():
    assert "out is right: True" in runs("overrun")[0].printed and result("overrun").any()
    assert result("missing_barrier") > 0
    assert re.findall(r"= (\d)", runs("wrong_stream")[0].printed) == ["0", "2", "2"]
    assert result("launch_cost").verdict("dp.kernel") == "faster"


@pytest.mark.parametrize(
    ("name", "wrong"), [("missing_wait", 0), ("early_read", 0), ("reused_memory", 7)]
)
def test_each_stream_bug_is_shown_and_fixed(name, wrong):
    assert [values.tolist() for values, _ in result(name).values()] == [[wrong] * 3, [1] * 3]


def test_copies_overlap_with_compute():
    assert result("pinned_upload").verdict("pinned") == "faster"
    one, three = (trace.summary() for trace in result("three_stages"))
    assert one.overlap == 0 and three.overlap > 0.4 * three.span and three.span < one.span
    speedups = [row["speedup"] for row in result("by_chunks").rows()[1::2]]
    assert speedups[0] < 1.1 and 1.4 < max(speedups) < 3 and speedups[-1] < max(speedups)


def test_priority_helps_most_behind_short_blocks():
    times, _ = result("priorities")
    short, long = (
        times[load, "normal"].median / times[load, "high"].median
        for load in ("short blocks", "long blocks")
    )
    assert short > 5 * long


def test_to_leaves_the_mesh_behind_and_move_global_does_not():
    assert re.findall(r"mesh on (\w+)", runs("gpu_to_cpu")[0].printed) == ["cuda", "cpu"] * 2


def test_resnet_is_launch_bound_and_graphs_fix_it():
    assert result("eager_traces")[1].diagnose()[0].kind == "launch"
    assert result("eager_by_batch").speedup("batch 1").value < 2
    gains = [row["speedup"] for row in result("resnet_variants").rows()]
    assert gains == sorted(gains)
    by_batch = [row["speedup"] for row in result("stats").rows()[1::2]]
    assert by_batch[-1] > by_batch[0] > 1.5


def test_every_variant_trains_the_same():
    training = result("same_training")
    for similarity, losses in training.values():
        assert similarity > 0.95 and losses[-1] < losses[0]
        assert losses.tolist() == pytest.approx(training["eager"][1].tolist(), rel=0.05)


def test_interrupt_in_the_cell_on_threads_gives_torch_its_cores_back(monkeypatch):
    imports, run, *cells = code_of(chapters()[1])
    [cell] = [source for source in cells if "ThreadPoolExecutor(2)" in source]
    counts = []

    def interrupted(variants):
        variants["serial, one core"]()
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(dp, "compare", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_as_cell(cell, run_as_cell(f"{imports}\n{run}", {}))
    assert counts == [1, 1, 6]


def test_recorder_packs_a_picture_and_changes_no_pixel():
    png = png_of(dp.plot(dp.Measurement([1, 2, 3])).figure)
    packed = base64.b64decode(smaller(base64.b64encode(png).decode()))
    before, after = (Image.open(io.BytesIO(p)).convert("RGBA").tobytes() for p in (png, packed))
    assert before == after and len(packed) < len(png)
