"""Imports point down the package's layers and form no circle, in whatever form they are written."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import PurePath

import pytest
from support.job import TESTS

ROOT = TESTS.parent

# Lowest first. A layer is a module, or a package with all that it holds. The `__init__` of the root
# and that of `ops` are facades, which stand above what they export, and so are layers of their own.
LAYERS = [
    "errors",
    "interrupts",
    "_native",
    "tracing_state",
    "dtypes",
    "wires",
    "collectives",
    "arrays",
    "devices",
    "bootstrap",
    "fault",
    "transport",
    "backends",
    "comm",
    "elastic",
    "pipeline",
    "local",
    "quant",
    "ops",
    "compiler",
    "ops/__init__",
    "__init__",
    "models",
    "torch",
    "launcher",
    "testing",
    "bench",
    "diagnostics",
    "cli",
    "__main__",
]
FACADES = {"allreduce": "__init__", "allreduce.ops": "ops/__init__"}


def read_sources(folder):
    files = [*folder.rglob("*.py"), *folder.rglob("*.pyi")]
    return {str(file.relative_to(ROOT)): file.read_text() for file in files}


def module_name(path):
    return ".".join(PurePath(path).with_suffix("").parts).removesuffix(".__init__")


def layer_of(module):
    return FACADES.get(module) or module.split(".")[1]


def imported_names(path, source):
    """The absolute dotted names that a file imports, anywhere in it. Some are not of modules."""
    package = ".".join(PurePath(path).parent.parts)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call):
            yield from names_imported_by_call(node, package)


def names_imported_by_call(call, package):
    function = ast.unparse(call.func).rpartition(".")[2]
    if function == "import_module":
        given = literal_arguments(call, "name", "package")
        if "name" in given:
            yield resolve_name(given["name"], given.get("package", package))
    elif function == "__import__":
        given = literal_arguments(call, "name", "globals", "locals", "fromlist", "level")
        if "name" in given:
            base = resolve_name("." * given.get("level", 0) + given["name"], package)
            yield from [f"{base}.{name}" for name in given.get("fromlist") or ()] or [base]


def literal_arguments(call, *parameters):
    nodes = dict(zip(parameters, call.args, strict=False))
    nodes |= {keyword.arg: keyword.value for keyword in call.keywords}
    literals = {}
    for parameter, node in nodes.items():
        try:
            literals[parameter] = ast.literal_eval(node)
        except ValueError:
            continue
    return literals


def import_graph(sources):
    """Map each module to those of `sources` that it imports.

    A name counts for the innermost module on its path: `from a import b` imports `a.b` if that is
    a module, and otherwise `a`.
    """
    graph = {module_name(path): set() for path in sources}
    for path, source in sources.items():
        for name in imported_names(path, source):
            while name and name not in graph:
                name = name.rpartition(".")[0]
            if name:
                graph[module_name(path)].add(name)
    return graph


def modules_in_no_layer(graph):
    return sorted(module for module in graph if layer_of(module) not in LAYERS)


def upward_imports(graph):
    return sorted(
        (module, imported)
        for module in graph
        for imported in graph[module]
        if LAYERS.index(layer_of(imported)) > LAYERS.index(layer_of(module))
    )


def find_circle(graph):
    """The modules of one circle, or an empty list."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def imports_of_test_files(sources):
    test_files = {PurePath(path).stem for path in sources if PurePath(path).match("test_*.py")}
    return sorted(
        (path, imported)
        for path, source in sources.items()
        for name in imported_names(path, source)
        for imported in test_files.intersection(name.split("."))
    )


@pytest.fixture(scope="module")
def graph():
    return import_graph(read_sources(ROOT / "allreduce"))


def test_every_module_is_in_a_layer(graph):
    assert modules_in_no_layer(graph) == []


def test_imports_point_down_the_layers(graph):
    assert upward_imports(graph) == []


def test_imports_form_no_circle(graph):
    assert find_circle(graph) == []


