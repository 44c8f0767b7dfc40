import re
import subprocess
import sys
from pathlib import Path

import d2l_parallel as dp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_examples_run(tmp_path):
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) >= 5
    body = "".join(f"    {line}\n" for example in examples for line in example.splitlines())
    (tmp_path / "examples.py").write_text(f'if __name__ == "__main__":\n{body}', encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "examples.py"], check=True)


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in [*PAGES, *ROOT.glob("notebooks/**/*.ipynb")]
        if ".ipynb_checkpoints" not in page.parts
        for target in re.findall(r"\]\(([\w./]+\.(?:md|ipynb|png))[#)]", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_every_public_name_is_in_the_manual():
    named = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert {*dp.__all__, *dp.kernels.__all__, *dp.course.__all__} - set(named) == set()
