"""One row of the table of ops."""

import itertools
import zlib

import numpy as np

from support.op_arrays import Array


class Case:
    """A call of an op, with a recipe in the place of each array."""

    def __init__(self, op, *args, **kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        named = (f"{name}={_label(value)}" for name, value in kwargs.items())
        self.id = "-".join([op, *map(_label, args), *named])
        self.seed = zlib.crc32(self.id.encode())

    def arguments(self, turn=0):
        """Return `args` and `kwargs`. Each turn has other values, laid out alike."""
        generator = np.random.default_rng([self.seed, turn])
        args = tuple(_build(each, generator) for each in self.args)
        kwargs = {name: _build(each, generator) for name, each in self.kwargs.items()}
        if self.op == "attention" and "length" in kwargs:
            _spoil_unused_rows(args[1:], kwargs["length"])
        return args, kwargs


def _label(value):
    if isinstance(value, list):
        return "+".join(map(str, value)) if len(value) < 5 else f"{len(value)}_arrays"
    return str(value).replace(" ", "")


def _build(value, generator):
    if isinstance(value, list):
        return [_build(each, generator) for each in value]
    return value.build(generator) if isinstance(value, Array) else value


def _spoil_unused_rows(caches, length):
    for cache in caches:
        unused = np.arange(cache.shape[-3]) >= np.asarray(length)[..., None]
        cache[np.broadcast_to(unused, cache.shape[:-2])] = np.nan


def rotate(items, *wheels, start=0):
    """Give each item the next of every wheel's values, where all combinations would be too many."""
    turning = (itertools.islice(itertools.cycle(wheel), start, None) for wheel in wheels)
    return zip(items, *turning, strict=False)
