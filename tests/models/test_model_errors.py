"""Bad input is one line on every rank, whichever rank has it, and the pipeline lives on."""

import functools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from support.model_files import load_weights, save_folder
from support.model_zoo import copy_of, finished, folder_of, gguf_of, load_on
from support.ranks import Case, catch, kept_pipe

from allreduce import models
from allreduce.models import ContextFullError, ModelError
from allreduce.models.device import NumpyDevice


def refused(action, *each_ranks):
    """Each rank calls the action with its own argument, or all with the only one."""
    pipe = kept_pipe("cpu")
    error, _ = catch(Exception, action, each_ranks[pipe.rank % len(each_ranks)])
    Case.random(pipe, 100).reduce()
    (line,) = str(error).splitlines()
    return type(error), line, getattr(error, "ranks", None)


def assert_everywhere(outcomes, kind, cause):
    for found, line, _ in outcomes:
        assert found is kind, line
        assert cause in line


def assert_culprit(outcomes, culprit, kind, cause):
    found, line, _ = outcomes.pop(culprit)
    assert found is kind, line
    assert cause in line
    assert outcomes == [(ModelError, f"on rank {culprit}: {line}", [culprit])] * len(outcomes)


def load(path):
    return load_on("cpu", path)


def test_a_bad_file_on_all_ranks_or_on_one(job, tmp_path):
    good, cut, foreign = gguf_of("llama"), tmp_path / "cut.gguf", tmp_path / "foreign.gguf"
    cut.write_bytes(good.read_bytes()[:-1000])
    foreign.write_text("<html>Not found</html>")
    sharded = save_folder(tmp_path / "sharded", "qwen2", shards=2)
    (shard,) = sharded.glob("*00002-of*")
    shard.unlink()
    for bad, named in [(cut, cut), (foreign, foreign), (sharded, shard), (tmp_path / "none",) * 2]:
        outcomes = job(3).run(refused, load, bad)
        assert_everywhere(outcomes, ModelError, str(named))
        assert outcomes[0][2] == [0, 1, 2]
        assert_culprit(job(3).run(refused, load, good, bad, good), 1, ModelError, str(named))


def test_a_file_that_shrinks_while_one_rank_loads_it(job, tmp_path):
    def load_and_cut(path):
        load_on("cpu", path, progress=lambda *_: path.name == "own" and os.truncate(path, 20_000))

    own = shutil.copy(gguf_of("llama"), tmp_path / "own")
    outcomes = job(2).run(refused, load_and_cut, gguf_of("llama"), own)
    assert_culprit(outcomes, 1, ModelError, "cut short after it was opened")


def with_tensor_changed(tmp_path, name, change):
    folder = copy_of("llama", tmp_path)
    weights = load_weights(folder)
    safetensors.numpy.save_file(
        weights | {name: change(weights[name])}, folder / "model.safetensors"
    )
    return folder


def test_ranks_that_load_different_models(job, tmp_path):
    usual = {"path": folder_of("llama")}
    tuned = with_tensor_changed(tmp_path, "model.layers.1.self_attn.v_proj.weight", np.negative)
    for odd in (
        {"path": folder_of("qwen2")},
        {"path": folder_of("llama", "float16")},
        {"path": tuned},
        {"quant": "q8_0"},
        {"dtype": "float16"},
        {"context": 100},
    ):
        outcomes = job(3).run(
            refused, lambda each: load_on("cpu", **each), usual, usual, usual | odd
        )
        line = "rank 0 and rank 2 load different models, or differently"
        assert outcomes == [(ModelError, line, [2])] * 3


