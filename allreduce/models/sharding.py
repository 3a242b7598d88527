"""Which part of a model each rank holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce.arrays import ceil_div
from allreduce.models.checkpoint import Config
from allreduce.quant import FORMATS

# In any dtype or format, rows of a multiple of this many values are aligned for the fastest loads.
_ALIGNED_COLUMNS = 256
_PACK = 8

Dtypes = Sequence[tuple[str, str]]  # Tensors' names, with what each is stored and loaded as.


@dataclass(frozen=True)
class Share:
    """Any of its ranges may be empty."""

    heads: range
    kv_heads: range
    feed_forward: range
    vocabulary: range
    padded_vocabulary: int  # The same on every rank, so that logits can be gathered.


def share_of(config: Config, dtypes: Dtypes, rank: int, ranks: int) -> Share:
    """No cut goes through a block, nor parts a query head from its KV head."""
    group = config.heads // config.kv_heads
    block = _common_block(dtypes, "attn_output.weight")
    kv_heads = _cut(config.kv_heads, block // math.gcd(block, group * config.head_dim), rank, ranks)

    is_wide = config.feed_forward >= 4 * _ALIGNED_COLUMNS * ranks
    unit = math.lcm(
        _common_block(dtypes, "ffn_down.weight"), _ALIGNED_COLUMNS if is_wide else _PACK
    )
    padded = ceil_div(config.vocabulary, ranks * _PACK) * _PACK
    return Share(
        heads=range(kv_heads.start * group, kv_heads.stop * group),
        kv_heads=kv_heads,
        feed_forward=_cut(config.feed_forward, unit, rank, ranks),
        vocabulary=range(config.vocabulary)[rank * padded : (rank + 1) * padded],
        padded_vocabulary=padded,
    )


def _common_block(dtypes: Dtypes, kind: str) -> int:
    formats = {dtype for name, dtype in dtypes if name.endswith(kind)} & FORMATS.keys()
    return math.lcm(*(FORMATS[each].values for each in formats))


def _cut(count: int, unit: int, rank: int, ranks: int) -> range:
    """Deal out whole units, of which the first ranks may get one more."""
    each, spare = divmod(ceil_div(count, unit), ranks)
    start, stop = (unit * (each * place + min(place, spare)) for place in (rank, rank + 1))
    return range(count)[start:stop]
