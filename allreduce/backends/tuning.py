"""What `allreduce tune` found to be quickest on this machine, as `auto` reads it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Algorithm(NamedTuple):
    path: str
    copy_engines: bool = False


class Band(NamedTuple):
    """The sizes from one crossover to the next."""

    from_bytes: int
    ranking: tuple[Algorithm, ...]  # The quickest first: a call may not be allowed to take it.


# Bands by rising size, for each transport and for "float32" and "bfloat16". The latter stands for
# the 16-bit floats, which ring and nccl widen, and the former for everything else.
Tuning = Mapping[tuple[str, str], Sequence[Band]]


def ranking_for(
    tuning: Tuning, transport: str, itemsize: int, nbytes: int
) -> tuple[Algorithm, ...]:
    bands = tuning.get((transport, "bfloat16" if itemsize == 2 else "float32"), ())
    return next((band.ranking for band in reversed(bands) if band.from_bytes <= nbytes), ())
