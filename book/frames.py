"""Draw what the chapters' sliders can show, for the site, which has no Python.

Usage: python book/frames.py [CHAPTER.ipynb...]

This runs the chapters with no GPU, so that it draws their recordings. Each chart under controls
becomes two files in `frames/`: the pixels of its pictures, and the settings of each.
"""

import argparse
import io
import itertools
import json
import lzma
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from PIL import Image

from d2l_parallel.course.paths import chapters

HERE = Path(__file__).resolve().parent
MOST_FRAMES = 72  # of one chart

# The first cell of each run. With it, showing a chart under controls saves its frames.
SET_UP = """
import itertools, runpy
from d2l_parallel.charts.controls import Explorer

def set_up(save=runpy.run_path({script!r})["save"], count=itertools.count(1)):
    def display(chart):
        if chart._controls:
            save(chart, {chapter!r} + f"-{{next(count)}}")

    Explorer._ipython_display_ = display

set_up()
"""


def slide(sliders: list[Any]) -> Iterator[None]:
    """Put the sliders into each of their settings in turn."""
    for indices in itertools.product(*(range(len(slider.options)) for slider in sliders)):
        for slider, index in zip(sliders, indices, strict=True):
            slider.index = index
        yield


def save(chart: Any, name: str) -> None:
    """Move the controls of a `chart` from `dp.explore`, and write `frames/name.*`."""
    *rows, image, _ = chart.children
    controls = {label.value: control for label, control in (row.children for row in rows)}
    names = list(controls)
    while math.prod(len(controls[name].options) for name in names) > MOST_FRAMES:
        names.pop()

    def frame() -> dict[str, Any]:
        number = pictures.setdefault(image.value, len(pictures))
        return {"at": [controls[n].label for n in names], "picture": number, "alt": chart._alt}

    pictures: dict[bytes, int] = {}
    fixed = {label: control.label for label, control in controls.items() if label not in names}
    index: dict[str, Any] = {"controls": names, "fixed": fixed, "opening": frame()}
    index["frames"] = [frame() for _ in slide([controls[label] for label in names])]
    index["size"] = pack(list(pictures), HERE / "frames" / f"{name}.xz")
    (HERE / "frames" / f"{name}.json").write_text(json.dumps(index) + "\n")


def pack(pngs: list[bytes], path: Path) -> tuple[int, int]:
    """Write pictures as RGB, one below another and padded to one size, and return that size.

    Each is much like the one before, so LZMA makes them a tenth of the size of their PNGs.
    """
    pictures = [Image.open(io.BytesIO(png)) for png in pngs]
    width = max(p.width for p in pictures)
    height = max(p.height for p in pictures)
    strip = Image.new("RGB", (width, height * len(pictures)), "white")
    for number, picture in enumerate(pictures):
        strip.paste(picture, (0, number * height))
    path.write_bytes(lzma.compress(strip.tobytes(), preset=3))
    return width, height


def draw(chapter: Path) -> None:
    for old in HERE.glob(f"frames/{chapter.stem}-*"):
        old.unlink()
    notebook = nbformat.read(chapter, as_version=4)
    charts = [n for n, cell in enumerate(notebook.cells) if "dp-stored" in str(cell.get("outputs"))]
    if charts:
        set_up = SET_UP.format(script=str(HERE / "frames.py"), chapter=chapter.stem)
        notebook.cells = [nbformat.v4.new_code_cell(set_up), *notebook.cells[: charts[-1] + 1]]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        NotebookClient(notebook, timeout=600).execute(cwd=str(chapter.parent), env=env)
        print(f"{chapter.name}: {len(charts)} drawn")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chapters", nargs="*", type=Path, help="default: every chapter")
    for path in parser.parse_args().chapters or chapters():
        draw(path)
