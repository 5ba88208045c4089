"""No module outside `tasks/` may depend on which task a model has."""

import ast
from pathlib import Path

import pytest

import cl_runtime
from cl_runtime.tasks import list_task_names
from cl_runtime.tasks.base import TASK_CLASSES

PACKAGE = Path(cl_runtime.__file__).parent
TASK_NAMES = set(list_task_names())
TASK_MODULES = {task_class.__module__ for task_class in TASK_CLASSES.values()}


def is_task_name(node):
    return any(isinstance(n, ast.Constant) and n.value in TASK_NAMES for n in ast.walk(node))


def is_class_list(node):
    source = ast.unparse(node)
    return source.split(".")[-1].lstrip("_") == "classes" and not source.endswith("guards.classes")


def is_task_branch(node):
    match node:
        case ast.Compare() | ast.MatchValue():
            return is_task_name(node)
        case ast.Subscript(slice=ast.Attribute(attr="task")):
            return True
        case ast.Attribute(attr="regression_loss"):
            return True
        case ast.ImportFrom(module=module, names=names):
            return not TASK_MODULES.isdisjoint({module, *(f"{module}.{n.name}" for n in names)})
        case ast.If(test=test) | ast.IfExp(test=test) | ast.UnaryOp(op=ast.Not(), operand=test):
            return is_class_list(test)
        case ast.BoolOp(values=operands) | ast.Call(func=ast.Name(id="bool"), args=operands):
            return any(map(is_class_list, operands))
    return False


def find_task_branches(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_task_branch(node)})


def test_no_task_branch_outside_tasks():
    branches = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "tasks")
        for line in find_task_branches(path.read_text())
    ]
    assert not branches, "use the Task interface instead"


@pytest.mark.parametrize(
    "source",
    [
        'is_regression = config.label.task == "regression"',
        'task.name in ("binary", "multiclass")',
        'match task:\n case "binary": pass',
        "table[config.label.task]",
        "a if examples.classes else b",
        "if not self._classes: pass",
        "mask & bool(examples.classes)",
        "config.gate.regression_loss",
        "from cl_runtime.tasks.binary import Binary",
        "from cl_runtime.tasks import regression",
    ],
)
def test_task_branch_is_detected(source):
    assert find_task_branches(source)
