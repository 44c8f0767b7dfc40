"""What each chapter claims, checked on what its experiments returned on a GPU."""

import json
import re

import pytest

from d2l_parallel.course.recordings import course_folder, decode, read_runs

CHAPTERS = sorted(course_folder().glob("*.ipynb"))


def runs(name):
    return read_runs(course_folder() / "recordings" / f"{name}.json")


def result(name, run=0):
    return decode(runs(name)[run].result, "recorded")


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_chapter_is_light_and_stored_from_a_whole_gpu_run(path):
    text = path.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 1_000_000
    assert "Measured here on" in text
    assert not re.search(r'"stderr"|widget-view|Recorded on|/home/|/root/|/tmp/', text)


def test_every_recording_belongs_to_exactly_one_experiment():
    cells = [c for p in CHAPTERS for c in json.loads(p.read_text(encoding="utf-8"))["cells"]]
    source = "\n".join("".join(cell["source"]) for cell in cells)
    names = re.findall(r"^@dp.experiment\n(?:@.*\n)*def (\w+)", source, re.MULTILINE)
    assert sorted(names) == sorted(p.stem for p in course_folder().glob("recordings/*"))


def test_unsynchronized_clock_misleads_both_ways():
    returned, finished = result("stopwatch")
    careless, careful = result("somebody_elses_time")
    assert finished > 5 * returned and careless > 5 * careful


def test_first_call_is_by_far_the_slowest():
    m = result("first_calls")
    assert m.samples[0] > 20 * m.median


def test_lines_that_need_values_wait_and_cost_time():
    assert list(result("who_waits").values()) == [False] * 3 + [True] * 5
    assert result("reading_every_step").verdict(".item() at the end") == "faster"


def test_clocks_differ_for_small_work_only():
    wall, device = result("two_clocks").values()
    assert device[100].median < 0.6 * wall[100].median
    assert device[2048].median == pytest.approx(wall[2048].median, rel=0.1)


def test_plain_streams_disappoint_at_both_ends():
    assert result("textbook") < 1.3
    assert result("eager_streams").speedup("parallel").value < 1.15
    by_size, shares = result("eager_by_size"), result("who_is_busy")
    assert all(by_size.at(size=n).speedup("parallel").value < 1.15 for n in (64, 4096))
    assert shares[100] > 0.9 and shares[2048] < 0.2


def test_cpu_and_gpu_overlap():
    assert result("cpu_and_gpu").speedup("GPU first: parallel").low > 1.4


def test_raw_graph_goes_stale():
    assert re.findall(r"is (\d)", runs("a_graph_by_hand")[0].printed) == ["4", "4", "9"]


def test_graphs_gain_twice():
    c = result("graphs_on_streams")
    assert c.verdict("graphs, serial") == "faster"
    assert c["graphs, serial"].median > 1.5 * c["graphs, parallel"].median


def test_overlap_grows_with_jobs_and_fades_with_size():
    s = result("overlap_by_size_and_jobs")
    small, large = (
        [s.at(size=size, jobs=jobs).speedup("parallel").value for jobs in (2, 4, 8, 16)]
        for size in (128, 2048)
    )
    assert small == sorted(small) and 1.5 < small[0] < small[-1] < 16
    assert max(large) < 1.2


def test_small_batch_is_launch_bound_and_overlaps_more():
    (share, _, gain), (large_share, _, large_gain) = (result("your_workload", n) for n in (0, 1))
    assert share > 0.9 > large_share and gain > 1.25 > large_gain
