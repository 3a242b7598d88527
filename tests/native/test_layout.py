"""The ops' parameters, as Python packs them, are what a kernel of each size is compiled to read."""

import itertools
import os
import re
import shlex

import pytest
from support.commands import run

from allreduce.devices import layout

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
HEADER = re.sub(r"//.*", "", (layout.SOURCES / "ops/parameters.h").read_text())
# Each struct's fields, with the lengths of those that are arrays.
STRUCTS = {
    name: re.findall(r"(\w+)((?:\[\w+\])*);", body)
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", HEADER, re.DOTALL)
}
PARAMETERS = ["TensorIterator", *(name for name in STRUCTS if name.endswith("Settings"))]


def numbered(value, lengths, path, sizes, assignments):
    """Return a value in which each number is new, and add the C++ that assigns the same."""
    if lengths:
        items = itertools.islice(value, sizes.get(lengths[0]))
        return [
            numbered(item, lengths[1:], f"{path}[{index}]", sizes, assignments)
            for index, item in enumerate(items)
        ]
    if isinstance(value, int | float):
        assignments.append(f"{path} = {len(assignments) + 1};")
        return len(assignments)
    for name, brackets in STRUCTS[type(value).__name__]:
        field = getattr(value, name), re.findall(r"\w+", brackets), f"{path}.{name}"
        setattr(value, name, numbered(*field, sizes, assignments))
    return value


@pytest.mark.parametrize(("operands", "axes"), [(1, 1), (7, 3), (64, 2)])
def test_a_kernel_of_any_size_reads_what_python_packed(tmp_path, operands, axes):
    sizes, lines, packed = {"kOperands": operands, "kAxes": axes}, [], []
    for name in PARAMETERS:
        assignments = []
        struct = numbered(getattr(layout.ops, name)(), [], "x", sizes, assignments)
        packed.append(layout.ops.narrowed(struct, operands, axes).hex())
        lines.append(f"{{ static {name} x; {' '.join(assignments)} show(x); }}")
    body = "\n".join(lines)
    (tmp_path / "show.cpp").write_text(f"""
        #include <cstdio>
        #include "ops/parameters.h"
        using namespace allreduce::ops;
        template <class T> void show(const T& x) {{
          for (size_t i = 0; i < sizeof x; ++i) printf("%02x", ((const unsigned char*)&x)[i]);
          puts("");
        }}
        int main() {{ {body} }}""")
    macros = [f"-DALLREDUCE_OPERANDS={operands}", f"-DALLREDUCE_AXES={axes}"]
    built = run([*COMPILER, "-std=c++17", f"-I{layout.SOURCES}", *macros, "show.cpp"], tmp_path)
    assert built.returncode == 0, built.stderr
    assert run([str(tmp_path / "a.out")], tmp_path).stdout.split() == packed


def test_a_kernel_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match="too large"):
        layout.ops.narrowed(layout.ops.TensorIterator(), 65, 1)
