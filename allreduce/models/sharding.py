"""Tensor parallelism: which shard of each weight a rank holds.

As in Megatron-LM, attention and the feed-forward network each begin with column-parallel matrices,
which are split by their outputs, and end with a row-parallel one, which is split by its inputs. So
a rank computes whole heads and its own part of the feed-forward width, and one allreduce sums the
results. The embedding and the output matrix are split by vocabulary. Norms are replicated.

Those two names describe `x @ W`. Weights are stored transposed, so a column-parallel shard is a
range of a tensor's rows, and a row-parallel shard a range of its columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce.arrays import ceil_div
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, ModelConfig
from allreduce.quant import FORMATS

_COLUMN_PARALLEL = ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
_ROW_PARALLEL = ("attn_output", "ffn_down")

# In any dtype or format, rows of a multiple of this many values are aligned for the fastest loads.
_ALIGNED_COLUMNS = 256
_MIN_UNIT = 8  # In which the vocabulary and a narrow feed-forward network are split.

# Pairs of a tensor's name and a dtype that it is stored or loaded in.
TensorDtypes = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class ModelShard:
    """The heads, feed-forward columns and tokens of one rank. Any of the ranges may be empty."""

    rank: int
    heads: range
    kv_heads: range
    feed_forward: range
    vocabulary: range
    padded_vocabulary: int  # The same on every rank, so that logits can be gathered.


@dataclass(frozen=True)
class TensorShard:
    """The part of one tensor that a rank holds."""

    rows: range
    columns: range
    padding: int = 0  # Rows of zeros that follow it.


def shard_model(config: ModelConfig, dtypes: TensorDtypes, rank: int, ranks: int) -> ModelShard:
    """Return a rank's shard. No cut splits a quantised block, or a query head from its KV head."""
    group = config.heads // config.kv_heads
    block = _common_block(dtypes, "attn_output.weight")
    head_unit = block // math.gcd(block, group * config.head_dim)
    kv_heads = _split(config.kv_heads, head_unit, rank, ranks)

    is_wide = config.feed_forward >= 4 * _ALIGNED_COLUMNS * ranks
    column_unit = math.lcm(
        _common_block(dtypes, "ffn_down.weight"), _ALIGNED_COLUMNS if is_wide else _MIN_UNIT
    )
    padded = ceil_div(config.vocabulary, ranks * _MIN_UNIT) * _MIN_UNIT
    return ModelShard(
        rank=rank,
        heads=range(kv_heads.start * group, kv_heads.stop * group),
        kv_heads=kv_heads,
        feed_forward=_split(config.feed_forward, column_unit, rank, ranks),
        vocabulary=range(config.vocabulary)[rank * padded : (rank + 1) * padded],
        padded_vocabulary=padded,
    )


def shard_tensor(
    config: ModelConfig, shard: ModelShard, name: str, shape: tuple[int, int]
) -> TensorShard | None:
    """Return the part of a tensor that belongs to a shard, or None if the rank does without it."""
    rows, columns = map(range, shape)
    if name in (EMBEDDING, OUTPUT):
        # The embedding has one more row of zeros, which stands for the tokens of other ranks.
        padding = shard.padded_vocabulary - len(shard.vocabulary) + (name == EMBEDDING)
        return TensorShard(shard.vocabulary, columns, padding)
    *_, module, kind = name.split(".")
    if module in _COLUMN_PARALLEL:
        outputs = _own_features(config, shard, module)
        return TensorShard(outputs, columns) if kind == "weight" else TensorShard(rows, outputs)
    if module in _ROW_PARALLEL and kind == "weight":
        return TensorShard(rows, _own_features(config, shard, module))
    if module in _ROW_PARALLEL and shard.rank != 0:
        return None  # Only rank 0 adds the bias, so that the sum has it once.
    return TensorShard(rows, columns)


def _own_features(config: ModelConfig, shard: ModelShard, module: str) -> range:
    """Return a rank's outputs of a column-parallel matrix, or its inputs of a row-parallel one."""
    if module.startswith("ffn_"):
        return shard.feed_forward
    heads = shard.kv_heads if module in ("attn_k", "attn_v") else shard.heads
    return range(heads.start * config.head_dim, heads.stop * config.head_dim)


def _common_block(dtypes: TensorDtypes, suffix: str) -> int:
    """Return the fewest values that are whole blocks in every tensor whose name ends so."""
    formats = {dtype for name, dtype in dtypes if name.endswith(suffix)} & FORMATS.keys()
    return math.lcm(*(FORMATS[each].values for each in formats))


def _split(count: int, unit: int, rank: int, ranks: int) -> range:
    """Return a rank's part of `range(count)` in whole units. The first ranks may get one more."""
    each, spare = divmod(ceil_div(count, unit), ranks)
    start, stop = (unit * (each * index + min(index, spare)) for index in (rank, rank + 1))
    return range(count)[start:stop]
