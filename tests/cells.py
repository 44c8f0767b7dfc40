"""Reading a notebook's code cells, and running one with no Jupyter."""

import itertools
import linecache

import nbformat

serial = itertools.count()


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def code_of(path):
    return [cell.source for cell in code_cells(path)]


def run_as_cell(source, scope):
    """Run source as IPython does: its lines are cached, and its classes have no file."""
    name = f"<cell {next(serial)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    scope["__name__"] = "__main__"
    exec(compile(source, name, "exec"), scope)
    return scope
