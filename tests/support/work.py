"""Measures work by the lines of Python that it takes, which do not vary as time does."""

import sys


def lines_run(function, *arguments):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return count


def assert_linear(prepare, size):
    """`prepare(size)` returns the work. Four times the size would be 16 times it, if quadratic."""
    prepare(size // 2)()  # Whatever happens only once.
    small, large = (lines_run(prepare(each)) for each in (size, 4 * size))
    assert large < 4.6 * small, f"{small:,} lines for {size}, and {large:,} for four times as many"
