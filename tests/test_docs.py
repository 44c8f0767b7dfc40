import inspect
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import d2l_parallel as dp

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "notebooks"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_examples_run(tmp_path):
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) >= 5
    body = "".join(f"    {line}\n" for example in examples for line in example.splitlines())
    (tmp_path / "examples.py").write_text(f'if __name__ == "__main__":\n{body}', encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "examples.py"], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in [*PAGES, *NOTEBOOKS.glob("**/*.ipynb")]
        if ".ipynb_checkpoints" not in page.parts
        for target in re.findall(r"\]\(([\w./]+\.(?:md|ipynb|png))[#)]", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_glossary_links_land_on_a_heading():
    glossary = (NOTEBOOKS / "glossary.ipynb").read_text(encoding="utf-8")
    links = set(re.findall(r"\]\((\w+\.ipynb)#([^)]+)\)", glossary))
    assert len(links) > 50
    for file, anchor in links:
        cells = json.loads((NOTEBOOKS / file).read_text(encoding="utf-8"))["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
        headings = re.findall(r"(?m)^#+ (.*)", re.sub("[`*]", "", text))
        assert unquote(anchor) in [heading.replace(" ", "-") for heading in headings], file


def test_every_public_name_is_in_the_manual():
    named = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert {*dp.__all__, *dp.kernels.__all__, *dp.course.__all__} - set(named) == set()


PUBLIC = [getattr(m, name) for m in (dp, dp.kernels, dp.course) for name in m.__all__]


@pytest.mark.parametrize("thing", [*filter(callable, PUBLIC)], ids=lambda thing: thing.__name__)
def test_help_explains_each_argument_and_the_result(thing):
    text, signature = inspect.getdoc(thing).partition(">>>")[0], inspect.signature(thing)
    explained = re.findall(r"^ +\**(\w+): |`(\w+)`", text, re.MULTILINE)
    assert set(signature.parameters) <= {a or b for a, b in explained}
    if inspect.isfunction(thing) and signature.return_annotation is not None:
        assert re.search(r"\AReturn |^(Returns|Yields):\n +\S", text, re.MULTILINE)


def test_readme_shows_the_chapters_own_pictures():
    showcase = runpy.run_path(str(ROOT / "book/showcase.py"))
    for name, place in showcase["PICTURES"].items():
        assert (ROOT / "docs" / name).read_bytes() == showcase["stored_picture"](*place), name
