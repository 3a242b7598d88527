"""What docs/ops.md says is what the code does."""

import inspect
import re
import sys

from support import op_bounds
from support.commands import run
from support.job import TESTS
from support.op_cases import OP_NAMES

from allreduce import ops
from allreduce.ops import op as definitions
from allreduce.ops.view import NUMBER
from allreduce.quant import FORMATS, QUANTIZABLE

PAGE = (TESTS.parent / "docs" / "ops.md").read_text()
FUNCTIONS = sorted(set(ops.__all__) - {"Quantized", "compile"})


def table(first_heading):
    """Return the cells of each row."""
    text = re.search(rf"^\| {first_heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", PAGE, re.M)[1]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def documented_calls():
    """Yield each op's name, its call, and the other cells of its row."""
    for calls, *cells in table("Call"):
        for call in quoted(calls):
            yield call.partition("(")[0], call, *cells


def call_without_out(name):
    parameters = inspect.signature(getattr(ops, name)).parameters
    assert ("out" in parameters) == (name != "set_rows"), name
    kept = [each.replace(annotation=each.empty) for each in parameters.values()]
    signature = inspect.Signature([each for each in kept if each.name != "out"])
    return name + str(signature).replace("'", '"')


def read_operands(cell):
    """Return the dtypes and formats of each operand in a cell such as "a, b: float or number"."""
    types = {word: quoted(meaning) for word, meaning in table("Type")}
    types |= {
        "float32": ["float32"],
        "number": [NUMBER],
        "blocks": definitions.QUANTIZED,
        "writable blocks": QUANTIZABLE,
    }
    operands = {}
    for names, words in (group.split(": ") for group in cell.split("; ")):
        taken = {dtype for word in words.split(" or ") for dtype in types[word]}
        operands |= dict.fromkeys(names.split(", "), taken)
    return operands


def test_every_op_is_exported_documented_and_has_cases():
    assert sorted(name for name, *_ in documented_calls()) == FUNCTIONS
    assert {name.removesuffix("_tanh") for name in definitions.OP_TABLE} == set(FUNCTIONS)
    local = {
        name for name in FUNCTIONS if isinstance(definitions.OP_TABLE[name], definitions.LocalOp)
    }
    assert set(OP_NAMES) == local


def test_the_table_of_ops():
    for name, call, operands, in_place, _ in documented_calls():
        op = definitions.OP_TABLE[name]
        assert call == call_without_out(name)
        taken = {operand: set(dtypes) for operand, dtypes in op.operands.items()}
        assert read_operands(operands) == taken, name
        arrays = [operand for operand in op.in_place if taken[operand] != {NUMBER}]
        assert in_place == ", ".join(arrays), name


def test_the_table_of_formats():
    assert table("Format") == [
        [
            f"`{name}`",
            str(block.values),
            str(block.nbytes),
            f"{8 * block.nbytes / block.values:g}",
            "yes" if block.encode else "no",
        ]
        for name, block in FORMATS.items()
    ]


def test_every_op_that_rounds_has_a_bound():
    bounded = [name for names, _ in table("Ops") for name in quoted(names)]
    assert sorted(bounded) == sorted(name for name in OP_NAMES if not op_bounds.is_exact(name))


def test_the_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    code = f"{example}\nprint(x.shape, np.isfinite(x).all())"
    outcome = run([sys.executable, "-c", code], tmp_path)
    assert outcome.stdout == "(1, 256) True\n", outcome.stderr


def test_the_example_of_compile_prints_what_its_page_says(tmp_path):
    page = (TESTS.parent / "docs/compile.md").read_text(encoding="utf-8")
    example, printed, *_ = re.findall(r"```\w*\n(.*?)```", page, re.S)
    (tmp_path / "example.py").write_text(example)
    outcome = run([sys.executable, "example.py"], tmp_path)
    assert outcome.stdout.replace(f"{tmp_path}/", "") == printed, outcome.stderr