def test_no_test_file_is_imported():
    assert imports_of_test_files(read_sources(TESTS)) == []


# The checks themselves, on a small package.


def small_graph(**sources):
    """`devices_cpu="..."` gives the source of allreduce/devices/cpu.py."""
    empty = "__init__ errors devices/__init__ devices/cpu comm/__init__ comm/plan ops/__init__"
    files = dict.fromkeys(empty.split(), "")
    files |= {name.replace("_", "/"): source for name, source in sources.items()}
    return import_graph({f"allreduce/{name}.py": source for name, source in files.items()})


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("import allreduce.comm.plan", "allreduce.comm.plan"),
        ("import os, allreduce.comm.plan as plan", "allreduce.comm.plan"),
        ("from allreduce.comm.plan import Plan", "allreduce.comm.plan"),
        ("from allreduce.comm.plan import *", "allreduce.comm.plan"),
        ("from allreduce.comm import plan", "allreduce.comm.plan"),
        ("from allreduce import errors, comm", "allreduce.comm"),
        ("from ..comm.plan import Plan", "allreduce.comm.plan"),
        ("from .. import errors, comm", "allreduce.comm"),
        ("def late():\n  from allreduce.comm import plan", "allreduce.comm.plan"),
        ("if TYPE_CHECKING:\n  from allreduce.comm import plan", "allreduce.comm.plan"),
        ("importlib.import_module('allreduce.comm.plan')", "allreduce.comm.plan"),
        ("import_module(name='allreduce.comm.plan')", "allreduce.comm.plan"),
        ("import_module('.plan', 'allreduce.comm')", "allreduce.comm.plan"),
        ("import_module('..comm.plan', __package__)", "allreduce.comm.plan"),
        ("__import__('allreduce.comm.plan')", "allreduce.comm.plan"),
        ("__import__('allreduce', fromlist=['errors', 'comm'])", "allreduce.comm"),
        ("__import__('comm.plan', globals(), None, (), 2)", "allreduce.comm.plan"),
        ("import allreduce", "allreduce"),
        ("from allreduce import Pipeline", "allreduce"),
        ("from allreduce import ops", "allreduce.ops"),
    ],
)
def test_an_upward_import_is_caught(source, imported):
    graph = small_graph(devices_cpu=source)
    assert upward_imports(graph) == [("allreduce.devices.cpu", imported)]


def test_imports_downward_and_within_a_layer_pass():
    source = "import numpy\nfrom allreduce import errors\nfrom . import plan\nimport_module(name)"
    graph = small_graph(comm_planner=source)
    assert graph["allreduce.comm.planner"] == {"allreduce.errors", "allreduce.comm.plan"}
    assert upward_imports(graph) == find_circle(graph) == modules_in_no_layer(graph) == []


def test_the_facade_of_the_ops_stands_above_the_compiler():
    graph = small_graph(
        ops_norms="", compiler_trace="from allreduce import ops\nimport allreduce.ops.norms"
    )
    assert upward_imports(graph) == [("allreduce.compiler.trace", "allreduce.ops")]


def test_a_module_in_no_layer_is_caught():
    graph = small_graph(stray="", extra_thing="")
    assert modules_in_no_layer(graph) == ["allreduce.extra.thing", "allreduce.stray"]


def test_a_circle_within_a_layer_is_caught():
    graph = small_graph(
        comm_plan="def late():\n  from allreduce.comm import planner",
        comm_planner="from .plan import Plan",
    )
    assert set(find_circle(graph)) == {"allreduce.comm.plan", "allreduce.comm.planner"}


@pytest.mark.parametrize(
    "source",
    [
        "import test_a",
        "from test_a import check",
        "from tools import test_a",
        "from . import test_a",
        "import_module('tests.tools.test_a')",
    ],
)
def test_an_import_of_a_test_file_is_caught(source):
    sources = {"tests/tools/test_a.py": "from support import job", "tests/tools/test_b.py": source}
    assert imports_of_test_files(sources) == [("tests/tools/test_b.py", "test_a")]
