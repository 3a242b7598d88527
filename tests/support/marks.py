"""Marks some of a test's parameters `slow`, so that a bare `make test` still runs the others."""

import pytest

_ParameterSet = type(pytest.param())


def slow_except(rows, *quick):
    """Return rows for `parametrize`. Each is `slow` unless its id or a value is one of `quick`."""
    rows = list(map(_as_parameter_set, rows))
    for each in quick:
        assert any(_has(row, each) for row in rows), f"no row has {each!r}"
    return [
        row
        if any(_has(row, each) for each in quick)
        else pytest.param(*row.values, id=row.id, marks=[*row.marks, pytest.mark.slow])
        for row in rows
    ]


def _as_parameter_set(row):
    if isinstance(row, _ParameterSet):
        return row
    return pytest.param(*row) if isinstance(row, tuple) else pytest.param(row)


def _has(row, value):
    return value == row.id or value in row.values