def test_copies_of_a_model_are_the_same_model(job, tmp_path):
    paths = folder_of("llama"), copy_of("llama", tmp_path)
    assert job(2).run(lambda: load(paths[kept_pipe("cpu").rank]).context) == [1024] * 2


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"quant": "q3"}, ValueError, "mxfp4, nvfp4, not 'q3'"),
        ({"quant": "q6_k"}, ValueError, "quant must be one of"),
        ({"dtype": "int32"}, TypeError, "dtype must be one of"),
        ({"context": 0}, ValueError, "context must be at least 1"),
        ({"context": 1.5}, TypeError, "context must be an integer"),
        ({"progress": True}, TypeError, "progress must be a function"),
        ({"path": None}, TypeError, "NoneType"),
    ],
)
def test_bad_arguments_of_load(job, options, kind, cause):
    good = {"path": folder_of("llama")}
    outcomes = job(2).run(refused, lambda each: load_on("cpu", **each), good, good | options)
    assert_culprit(outcomes, 1, kind, cause)


def test_load_needs_a_pipeline():
    with pytest.raises(TypeError, match="pipe must be a Pipeline, not str"):
        models.load(folder_of("llama"), "cpu")


def test_rows_that_are_no_whole_blocks_cannot_be_quantised(job):
    outcomes = job(2).run(
        refused, lambda path: load_on("cpu", path, quant="q4_0"), folder_of("narrow")
    )
    assert_everywhere(
        outcomes, ModelError, "ffn_down.weight have 24 values, which is no multiple of 32"
    )


def test_a_model_that_cannot_fit(job, device):
    def load_vast(path):
        load_on(device, path, context=10**13)

    assert_everywhere(
        job(2).run(refused, load_vast, folder_of("llama")), ModelError, "does not fit"
    )


def test_ranks_that_share_memory_must_fit_together(job):
    def load_in_room_for_one_shard(path):
        room = (path / "model.safetensors").stat().st_size * 3 // 4
        with mock.patch.object(NumpyDevice, "total_bytes", return_value=room):
            load_on("cpu", path, context=8)

    outcomes = job(2).run(refused, load_in_room_for_one_shard, folder_of("even"))
    assert_everywhere(outcomes, ModelError, "the device of ranks 0-1 needs")


def test_memory_that_runs_out_on_one_rank(job):
    def load_with(error):
        with mock.patch.object(NumpyDevice, "upload", side_effect=error or (lambda array: array)):
            load(path)

    path = folder_of("llama")
    outcomes = job(2).run(refused, load_with, None, MemoryError)
    assert_culprit(outcomes, 1, ModelError, "does not fit in memory: the device of ranks 0-1 needs")


@functools.cache
def kept_model(path):
    return load(path)


def refused_by_model(path, method, *each_ranks):
    """Afterwards the model holds what it held, and works."""
    model = kept_model(path)
    model.clear()
    expected = model.logits([1, 2, 3])
    outcome = refused(lambda given: getattr(model, method)(**given), *each_ranks)
    assert model.tokens == [1, 2, 3]
    model.clear()
    np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)
    return outcome


GOOD = {"generate": {"prompt": "A", "chat": False}, "logits": {"tokens": [1]}}


@pytest.mark.parametrize(
    ("method", "given", "kind", "cause"),
    [
        ("generate", {"prompt": " \n"}, ValueError, "the prompt is empty"),
        ("generate", {"prompt": []}, ValueError, "is empty"),
        ("generate", {"prompt": None}, TypeError, "a str or a list of dicts, not NoneType"),
        ("generate", {"prompt": np.arange(3)}, TypeError, "a str or a list of dicts, not ndarray"),
        ("generate", {"prompt": [{"role": "user"}]}, ValueError, "has no 'content'"),
        ("generate", {"prompt": "\udcff"}, ValueError, "not valid Unicode"),
        ("generate", {"max_tokens": -1}, ValueError, "max_tokens must be at least 0"),
        ("generate", {"chat": "no"}, TypeError, "chat must be True or False"),
        ("generate", {"temperature": np.nan}, ValueError, "temperature must be finite"),
        ("generate", {"temperature": -1}, ValueError, "temperature must not be negative"),
        ("generate", {"top_k": 0}, ValueError, "top_k must be at least 1"),
        ("generate", {"top_p": 0}, ValueError, "top_p must be above 0"),
        ("generate", {"seed": -1}, ValueError, "seed must be at least 0"),
        ("logits", {"tokens": [1, 301]}, ValueError, "token 301 is outside the vocabulary of 301"),
        ("logits", {"tokens": [-1]}, ValueError, "token -1 is outside"),
        ("logits", {"tokens": "text"}, TypeError, "a token must be an integer"),
    ],
)
def test_a_bad_argument_on_one_rank(job, method, given, kind, cause):
    good = GOOD[method]
    outcomes = job(2).run(refused_by_model, folder_of("llama"), method, good, good | given)
    assert_culprit(outcomes, 1, kind, cause)


