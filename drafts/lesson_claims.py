"""What the drafts claim. Move these tests to tests/test_lessons.py once they are recorded."""

import re

import pytest

from d2l_parallel.course.recordings import course_folder, decode, read_runs


def runs(name):
    return read_runs(course_folder() / "recordings" / f"{name}.json")


def result(name, run=0):
    return decode(runs(name)[run].result, "recorded")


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
