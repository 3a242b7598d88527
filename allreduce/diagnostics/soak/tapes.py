"""Every input and result is a stretch of an endless *tape*, and a *phase* says where it begins.

A dtype has one tape, which each rank reads from a place of its own. So the reduction over the ranks
is a tape too, and fresh data with its right result costs only a copy.
"""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from allreduce.bench.patterns import PERIOD, bits_of, draw_pattern, reduce_patterns
from allreduce.diagnostics.soak.calls import Kind
from allreduce.dtypes import numpy_dtype


class Tapes:
    """It writes to NumPy arrays of unsigned integers, which stand for a dtype's bits."""

    def __init__(self, seed: int, ranks: int, kinds: Iterable[Kind]) -> None:
        self._seed = seed
        self._places = random.Random(seed).sample(range(PERIOD), ranks)
        needed = {(kind.dtype, op) for kind in kinds for op in (None, kind.op)}
        self._tapes = {(dtype, op): self._record(dtype, op) for dtype, op in needed}

    def write_input(self, bits: Any, dtype: str, rank: int, phase: int) -> None:
        self._write(bits, dtype, None, phase + self._places[rank])

    def write_result(self, bits: Any, dtype: str, op: str, phase: int) -> None:
        self._write(bits, dtype, op, phase)

    def _write(self, bits: Any, dtype: str, op: str | None, phase: int) -> None:
        tape, phase = self._tapes[dtype, op], phase % PERIOD
        while bits.size > PERIOD:
            bits[:PERIOD] = tape[phase : phase + PERIOD]
            bits = bits[PERIOD:]
        bits[...] = tape[phase : phase + bits.size]

    def _record(self, name: str, op: str | None) -> Any:
        """Return two periods, so that a whole one follows every phase."""
        dtype = numpy_dtype(name)
        values = draw_pattern([self._seed], dtype, len(self._places), PERIOD)
        if op:
            values = reduce_patterns([np.roll(values, -place) for place in self._places], op, dtype)
        return np.tile(bits_of(values, dtype), 2)
