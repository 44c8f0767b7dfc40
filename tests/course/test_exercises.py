"""For every exercise: the starter is not marked, right answers pass, and mistakes get hints."""

import ast
import math
import re
import statistics
import tomllib
from pathlib import Path

import nbformat
import numba
import numpy as np
import pytest
import torch
from cells import code_of, require_prerequisites, run_as_cell

import d2l_parallel as dp
from d2l_parallel.course.check import marker_places, names_in
from d2l_parallel.course.paths import chapters, course_folder


def exercises_in(subfolder):
    """Return each exercise's notebook name, and its cell with that notebook's imports."""
    found = {}
    for path in chapters(course_folder() / subfolder):
        imports, *code = code_of(path)
        nodes = ast.walk(ast.parse(imports))
        imports = "\n".join(
            ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)
        )
        for source in code:
            for name in re.findall(r'dp\.check\("(\w+)"', source):
                found[name] = path.name, f"{imports}\n{source}"
    return found


STARTERS, SOLUTIONS = exercises_in("."), exercises_in("solutions")
PATHS = {path.name: path for path in chapters()}

# What a reader might write for each exercise, in a file for each chapter.
#
# An answer is [old, new], which edits the worked solution, or [code], which is a `def` of the
# exercise's name or an expression. In an expression, `solution` is the worked solution's answer.
# A wrong answer begins with a part of the hint that it must get.
ANSWERS = {
    name: table
    for path in sorted(Path(__file__).parent.glob("answers/*.toml"))
    for name, table in tomllib.loads(path.read_text(encoding="utf-8")).items()
}


def table_in(chapter, name):
    [path] = course_folder().glob(f"checks/{chapter:02}_*.py")
    return names_in(path)[name]


WAITS, REPLAYS = table_in(0, "WAITS"), table_in(1, "REPLAYS")
SECTORS, CAPTURABLE = table_in(3, "SECTORS"), table_in(7, "CAPTURABLE")


@pytest.fixture(autouse=True)
def prerequisites(request):
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("name")
    if name in STARTERS:
        require_prerequisites(PATHS[STARTERS[name][0]])


def mark(source):
    source = re.sub(r"(?m)^dp\.check", "mark = dp.check", source)
    return run_as_cell(source, {"numba": numba})["mark"]


def answer_from(name, *change):
    """Return an answer of answers/: the solution with a piece replaced, or some code."""
    source = re.sub(r'(?m)^dp\.check\("\w+", (\w+)\)', r"solution = \1", SOLUTIONS[name][1])
    scope = {"math": math, "np": np, "numba": numba, "statistics": statistics, "torch": torch}
    if len(change) == 2:
        assert source.count(change[0]) == 1
        return run_as_cell(source.replace(*change), scope)["solution"]
    [code] = change
    run_as_cell(source, scope)
    return run_as_cell(code if code.startswith("def ") else f"{name} = {code}", scope)[name]


def answers(kind):
    return [
        pytest.param(name, row, id=f"{name}-{n}")
        for name, table in ANSWERS.items()
        for n, row in enumerate(table[kind])
    ]


def test_every_chapter_has_its_exercises_with_solutions_and_mistakes():
    homes = {name: chapter for name, (chapter, _) in STARTERS.items()}
    assert homes == {name: chapter for name, (chapter, _) in SOLUTIONS.items()}
    markers = [name for name, [(path, _)] in marker_places()[0].items() if path.name[0].isdigit()]
    assert list(homes) == markers == list(ANSWERS)
    counts = [list(homes.values()).count(p.name) for p in chapters()]
    assert min(counts) >= 3 and sum(counts) >= 30


@pytest.mark.dev
@pytest.mark.parametrize("name", STARTERS)
def test_starter_is_untouched_and_solution_passes(name, launched, request):
    starter, solution = mark(STARTERS[name][1]), mark(SOLUTIONS[name][1])
    assert not starter.passed and "not answered yet" in starter.message
    assert solution.passed, solution
    for kernel, signature in launched:
        request.getfixturevalue("to_ptx")(kernel, signature)


