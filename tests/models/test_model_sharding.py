"""Each rank holds its share of a model, and neither reads nor keeps the rest."""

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

from allreduce.models import weights
from allreduce.models.checkpoint import Config
from allreduce.models.sharding import share_of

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
def test_shares_cover_everything_once_and_cut_no_block(
    ranks, kv_heads, group, head_dim, blocks, vocabulary, formats
):
    attention_block, down_block = (max(map(BLOCKS.get, each)) for each in formats)
    kv_heads *= attention_block // math.gcd(attention_block, kv_heads * group * head_dim)
    heads, feed_forward = kv_heads * group, blocks * down_block
    config = Config("llama", 2, 256, feed_forward, heads, kv_heads, head_dim, vocabulary, 64)
    dtypes = [
        (f"blk.{layer}.{name}.weight", dtype)
        for name, each in zip(("attn_output", "ffn_down"), formats, strict=True)
        for layer, dtype in enumerate(each)
    ]
    shares = [share_of(config, dtypes, rank, ranks) for rank in range(ranks)]
    for name in ("heads", "kv_heads", "feed_forward", "vocabulary"):
        joined = itertools.chain.from_iterable(getattr(share, name) for share in shares)
        assert list(joined) == list(range(getattr(config, name)))
    (padded,) = {share.padded_vocabulary for share in shares}
    for rank, share in enumerate(shares):
        assert {head // group for head in share.heads} == set(share.kv_heads)
        assert len(share.heads) * head_dim % attention_block == 0
        assert len(share.feed_forward) % down_block == 0
        assert share.vocabulary == range(vocabulary)[rank * padded :][:padded]


@pytest.mark.parametrize(
    ("ranks", "kv_heads", "columns"),
    [(2, [16, 16], [5632, 5376]), (3, [11, 11, 10], [3840, 3584, 3584])],
)
def test_shares_of_a_large_model_are_nearly_equal_and_aligned(ranks, kv_heads, columns):
    config = Config("llama", 32, 4096, 11008, 32, 32, 128, 32000, 4096)
    shares = [share_of(config, [], rank, ranks) for rank in range(ranks)]
    assert [len(share.kv_heads) for share in shares] == kv_heads
    assert [len(share.feed_forward) for share in shares] == columns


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


@mock.patch.object(weights, "_CHUNK_VALUES", 8192)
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
def test_a_rank_holds_its_share_of_the_weights_and_of_the_cache(job, device, quant, weight_bytes):
    folder, context = folder_of("even"), 1000
    values = (folder / "model.safetensors").stat().st_size / 4
    cache = 2 * 2 * context * 2 * 64 * 2  # Keys and values, layers, tokens, heads, size, bytes.
    share = (values * weight_bytes + cache) / 2
    options = {"quant": quant, "dtype": "float16", "context": context}
    for held, passing in job(2).run(memory_for, device, folder, **options):
        assert share <= held < share + (150 << 10)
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
