"""Load a chapter's code from its cells, so that a benchmark needs no second copy of it."""

import ast
import importlib
import re
import sys
from pathlib import Path
from typing import Any

import nbformat

from d2l_parallel.course.prerequisites import needs_model

ROOT = Path(__file__).parents[1]
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Try)
# Constants, and the other statements that a kernel or an operator needs.
SET_UP = re.compile(r"[A-Z_\d]+ \|?= |os\.environ|\w+ = (cuda\.jit|autotune)\(|\w+\.register_")


def definitions_in(name: str, folder: str) -> Any:
    """Return a chapter's imports, constants, functions and classes, as a module in `folder`."""
    path = ROOT / "notebooks" / name
    notebook = nbformat.read(path, as_version=4)
    lines = []
    for cell in notebook.cells:
        if cell.cell_type == "code" and not needs_model(cell):
            for node in ast.parse(cell.source).body:
                if isinstance(node, DEFINITIONS) or SET_UP.match(ast.unparse(node)):
                    lines.append(ast.unparse(node))
    module = f"chapter_{path.stem}"
    Path(folder, f"{module}.py").write_text("\n".join(lines), encoding="utf-8")
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    return importlib.import_module(module)