@pytest.mark.parametrize(
    ("method", "given", "kind", "cause"),
    [
        ("generate", {"prompt": ""}, ValueError, "the prompt is empty"),
        ("generate", {"prompt": "A" * 1025, "chat": False}, ContextFullError, "1,025 are needed"),
        ("truncate", {"length": 4}, ValueError, "length is 4, but the cache holds 3 tokens"),
        ("truncate", {"length": -1}, ValueError, "length is -1"),
        ("truncate", {"length": 1.0}, TypeError, "length must be an integer"),
    ],
)
def test_a_bad_argument_on_all_ranks(job, method, given, kind, cause):
    assert_everywhere(job(2).run(refused_by_model, folder_of("llama"), method, given), kind, cause)


@pytest.mark.parametrize(
    ("method", "odd"),
    [
        ("generate", {"prompt": "B"}),
        ("generate", {"chat": True}),
        ("generate", {"max_tokens": 3}),
        ("generate", {"temperature": 1}),
        ("generate", {"top_k": 3}),
        ("logits", {"tokens": [2]}),
    ],
)
def test_ranks_that_are_asked_different_things(job, method, odd):
    good = GOOD[method]
    outcomes = job(2).run(refused_by_model, folder_of("llama"), method, good, good | odd)
    assert_everywhere(outcomes, ModelError, "rank 0 and rank 1 were given different prompts")


def test_ranks_whose_caches_differ(job):
    def go_on_from(length):
        model = load(path)
        model.logits([1, 2, 3])
        model.truncate(length)
        model.logits([4])

    path = folder_of("llama")
    assert_everywhere(job(2).run(refused, go_on_from, 1, 2), ModelError, "hold different tokens")


def generate(path):
    finished(load(path).generate("A", max_tokens=2))


def test_a_tokenizer_that_one_rank_lacks_or_has_otherwise(job, tmp_path):
    good, odd = folder_of("llama"), copy_of("llama", tmp_path)
    (odd / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
    assert_everywhere(job(2).run(refused, generate, good, odd), ModelError, "different tokenizers")
    (odd / "tokenizer.json").unlink()
    assert_culprit(job(2).run(refused, generate, good, odd), 1, ModelError, "has no tokenizer")


def test_a_template_that_fails(job, tmp_path):
    folder = copy_of("llama", tmp_path, chat_template="{{ raise_exception('no users') }}")
    assert_culprit(job(2).run(refused, generate, folder), 0, ModelError, "no users")


def test_a_template_that_writes_nothing(job, tmp_path):
    folder = copy_of("llama", tmp_path, chat_template="{# #}")
    assert_everywhere(job(2).run(refused, generate, folder), ValueError, "empty once it is encoded")


@pytest.mark.parametrize("temperature", [0, 1])
def test_damaged_weights_of_one_rank_give_an_error_and_no_text(job, device, tmp_path, temperature):
    def damage(values):
        values[-1, -1] = np.nan
        return values

    def reply(path):
        list(load_on(device, path).generate("A", chat=False, temperature=temperature))

    folder = with_tensor_changed(tmp_path, "lm_head.weight", damage)
    assert_everywhere(
        job(2).run(refused, reply, folder), ModelError, "a logit of nan after 1 tokens"
    )
