"""Reading a notebook's code cells, and running one with no Jupyter."""

import ast
import itertools
import linecache
import re

import nbformat
import pytest
from torch.library import CustomOpDef

from d2l_parallel.course.prerequisites import missing_for

DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Try)
serial = itertools.count()
# When an operator's replaced definition is collected, torch drops the entry of `torch.ops` that
# its dispatcher still points to, and a later call can crash. So every definition is kept.
operators = set()


def require_prerequisites(path):
    if reason := missing_for(path):
        pytest.skip(f"{path.name}: {reason}")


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
    operators.update(value for value in scope.values() if isinstance(value, CustomOpDef))
    return scope


def definitions_only(source, also=None):
    """Return code's imports, functions, classes and constants, and statements that match `also`."""

    def is_definition(node):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
            return True
        if isinstance(node, ast.Assign | ast.Expr):
            return bool(also and re.search(also, ast.unparse(node)))
        return isinstance(node, DEFINITIONS)

    return "\n".join(map(ast.unparse, filter(is_definition, ast.parse(source).body)))


def unannotated(statement):
    if isinstance(statement, ast.AnnAssign):
        return ast.copy_location(ast.Assign([statement.target], statement.value), statement)
    return statement


def without_annotations(source):
    """Return code's syntax tree, as if it had no type annotations."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
            node.body = [unannotated(statement) for statement in node.body]
    return tree


def functions_in(source):
    """Return each function and class, with only numba's decorators and one line of docstring."""
    tree = without_annotations(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            kept = ("inline", "cuda.jit")
            node.decorator_list = [
                d for d in node.decorator_list if ast.unparse(d).startswith(kept)
            ]
            if docstring := ast.get_docstring(node):
                node.body[0].value.value = docstring.splitlines()[0]
    named = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.unparse(node) for node in named}
