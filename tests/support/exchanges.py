"""Exchanges described by their counts, with every rank's arrays and what they must then hold."""

from typing import NamedTuple

import numpy as np

from support import reference
from support.ranks import Case
from support.seeds import next_seed

EXCHANGES = ("alltoall", "gather", "scatter", "allgather", "reduce_scatter")


class Exchange(NamedTuple):
    """One call. `counts` has each rank's entries, or for alltoall a row of them for each sender."""

    collective: str
    counts: list
    root: int = 0
    dtype: str = "float32"
    row: tuple = ()  # The shape of an entry.
    gives_counts: bool = True

    @classmethod
    def drawn(cls, collective, ranks, sizes, **fields):
        """Return a call each of whose counts is one of `sizes`. All ranks draw the same."""
        generator = np.random.default_rng(next_seed())
        counts = generator.choice(sizes, (ranks,) * (2 if collective == "alltoall" else 1))
        return cls(collective, counts.tolist(), int(generator.integers(ranks)), **fields)

    def entries(self, rank):
        """Return the length of a rank's `x`, and of its `out`."""
        if self.collective == "alltoall":
            return sum(self.counts[rank]), sum(row[rank] for row in self.counts)
        part_and_whole = self.counts[rank], sum(self.counts)
        return part_and_whole[:: 1 if "gather" in self.collective else -1]

    def keywords(self, rank):
        keywords = {"root": self.root} if self.collective in ("gather", "scatter") else {}
        if not self.gives_counts:
            return keywords
        if self.collective == "alltoall":
            received = [row[rank] for row in self.counts]
            return {"send_counts": self.counts[rank], "recv_counts": received}
        return keywords | {"counts": self.counts}

    def arrays(self):
        """Return every rank's `x`, and every rank's `out` before the call."""
        shapes = [[(n, *self.row) for n in self.entries(rank)] for rank in range(len(self.counts))]
        return [
            [reference.random_inputs(next_seed(), 1, shape, self.dtype)[0] for shape in side]
            for side in zip(*shapes, strict=True)
        ]

    def result(self, xs, outs, rank):
        def part(x, counts):
            return x[sum(counts[:rank]) :][: counts[rank]]

        match self.collective:
            case "alltoall":
                return np.concatenate(list(map(part, xs, self.counts)))
            case "scatter":
                return part(xs[self.root], self.counts)
            case "reduce_scatter":
                return reference.reduce_in_order([part(x, self.counts) for x in xs], "sum")
        is_filled = self.collective == "allgather" or rank == self.root
        return np.concatenate(xs) if is_filled else outs[rank]

    def check(self, pipe, path, strided=()):
        """Make the call on a `Pipeline`. `strided` names this rank's arrays that have gaps."""
        xs, outs = self.arrays()
        x, out = (
            laid_out(pipe, arrays, name in strided) for name, arrays in (("x", xs), ("out", outs))
        )
        method = getattr(pipe, self.collective)
        assert method(x.array, out.array, **self.keywords(pipe.rank), path=path) is out.array
        pipe.synchronize()
        x.assert_untouched()
        assert out.result().tobytes() == self.result(xs, outs, pipe.rank).tobytes(), self


def laid_out(pipe, arrays, is_strided):
    """Return the case of this rank's array: contiguous, or backwards with gaps."""
    own = arrays[pipe.rank]
    if not is_strided:
        return Case(pipe, arrays)
    stored = (*own.shape[:-1], 2 * own.shape[-1])
    return Case(
        pipe, arrays, view=lambda flat: flat.reshape(stored)[..., ::-2], length=2 * own.size
    )


def exchange_sizes(pipe, path, collective):
    # Empty, short and long segments meet in one call. The longest take several rounds.
    longest = (600_000 if pipe.device == "cpu" else 6_000_000) // pipe.size
    short, long = (0, 1, 3, 40, 1000), (0, 7, 20_000, 150_001, longest)
    for turn, sizes in enumerate([[0], short, long, short, long, [longest]]):
        dtype = ("float32", "uint8")[turn in (3, 4)]
        strided = {0: ["x"], 1: ["out"]}.get(pipe.rank, ()) if turn in (1, 2) else ()
        Exchange.drawn(collective, pipe.size, sizes, dtype=dtype).check(pipe, path, strided)
    for row in ((8,), (3, 5)):
        exchange = Exchange.drawn(collective, pipe.size, (0, 1, 9, 700), row=row)
        exchange.check(pipe, path, ["x", "out"] if pipe.rank == 1 else ())
    for count in (0, 1, 4096, 70_001) if collective in ("alltoall", "gather", "scatter") else ():
        Exchange.drawn(collective, pipe.size, [count], gives_counts=False).check(pipe, path)
