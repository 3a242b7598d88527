"""The search for arrays that share memory is exact, and linear for the parts of a matrix."""

import itertools
import random

import numpy as np
import pytest
from support.work import assert_linear

from allreduce.arrays import NUMPY, describe
from allreduce.comm.overlap import overlaps


def found_in(arrays, written=None):
    addresses, metas = zip(*(NUMPY.inspect(array, False) for array in arrays), strict=True)
    return sorted(overlaps([describe(meta, False) for meta in metas], addresses, written))


def bytes_of(array):
    offsets = np.tensordot(array.strides, np.indices(array.shape), 1).reshape(-1, 1)
    return set((array.ctypes.data + offsets + np.arange(array.itemsize)).flat)


def random_view(chooser, memory, shape):
    dtype = np.dtype(chooser.choice(("u1", "f2", "f4", "f4", "f8")))
    if chooser.random() < 0.25:  # Any strides at all, from any byte.
        extents = [chooser.randrange(5) for _ in range(chooser.randint(1, 3))]
        strides = [chooser.randint(-100, 100) * chooser.randint(0, 1) for _ in extents]
        return np.ndarray(extents, dtype, memory, chooser.randrange(1000, 2000), strides)
    *rows, nbytes = shape
    whole = np.ndarray((*rows, nbytes // dtype.itemsize), dtype, memory, chooser.choice((0, 0, 24)))
    index = []
    for extent in whole.shape:
        start = chooser.randrange(extent)
        stop = start + chooser.choice((1, 1, 2, extent))
        index.append(slice(start, stop, chooser.choice((1, 1, 2, 3))))
    view = np.flip(whole[tuple(index)], chooser.choice(((), 0, -1, None)))
    return view.T if chooser.random() < 0.3 else view


def test_the_search_finds_what_comparing_every_byte_does():
    memory, shared, interleaved = np.zeros(4096, np.uint8), 0, 0
    for seed in range(1000):
        chooser = random.Random(seed)
        shape = chooser.choice(((12, 96), (30, 40), (4, 5, 64), (3, 3, 4, 56)))
        arrays = [random_view(chooser, memory, shape) for _ in range(chooser.randint(2, 16))]
        written = {index for index in range(len(arrays)) if chooser.random() < 0.4}
        sets, expected = list(map(bytes_of, arrays)), []
        for pair in itertools.combinations(range(len(arrays)), 2):
            if sets[pair[0]] & sets[pair[1]]:
                expected.append(pair)
            else:
                interleaved += np.may_share_memory(*(arrays[index] for index in pair))
        shared += len(expected)
        assert found_in(arrays) == expected, seed
        assert found_in(arrays, written) == [each for each in expected if written & {*each}], seed
    assert min(shared, interleaved) > 1000


def matrix(*shape):
    return np.empty(shape, np.float32)


def rows_and_columns(n):
    x = matrix(n + 2, n + 2)
    return [part for i in range(n) for part in (x[i, i:], x[i + 1 :, i])]


PARTS = {
    "rows": lambda n: list(matrix(n, 8)),
    "columns": lambda n: list(matrix(8, n).T),
    "reversed columns": lambda n: list(matrix(8, n)[::-1, ::-1].T),
    "columns of two matrices": lambda n: [*matrix(8, n).T, *matrix(5, n + 3).T],
    "blocks of columns": lambda n: np.split(matrix(8, 3 * n), n, axis=1),
    "tiles": lambda n: [t for rows in np.split(matrix(8, 2 * n), 2) for t in np.hsplit(rows, n)],
    "a middle axis": lambda n: list(matrix(4, n, 6)[..., ::2].swapaxes(0, 1)),
    "the last of three axes": lambda n: list(matrix(4, 5, n)[:, :3].T),
    "columns in two steps": lambda n: [x[:: 2 + i % 2] for i, x in enumerate(matrix(13, n).T)],
    "rows and columns of two triangles": rows_and_columns,
}


@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_the_parts_of_a_matrix_take_linear_work(parts):
    def prepare(n):
        arrays = parts(n)
        assert found_in([*arrays, arrays[n // 2]]) == [(n // 2, len(arrays))]
        return lambda: found_in(arrays)

    assert_linear(prepare, 50)


def test_arrays_that_are_only_read_are_not_compared():
    assert_linear(lambda n: lambda: found_in([matrix(8)] * n + [matrix(8)], {n}), 50)
