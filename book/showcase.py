"""Copy three of the chapters' stored charts into docs/, for the README.

Usage: python book/showcase.py
"""

import base64
import re
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]

# Each picture's chapter, and some text from its cell. Of several such cells, the first counts.
PICTURES = {
    "overlap.png": ("01_automatic_parallelism", "def graphs_on_streams"),
    "stepper.png": ("02_numba_on_torch_tensors", "dp.explore(small_transpose"),
    "attention.png": ("13_hopper", "def hopper_overlap"),
}
STILL = re.compile(r'<img src="data:image/png;base64,([^"]+)')  # a stepper keeps it in its HTML


def stored_picture(chapter: str, text: str) -> bytes:
    cells = nbformat.read(ROOT / "notebooks" / f"{chapter}.ipynb", as_version=4).cells
    outputs = [out for cell in cells if text in cell.source for out in cell.get("outputs", [])]
    for data in (output.get("data", {}) for output in outputs):
        if "image/png" in data:
            return base64.b64decode(data["image/png"])
        if still := STILL.search(data.get("text/html", "")):
            return base64.b64decode(still[1])
    raise SystemExit(f"{chapter} has no picture under a cell with {text!r}.")


if __name__ == "__main__":
    for name, place in PICTURES.items():
        (ROOT / "docs" / name).write_bytes(stored_picture(*place))
