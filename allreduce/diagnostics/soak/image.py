"""What a rank's bytes must be, before a batch and after it. This never asks the pipeline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce.diagnostics.soak.batch import Placed
from allreduce.diagnostics.soak.tapes import Tapes
from allreduce.dtypes import ITEMSIZES, numpy_dtype


class Mistake(NamedTuple):
    place: int  # Of the call in its batch.
    rank: int
    text: str


class Image:
    """A batch comes with a phase for each of its calls."""

    def __init__(self, tapes: Tapes, rank: int, ranks: int, room: int) -> None:
        self._tapes, self._rank, self._ranks = tapes, rank, ranks
        self.bytes = np.full(room, 0, np.uint8)  # Unlike zeros, it is resident from the start.
        self._bits = {dtype: self.bytes.view(f"u{size}") for dtype, size in ITEMSIZES.items()}

    def write_inputs(self, batch: Sequence[Placed], phases: Sequence[int]) -> None:
        # Guards differ between ranks, or an overrun could replace one with its like.
        self.bytes[: batch[-1].end] = (phases[0] + self._rank) % 255 + 1
        write = self._tapes.write_input
        for (call, arrays, _), phase in zip(batch, phases, strict=True):
            collective, _, dtype, _ = call.kind
            for array in arrays if collective == "allreduce_many" else arrays[:1]:
                write(self._bits[dtype][array], dtype, self._rank, phase + array.start)

    def write_results(self, batch: Sequence[Placed], phases: Sequence[int]) -> None:
        tapes = self._tapes
        for (call, arrays, _), phase in zip(batch, phases, strict=True):
            collective, _, dtype, op = call.kind
            bits, first_phase = self._bits[dtype], phase + arrays[0].start
            if collective == "broadcast":
                tapes.write_input(bits[arrays[0]], dtype, call.root, first_phase)
            elif op is None:
                for rank, part in enumerate(bits[arrays[1]].reshape(self._ranks, call.counts[0])):
                    tapes.write_input(part, dtype, rank, first_phase)
            elif collective == "reduce_scatter":
                own_phase = first_phase + self._rank * call.counts[1]
                tapes.write_result(bits[arrays[1]], dtype, op, own_phase)
            else:
                for array in arrays:
                    tapes.write_result(bits[array], dtype, op, phase + array.start)

    def compare(self, batch: Sequence[Placed], found: Any) -> list[Mistake]:
        """Return the first mistake of each call that has one."""
        differs = found != self.bytes[: found.size]
        if not differs.any():
            return []
        mistakes, start = [], 0
        for place, placed in enumerate(batch):
            if differs[start : placed.end].any():
                byte = start + int(differs[start : placed.end].argmax())
                mistakes.append(Mistake(place, self._rank, self._describe(placed, byte, found)))
            start = placed.end
        return mistakes

    def _describe(self, placed: Placed, byte: int, found: Any) -> str:
        dtype = numpy_dtype(placed.call.kind.dtype)
        element = byte // dtype.itemsize
        for number, array in enumerate(placed.arrays):
            if element in (elements := range(array.start, array.stop, array.step)):
                wrong, right = (each.view(dtype)[element] for each in (found, self.bytes))
                where = f"element {elements.index(element)} of array {number}"
                return f"{where} is {wrong}, not {right}"
        distance = byte - placed.arrays[0].start * dtype.itemsize
        return f"a guard was overwritten, {distance} bytes from the first element"
