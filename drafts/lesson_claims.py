"""What the drafts claim. Move these tests to tests/test_lessons.py once they are recorded."""

import re

import pytest

from d2l_parallel.course.recordings import course_folder, decode, read_runs


def runs(name):
    return read_runs(course_folder() / "recordings" / f"{name}.json")


def result(name, run=0):
    return decode(runs(name)[run].result, "recorded")


def test_overlap_grows_with_jobs_and_fades_with_size():
    s = result("overlap_by_size_and_jobs")
    small, large = (
        [s.at(size=size, jobs=jobs).speedup("parallel").value for jobs in (2, 4, 8)]
        for size in (128, 2048)
    )
    assert small == sorted(small) and 1.5 < small[0] < small[-1] < 8
    assert max(large) < 1.2


def test_the_two_questions_predict_overlap():
    (share, eightfold, gain), large = result("your_workload"), result("your_workload", 1)
    assert share > 0.9 and eightfold < 4 and gain > 1.25
    assert large[0] < 0.7 and large[1] > 6 and large[2] < gain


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
def test_each_stream_bug_is_shown_and_mended(name, wrong):
    assert [values.tolist() for values, _ in result(name).values()] == [[wrong] * 3, [1] * 3]


def test_copies_hide_behind_compute():
    assert result("pinned_upload").verdict("pinned") == "faster"
    one, three = (trace.summary() for trace in result("three_stages"))
    assert one.overlap == 0 and three.overlap > 0.4 * three.span and three.span < one.span
    gains = [row["speedup"] for row in result("by_chunks").rows()[1::2]]
    assert gains[0] < 1.1 and 1.4 < max(gains) < 3 and gains[-1] < max(gains)


def test_priority_helps_most_behind_short_blocks():
    times, _ = result("priorities")
    short, long = (
        times[load, "normal"].median / times[load, "high"].median
        for load in ("short blocks", "long blocks")
    )
    assert short > 5 * long


def test_a_stream_each_pays_only_with_graphs():
    timed, _ = result("serving")
    assert timed["eager"].speedup("parallel").value < 1.15
    assert timed["graphs"].speedup("parallel").low > 1.3


def test_benchmark_of_abs_is_one_of_copying():
    assert result("pageable_abs").diagnose()[0].kind == "copy"
    _, (pageable, pinned) = result("pinned_abs")
    assert pageable["speed"]["total"] > 3 * pinned["speed"]["total"]
    assert pinned["speed"]["compute"] < 0.2 * pinned["speed"]["total"]


def test_each_cure_shrinks_its_finding_in_the_training_loop():
    attempts = [result("training", n) for n in range(5)]
    found = [{f.kind: f.seconds for f in trace.diagnose()} for _, trace, _ in attempts]
    for before, after, kind in zip(
        found, found[1:], ["input", "copy", "sync", "launch"], strict=False
    ):
        assert after.get(kind, 0) < 0.5 * before[kind]
    assert next(iter(found[0])) == "input" and next(iter(found[-1])) == "compute"
    assert attempts[0][0].median > 2 * attempts[-1][0].median


def test_last_step_of_each_ladder_is_its_fastest_and_stands_beside_torch():
    s = result("ladders")
    for operation in s.axes["operation"]:
        _, *steps = s.at(operation=operation, size=4096).rows()
        assert steps[-1]["median"] < 1.03 * min(step["median"] for step in steps)
        assert steps[-1]["speedup"] > max(0.65, 1.3 * steps[0]["speedup"])
    assert result("against_compile").verdict("torch.compile") == "faster"


def test_to_leaves_the_mesh_behind_and_move_global_does_not():
    assert re.findall(r"mesh on (\w+)", runs("gpu_to_cpu")[0].printed) == ["cuda", "cpu"] * 2


def test_resnet_is_launch_bound_and_graphs_cure_it():
    assert result("eager_traces")[1].diagnose()[0].kind == "launch"
    assert result("eager_by_batch").speedup("batch 1").value < 2
    gains = [row["speedup"] for row in result("climb").rows()]
    assert gains == sorted(gains)
    by_batch = [row["speedup"] for row in result("stats").rows()[1::2]]
    assert by_batch[-1] > by_batch[0] > 1.5


def test_every_rung_trains_the_same():
    training = result("same_training")
    for similarity, losses in training.values():
        assert similarity > 0.95 and losses[-1] < losses[0]
        assert losses.tolist() == pytest.approx(training["eager"][1].tolist(), rel=0.05)