@pytest.mark.parametrize("name", STARTERS)
def test_exercise_is_tried_with_three_wrong_answers_and_two_right_ones(name):
    assert len(ANSWERS[name]["wrong"]) >= 3 and len(ANSWERS[name]["right"]) >= 2


@pytest.mark.parametrize(("name", "row"), answers("wrong"))
def test_mistake_gets_its_own_hint(name, row):
    hint, *change = row
    result = dp.check(name, answer_from(name, *change))
    assert not result.passed and hint in " ".join(result.message.split()), result.message


@pytest.mark.parametrize(("name", "row"), answers("right"))
def test_other_right_answer_passes(name, row):
    result = dp.check(name, answer_from(name, *row))
    assert result.passed, result.message


@pytest.mark.parametrize("name", ["largest_size", "upload_rate", "best_case", "images_a_second"])
def test_made_up_times_say_so_when_an_answer_prints_them(name):
    shown = []
    dp.check(name, lambda record, *_: shown.append(repr(record)))
    assert "these times are made up" in shown[0]


def test_ranks_that_hang_get_a_hint(monkeypatch):
    run_ranks = dp.run_ranks
    monkeypatch.setattr(dp, "run_ranks", lambda fn, size, timeout: run_ranks(fn, size, timeout=1))
    answer = answer_from("global_mean", "dist.all_reduce", "dist.get_rank() and dist.all_reduce")
    assert "the ranks hang" in dp.check("global_mean", answer).message


@pytest.mark.parametrize("name", STARTERS)
def test_answer_of_the_wrong_kind_is_told_what_to_give(name):
    result = dp.check(name, None)
    assert not result.passed and re.search("Give a|Pass the function", result.message)


@pytest.mark.parametrize("access", SECTORS)
def test_sector_answers_are_the_inspectors(access):
    source = f"""from numba import cuda
import torch, d2l_parallel as dp
@dp.kernel
def read(a):
    lane = cuda.threadIdx.x
    {access}
mark = read.inspect[1, 32](torch.zeros(64)).sectors_per_request"""
    assert mark(source) == SECTORS[access][0]


@pytest.mark.gpu
@pytest.mark.parametrize("line", WAITS)
def test_answers_about_waits_are_the_gpus(line, delay):
    names = {"torch": torch, "y": torch.rand(3, device="cuda")}
    eval(line, names)
    delay()
    marker = torch.cuda.current_stream().record_event()
    eval(line, names)
    assert marker.query() == WAITS[line][0]


@pytest.mark.gpu
def test_answers_about_replays_are_the_gpus():
    cells = nbformat.read(chapters()[1], as_version=4).cells
    [question] = [cell.source for cell in cells if "A stale graph" in cell.source]
    names = run_as_cell(question.split("```")[1].removeprefix("python"), {"dp": dp, "torch": torch})
    assert [names[name] for name in REPLAYS] == [value for value, _ in REPLAYS.values()]


@pytest.mark.gpu
@pytest.mark.parametrize("line", CAPTURABLE)
def test_answers_about_capturing_are_the_gpus(line):
    def step(total):
        loss = total.detach().requires_grad_().square()
        exec(line, {"loss": loss, "total": total, "log": []})
        return total + 1

    fast = dp.graphed(step)
    try:
        for _ in range(4):
            fast(torch.ones((), device="cuda"))
        captured = True
    except RuntimeError as error:
        assert "cannot be captured" in str(error)
        captured = False
    assert captured == CAPTURABLE[line][0]


@pytest.mark.parametrize(
    ("source", "hint"), [("time.sleep(60)", "ranks hang"), ("os._exit(3)", "rank crashed")]
)
def test_markers_on_ranks_explain_a_hang_and_a_crash(source, hint):
    on_ranks = names_in(course_folder() / "checks/_expectations.py")["on_ranks"]
    fn = run_as_cell(f"import os, time\ndef fn(rank):\n    {source}", {})["fn"]
    with pytest.raises(AssertionError, match=hint):
        on_ranks(fn, 2, timeout=2)
