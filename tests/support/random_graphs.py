"""Seeded random functions of ops, with views, writes in place and collectives."""

import random

from allreduce import ops
from support.op_arrays import BF16, F16, F32, Array

WIDTH = 256
_STEPS = 24
_UNARY = (ops.tanh, ops.sigmoid, ops.relu, ops.silu, ops.gelu, ops.softmax, ops.copy)
_BINARY = (ops.add, ops.add, ops.sub, ops.mul, ops.swiglu, ops.geglu)


def random_function(seed, pipe=None):
    """Return a function and the recipes of its arguments. It does the same on every rank."""
    chooser = random.Random(seed)
    dtype, rows = chooser.choice((F32, F16, BF16)), chooser.choice((1, 2, 6, 6, 12))
    views = ("plain", "plain", "pitched", "transposed", "unaligned")
    recipes = [Array((rows, WIDTH), dtype, chooser.choice(views)) for _ in range(3)]
    recipes += [Array((WIDTH,), dtype)]
    recipes += [Array((WIDTH, WIDTH), chooser.choice((dtype, "q4_0", "q8_0")))] * 2

    def function(first, second, third, row, *matrices):
        program = _Program(seed, [first, second, third], row, matrices, pipe)
        for _ in range(_STEPS):
            program.step()
        return program.results()

    return function, recipes


class _Program:
    """All its values have one shape and dtype, so that any can meet any other."""

    def __init__(self, seed, values, row, matrices, pipe):
        self._random = random.Random(seed)
        self._values, self._row, self._matrices, self._pipe = values, row, matrices, pipe
        self._unused = []
        self._kinds = [self._unary, self._binary, self._binary, self._norm, self._gate]
        self._kinds += [self._product, self._in_place, self._shift, self._through_a_view]
        self._kinds += [self._allreduce, self._scatter_and_gather] if pipe else []

    def step(self):
        if (value := self._random.choice(self._kinds)()) is not None:
            self._values.append(value)
            self._unused.append(value)

    def results(self):
        return [*self._unused, self._pick()[..., 3:50:2]]

    def _pick(self):
        """Mostly the newest, so that chains form."""
        is_newest = self._random.random() < 0.6
        value = self._values[-1] if is_newest else self._random.choice(self._values)
        self._unused = [each for each in self._unused if each is not value]
        return value

    def _unary(self):
        return self._random.choice(_UNARY)(self._pick())

    def _binary(self):
        other = self._random.choice((self._pick, self._pick, lambda: self._row, lambda: 0.75))
        op = self._random.choice(_BINARY[:4] if other != self._pick else _BINARY)
        return op(self._pick(), other())

    def _norm(self):
        return ops.rms_norm(self._pick(), self._random.choice((None, self._row)))

    def _product(self):
        return ops.scale(ops.linear(self._pick(), self._random.choice(self._matrices)), 1 / 16)

    def _gate(self):
        x = self._pick()
        return ops.tanh(ops.reglu(*(ops.linear(x, w) for w in self._matrices)))

    def _in_place(self):
        a, b = self._pick(), self._pick()
        ops.add(a, b, out=self._random.choice((a, b, self._pick())))

    def _shift(self):
        x = self._pick()
        ops.tanh(ops.add(x[:, :-8], 1), out=x[:, 8:])

    def _through_a_view(self):
        x = self._pick()
        return ops.silu(x.reshape(len(x), 4, -1).swapaxes(1, 2)).reshape(len(x), -1)

    def _allreduce(self):
        # With tanh, since on a GPU a norm that is fused with a sum adds in another order.
        x, op = self._pick(), self._random.choice(("sum", "avg", "max"))
        total = ops.allreduce(x, self._pipe, op, out=self._random.choice((None, None, x)))
        self._values.append(ops.tanh(total))
        self._values = [each for each in self._values if each is not x]
        self._unused.append(self._values[-1])

    def _scatter_and_gather(self):
        columns = ops.repeat(self._pick().T, (self._pipe.size * WIDTH, len(self._values[0])))
        return ops.copy(
            ops.allgather(ops.reduce_scatter(columns, self._pipe), self._pipe)[:WIDTH].T
        )
