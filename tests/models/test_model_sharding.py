"""Each rank holds its shard of a model, and neither reads nor keeps the rest."""

import gc
import itertools
import math
import os
import sys
import tracemalloc
import weakref
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_zoo import decoder_of, finished, folder_of, gguf_of, load_on

from allreduce.models import loading
from allreduce.models.checkpoint import ModelConfig
from allreduce.models.sharding import shard_model

BLOCKS = {"float16": 1, "q4_0": 32, "q6_k": 256}
formats = st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=2)


@settings(max_examples=60)
@given(
    ranks=st.integers(1, 9),
    kv_heads=st.integers(1, 12),
    group=st.integers(1, 7),
    head_dim=st.sampled_from([2, 24, 48, 64, 80, 128]),
    blocks=st.integers(1, 400),
    vocabulary=st.integers(1, 500),
    formats=st.tuples(formats, formats),
)
def test_shards_cover_everything_once_and_cut_no_block(
    ranks, kv_heads, group, head_dim, blocks, vocabulary, formats
):
    attention_block, down_block = (max(map(BLOCKS.get, each)) for each in formats)
    kv_heads *= attention_block // math.gcd(attention_block, kv_heads * group * head_dim)
    heads, feed_forward = kv_heads * group, blocks * down_block
    config = ModelConfig("llama", 2, 256, feed_forward, heads, kv_heads, head_dim, vocabulary, 64)
    dtypes = [
        (f"blk.{layer}.{name}.weight", dtype)
        for name, each in zip(("attn_output", "ffn_down"), formats, strict=True)
        for layer, dtype in enumerate(each)
    ]
    shards = [shard_model(config, dtypes, rank, ranks) for rank in range(ranks)]
    for name in ("heads", "kv_heads", "feed_forward", "vocabulary"):
        joined = itertools.chain.from_iterable(getattr(shard, name) for shard in shards)
        assert list(joined) == list(range(getattr(config, name)))
    (padded,) = {shard.padded_vocabulary for shard in shards}
    for rank, shard in enumerate(shards):
        assert {head // group for head in shard.heads} == set(shard.kv_heads)
        assert len(shard.heads) * head_dim % attention_block == 0
        assert len(shard.feed_forward) % down_block == 0
        assert shard.vocabulary == range(vocabulary)[rank * padded :][:padded]


@pytest.mark.parametrize(
    ("ranks", "kv_heads", "columns"),
    [(2, [16, 16], [5632, 5376]), (3, [11, 11, 10], [3840, 3584, 3584])],
)
def test_shards_of_a_large_model_are_nearly_equal_and_aligned(ranks, kv_heads, columns):
    config = ModelConfig("llama", 32, 4096, 11008, 32, 32, 128, 32000, 4096)
    shards = [shard_model(config, [], rank, ranks) for rank in range(ranks)]
    assert [len(shard.kv_heads) for shard in shards] == kv_heads
    assert [len(shard.feed_forward) for shard in shards] == columns


def bytes_read(path):
    counts, preadv, told = [], os.preadv, []

    def counting(*arguments):
        counts.append(preadv(*arguments))
        return counts[-1]

    with mock.patch.object(os, "preadv", counting):
        load_on("cpu", path, progress=lambda done, total: told.append(done / total))
    assert (told == sorted(told), told[0] < 0.2, told[-1]) == (True, True, 1)
    return sum(counts)


def test_each_rank_reads_only_its_part_and_tells_how_far_it_is(job):
    folder, blocks = folder_of("even"), gguf_of("even", "q4_0")
    for path, file in ((folder, folder / "model.safetensors"), (blocks, blocks)):
        assert job(2).run(bytes_read, path) == [pytest.approx(file.stat().st_size / 2, 0.02)] * 2


@mock.patch.object(loading, "_CHUNK_VALUES", 8192)
def memory_for(device, path, **options):
    """Return the bytes that a loaded model holds, and the most that the host held meanwhile."""
    load_on(device, path, **options)  # Its imports and kernels are no part of the model.
    pool = sys.modules["cupy"].get_default_memory_pool() if device == "gpu" else None
    if pool:
        gc.collect()
        before = pool.used_bytes()
    tracemalloc.start()
    try:
        model = load_on(device, path, **options)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert model.context == options["context"]
    return (pool.used_bytes() - before if pool else held), peak - held


@pytest.mark.parametrize(("quant", "weight_bytes"), [(None, 2), ("q4_0", 18 / 32)])
def test_a_rank_holds_its_shard_of_the_weights_and_of_the_cache(job, device, quant, weight_bytes):
    folder, context = folder_of("even"), 1000
    values = (folder / "model.safetensors").stat().st_size / 4
    cache = 2 * 2 * context * 2 * 64 * 2  # Keys and values, layers, tokens, heads, size, bytes.
    shard = (values * weight_bytes + cache) / 2
    options = {"quant": quant, "dtype": "float16", "context": context}
    for held, passing in job(2).run(memory_for, device, folder, **options):
        assert shard <= held < shard + (150 << 10)
        assert passing < 200 << 10  # A rank's part of the embedding alone is 256 KiB in the file.


def test_a_model_that_is_dropped_frees_its_memory_at_once(job):
    """Or the next one might not fit."""

    def is_freed(path):
        gc.disable()
        try:
            model = load_on("cpu", path)
            finished(model.generate("AB", max_tokens=3, chat=False))
            decoder = decoder_of(model)
            arrays = decoder._cache.keys, decoder._llama._weights["output.weight"].base
            references = list(map(weakref.ref, arrays))
            del model, decoder, arrays
            return [reference() is None for reference in references]
        finally:
            gc.enable()

    assert job(2).run(is_freed, folder_of("llama")) == [[True, True]] * 2
