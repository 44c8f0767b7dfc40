"""The machinery of recordings, on a pretend GPU and in a scratch folder."""

import pytest
import torch
from cells import run_as_cell

import d2l_parallel as dp
from d2l_parallel.course import experiments
from d2l_parallel.course.fingerprints import fingerprint

CELL = """
import dataclasses
SCALE = 2
UNUSED = 1
TABLE = torch.tensor([1, 2])

@dataclasses.dataclass
class Box:
    size: int = 3
    def grown(self):
        return self.size + 1

@dp.graphed
def helper(n, extra=0):
    return helper(n - 1) if n > 9 else n * SCALE + extra

shift = lambda n: n + 0

@dp.experiment
def trial(n=1):
    print(f"step {n:3}\\rdone")
    values = [shift(helper(n)) for _ in range(Box().grown())]
    return {"values": values, (1, 2): TABLE.bfloat16(), "times": dp.Measurement([0.5])}
"""


def run_cell(source):
    return run_as_cell(source, {"dp": dp, "torch": torch})["trial"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Pretend GPU")

    def become(gpus, record=False):
        monkeypatch.setattr(experiments, "num_gpus", lambda: gpus)
        monkeypatch.setenv("D2L_PARALLEL_RECORD", str(int(record)))

    return become


@pytest.fixture
def recorded(machine, capsys):
    machine(gpus=1, record=True)
    run_cell(CELL)()
    assert capsys.readouterr().out == "Measured here on Pretend GPU\nstep   1\rdone\n"
    machine(gpus=0)


def test_replay_repeats_the_lines_and_the_result(recorded, capsys):
    result = run_cell(CELL)()
    assert capsys.readouterr().out == "Recorded on Pretend GPU\ndone\n"
    assert result["values"] == [2] * 4
    torch.testing.assert_close(result[1, 2], torch.tensor([1, 2]).bfloat16())
    assert result["times"].recorded and "Recorded on" in repr(dp.plot(result["times"]).figure)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("done", "gone"),
        ("SCALE = 2", "SCALE = 3"),
        ("[1, 2]", "[1, 3]"),
        ("int = 3", "int = 4"),
        ("size + 1", "size + 2"),
        ("n * SCALE", "n + SCALE"),
        ("extra=0", "extra=1"),
        ("n + 0", "n + 1"),
        ("n=1", "n=2"),
    ],
)
def test_edit_is_reported_as_not_run(recorded, capsys, old, new):
    result = run_cell(CELL.replace(old, new))()
    assert "was not run" in capsys.readouterr().out
    assert result["values"] == [2] * 4
    assert any("was not run" in text.get_text() for text in dp.plot(result["times"]).texts)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "\n\nUNUSED = 2"),
        ("n * SCALE", "(n*SCALE)"),
        ("def trial(n=1):", 'def trial(n=1):  # why\n    """What."""'),
    ],
)
def test_comments_spacing_and_unrelated_code_do_not_count(recorded, capsys, old, new):
    run_cell(CELL.replace(old, new))()
    assert capsys.readouterr().out.startswith("Recorded on")


def test_each_set_of_arguments_has_its_own_run(recorded, machine, capsys):
    trial = run_cell(CELL)
    machine(gpus=1, record=True)
    trial(5)
    machine(gpus=0)
    assert (trial(n=5)["values"][0], trial(1)["values"][0]) == (10, 2)
    assert "was not run" not in capsys.readouterr().out
    assert trial(6)["times"].origin == "stale"


def test_readers_run_writes_nothing_and_can_see_the_reference(recorded, machine, tmp_path):
    file = tmp_path / "recordings" / "trial.json"
    before = file.read_bytes()
    machine(gpus=1)
    trial = run_cell(CELL)
    assert not trial()["times"].recorded and trial(7)["values"][0] == 14
    assert trial.recording()["times"].recorded
    assert file.read_bytes() == before


def test_notebook_alone_finds_the_packages_recording(recorded, monkeypatch, tmp_path):
    monkeypatch.setattr(experiments, "course_folder", lambda: tmp_path)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert run_cell(CELL)()["times"].origin == "recorded"


def test_no_recording_says_how_to_make_one(machine):
    machine(gpus=0)
    with pytest.raises(FileNotFoundError, match="make record"):
        run_cell(CELL)()
    machine(gpus=0, record=True)
    with pytest.raises(RuntimeError, match="Only a GPU can record"):
        run_cell(CELL)()


def test_fingerprint_is_the_same_in_every_release_and_python():
    """If this changes, every recording that a teacher has made goes stale."""
    fn = run_cell(CELL).__wrapped__
    assert fingerprint(fn, fn) == "43c9a33d78790592"
