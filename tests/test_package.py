"""What is shipped, and what importing it costs."""

import ast
import sys
import tarfile
from pathlib import Path

import pytest
from support.commands import run
from support.job import TESTS

ROOT = TESTS.parent
LAYERS = [
    "errors",
    "arrays",
    "devices",
    "group",
    "transport",
    "paths",
    "core",
    "pipeline",
    "local",
    "bench",
    "cli",
    "testing",
]


def test_importing_loads_no_heavy_library(tmp_path):
    heavy = {"cupy", "cuda", "ml_dtypes", "mpi4py", "torch", "pytest"}
    code = f"import sys, allreduce.testing; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


def test_the_pytest_plugin_loads_nothing_until_it_is_used(tmp_path):
    code = "import sys, _allreduce_pytest; print({'allreduce', 'numpy'} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


def test_imports_point_down_the_layout():
    for file in (ROOT / "allreduce").rglob("*.py"):
        layer = Path(file.relative_to(ROOT / "allreduce").parts[0]).stem
        for node in ast.walk(ast.parse(file.read_text())):
            if layer in LAYERS and isinstance(node, ast.ImportFrom):
                package, imported, *_ = f"{node.module}.{node.names[0].name}".split(".")
                if package == "allreduce":
                    assert LAYERS.index(imported) <= LAYERS.index(layer), f"{file}: {node.module}"


def test_the_sdist_holds_all_that_a_build_needs(tmp_path):
    pytest.importorskip("build")
    outcome = run([sys.executable, "-m", "build", "-snx", "-o", tmp_path, ROOT], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*(ROOT / "csrc").rglob("*.*"), *(ROOT / "allreduce").rglob("*.py")]
    assert {str(file.relative_to(ROOT)) for file in needed} | {"CMakeLists.txt"} <= shipped
