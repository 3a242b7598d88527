"""Times compiled functions against the same with one switch off, or not compiled at all.

These are whole calls from Python, so the time of tracing counts wherever the GPU waits for it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from allreduce import ops
from allreduce.bench.ops import data
from allreduce.bench.ops.cases import shrunk
from allreduce.bench.ops.devices import Device
from allreduce.bench.ops.report import Comparison
from allreduce.bench.ops.works import EPS, Operand
from allreduce.bench.sweep import SAMPLES
from allreduce.bench.timers import race
from allreduce.quant import FORMATS

# Of a 7B Llama.
_BLOCKS, _WIDTH, _HIDDEN = 32, 4096, 11008
_ADDS = 8
_CALLS = 20

_WAYS: dict[str, Mapping[str, bool] | None] = {
    "compiled": {},
    "eager": None,
    "fuse=False": {"fuse": False},
    "graphs=False": {"graphs": False},
    "dependent_launch=False": {"dependent_launch": False},
    "retrace=False": {"retrace": False},
}


def compare_compiled(device: Device, size: int, iterations: int | None) -> Iterator[Comparison]:
    maker = data.Maker(device.module)
    compare = functools.partial(_compare, device, iterations or _CALLS)
    pairs = [("compiled", "eager"), ("fuse=False", "eager"), ("compiled", "fuse=False")]
    if device.gpu is not None:
        pairs += [("compiled", "graphs=False"), ("compiled", "dependent_launch=False")]
    yield from compare(
        "feed_forward", *_feed_forward(maker, size), [*pairs, ("retrace=False", "compiled")]
    )
    yield from compare("add_chain", *_add_chain(maker, size), [("compiled", "fuse=False")])


def _feed_forward(maker: data.Maker, size: int) -> tuple[Callable[[Any], Any], Any]:
    block = FORMATS["q4_0"]
    hidden = shrunk(_HIDDEN // block.values, size) * block.values

    def matrix(outputs: int, columns: int) -> ops.Quantized:
        shape = outputs, columns // block.values * block.nbytes
        return ops.Quantized(maker.input(Operand("uint8", shape, "q4_0")), "q4_0")

    layers = [
        (
            maker.input(Operand("float32", (_WIDTH,))),
            matrix(hidden, _WIDTH),
            matrix(hidden, _WIDTH),
            matrix(_WIDTH, hidden),
        )
        for _ in range(shrunk(_BLOCKS, size))
    ]

    def feed_forward(x: Any) -> Any:
        for weight, gate, up, down in layers:
            normed = ops.rms_norm(x, weight, EPS)
            gated = ops.swiglu(ops.linear(normed, gate), ops.linear(normed, up))
            x = ops.add(x, ops.linear(gated, down))
        return x

    return feed_forward, maker.input(Operand("float32", (1, _WIDTH)))


def _add_chain(maker: data.Maker, size: int) -> tuple[Callable[[Any], Any], Any]:
    """Each array is a quarter of the size, and all of them differ."""
    first, *others = (maker.input(Operand("float32", (size // 16,))) for _ in range(_ADDS + 1))
    return lambda x: functools.reduce(ops.add, others, x), first


def _compare(
    device: Device,
    calls: int,
    case: str,
    function: Callable[[Any], Any],
    x: Any,
    pairs: Sequence[tuple[str, str]],
) -> Iterator[Comparison]:
    ways = {
        way: function if (switches := _WAYS[way]) is None else ops.compile(function, **switches)
        for pair in pairs
        for way in pair
    }
    timers = [device.clock.timer(functools.partial(each, x), calls) for each in ways.values()]
    times = dict(zip(ways, race(timers, SAMPLES), strict=True))
    expected = data.on_host(function(x))
    # NaN equals nothing, so two spoilt results do not pass.
    is_right = {way: np.array_equal(data.on_host(each(x)), expected) for way, each in ways.items()}
    for way, baseline in pairs:
        wrong = not (is_right[way] and is_right[baseline])
        yield Comparison(
            case, "float32", x.shape, 1, way, times[way], baseline, times[baseline], wrong
        )
