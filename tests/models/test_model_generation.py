"""A loaded model: its replies, its cache, its draws, and what a token costs."""

import collections
import contextlib
import json
import subprocess
from types import MappingProxyType
from unittest import mock

import numpy as np
import pytest
from support.graphs import graph_launches
from support.model_references import relative_error, with_greedy_tokens
from support.model_zoo import (
    copy_of,
    decoder_of,
    finished,
    folder_of,
    gguf_of,
    load_on,
    random_tokens,
    reply_to,
)
from support.paths import skip_without_nccl
from support.ranks import catch, kept_pipe, open_pipe

from allreduce import models
from allreduce.compiler.trace import Trace
from allreduce.models import ContextFullError
from allreduce.models.generation import Sampling

HELLO = "Hello world, is the user in the world?"


def spying(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def test_a_reply_is_the_greedy_tokens_of_transformers(job, device):
    folder = folder_of("llama")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": HELLO}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = with_greedy_tokens(folder, prompt, 12)[len(prompt) :]
    expected = prompt, tokens, tokenizer.decode(tokens, skip_special_tokens=True), False
    assert job(2).run(reply_to, device, folder, HELLO, max_tokens=12) == [expected] * 2


def reply_with_options(folder, **options):
    with open_pipe("gpu", **options) as pipe:
        reply = models.load(folder, pipe).generate(HELLO, max_tokens=6, temperature=1, seed=1)
        return finished(reply).tokens


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"path": "nccl"}, {"path": "mpi"}, {"transport": "pinned"}])
def test_a_pipeline_with_a_path_or_transport_of_its_own(job, options):
    skip_without_nccl(job(2), options.get("path"))
    replies = (job(2).run(reply_with_options, folder_of("llama"), **each) for each in (options, {}))
    assert next(replies) == next(replies)


def test_kinds_of_prompt(job, tmp_path):
    def prompts(templated, plain):
        model = load_on("cpu", templated)
        messages = (MappingProxyType({"role": "system", "content": "A"}),)
        assert finished(model.generate("A", max_tokens=0, chat=False)).tokens == []
        replies = model.generate(messages), load_on("cpu", plain).generate("<|im_end|>A")
        return [reply.prompt for reply in replies]

    plain = copy_of("llama", tmp_path, chat_template=None)
    for chat, text in job(2).run(prompts, gguf_of("llama"), plain):
        assert (chat[:3], text) == ([298, *b"sy"], [299, *b"A"])


def test_a_stop_token_ends_the_reply_and_is_no_part_of_it(job, tmp_path):
    folder = copy_of("llama", tmp_path)
    (_, tokens, _, _), _ = job(2).run(reply_to, "cpu", folder, HELLO, max_tokens=8, chat=False)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[5]]}))
    for _, kept, _, has_stopped in job(2).run(
        reply_to, "cpu", folder, HELLO, max_tokens=10**30, chat=False
    ):
        assert (kept, has_stopped) == (tokens[: tokens.index(tokens[5])], True)


def test_only_one_rank_renders_a_template_that_tells_the_time(job, tmp_path):
    def prompt_and_sandboxes(folder):
        with mock.patch.object(subprocess, "run", wraps=subprocess.run) as sandbox:
            return bytes(reply_to("cpu", folder, HELLO, max_tokens=2)[0]), sandbox.call_count

    folder = copy_of("llama", tmp_path, chat_template="{{ strftime_now('%f') | join('.') }}")
    prompts, sandboxes = zip(*job(3).run(prompt_and_sandboxes, folder), strict=True)
    assert (len(set(prompts)), prompts[0].count(b"."), sandboxes) == (1, 5, (1, 0, 0))


def cut_back_and_clear(device, folder):
    model, tokens = load_on(device, folder), random_tokens(24)
    expected = model.logits(tokens)
    model.truncate(10)
    model.logits(reversed(tokens))
    model.truncate(10)
    assert model.tokens == tokens[:10]
    assert relative_error(model.logits(np.array(tokens[10:])), expected[10:]) < 1e-4
    model.tokens.clear()  # It is a copy.
    assert repr(model) == f"<Model {folder}, 24 of 1024 tokens>"
    model.clear()
    assert model.logits([]).shape == (0, 301)
    assert relative_error(model.logits(tokens[:1]), expected[:1]) < 1e-4


def test_the_cache_can_be_cut_back_and_cleared(job, device):
    job(2).run(cut_back_and_clear, device, folder_of("llama"))


def reuse_beginnings(folder):
    """Every token that is computed leaves a row in the cache, which shows if it is done again."""
    model, fresh = load_on("cpu", folder), load_on("cpu", folder)
    keys = decoder_of(model)._cache.keys
    for prompt, kept in [("ABCDEFGH", 0), ("ABCDEFGH", 7), ("ABCDEXYZ", 5), ("ABC", 2), ("XBC", 0)]:
        before = keys.copy()
        keys[...] = np.nextafter(before, np.inf)
        marked = keys.copy()
        reply = finished(model.generate(prompt, max_tokens=4, chat=False))
        assert (keys != marked).any(axis=(0, 2, 3)).argmax() == kept
        assert model.tokens == reply.prompt + reply.tokens[:-1]
        fresh.clear()
        assert reply.tokens == finished(fresh.generate(prompt, max_tokens=4, chat=False)).tokens


def test_what_the_cache_holds_of_a_prompt_is_not_computed_again(job):
    job(2).run(reuse_beginnings, folder_of("llama"))


def test_replies_may_take_turns(job):
    def take_turns(folder):
        model, prompts = load_on("cpu", folder), ("ABCD", "ABXY")
        alone = [finished(model.generate(each, max_tokens=6, chat=False)) for each in prompts]
        mixed = [model.generate(each, max_tokens=6, chat=False) for each in prompts]
        for reply in mixed * 7:
            next(reply, None)
        assert [reply.tokens for reply in mixed] == [reply.tokens for reply in alone]

    job(2).run(take_turns, folder_of("llama"))


def fill_the_context(device, folder):
    roomy, model = load_on(device, folder), load_on(device, folder, context=16)
    expected = finished(roomy.generate("ABCDEFGH", max_tokens=9, chat=False))
    reply = model.generate("ABCDEFGH", max_tokens=None, chat=False)
    error, _ = catch(ContextFullError, list, reply)
    assert "the context is full: it holds 16 tokens, and 17 are needed" in str(error)
    assert reply.tokens == expected.tokens
    assert reply.text.rstrip("\ufffd") == expected.text.rstrip("\ufffd")  # But half a character.

    catch(ContextFullError, model.generate, "X" * 17, chat=False)
    assert model.tokens == roomy.tokens
    for each in (model, roomy):
        each.truncate(12)
    catch(ContextFullError, model.logits, range(5))
    assert relative_error(model.logits(range(4)), roomy.logits(range(4))) < 1e-4


def test_a_full_context_is_an_error_that_loses_nothing(job, device):
    job(2).run(fill_the_context, device, folder_of("llama"))


def count_work(device, folder):
    """Return how often each thing happens in 20 steps, in a short context and then a long one."""
    decoder, counts = decoder_of(load_on(device, folder)), collections.Counter()
    decoder.candidates([1], 1)
    for sequence in (random_tokens(24), random_tokens(512 + 24)):
        decoder.candidates(sequence, 1)
        launches = graph_launches()
        with contextlib.ExitStack() as stack:
            spies = {"traces": spying(Trace, "run")} | (gpu_spies() if device == "gpu" else {})
            spies = {name: stack.enter_context(spy) for name, spy in spies.items()}
            for token in range(10):
                sequence.append(token)
                decoder.candidates(sequence, 1)
        counts.update({name: spy.call_count for name, spy in spies.items()})
        if device == "gpu":
            counts["graph launches"] += graph_launches() - launches
    return dict(counts)


def gpu_spies():
    from allreduce.devices.graphs import CudaGraph

    return {"captures": spying(CudaGraph, "capture")}


def test_a_token_is_one_launch_however_long_the_context(job, device):
    on_gpu = {"graph launches": 20, "captures": 0} if device == "gpu" else {}
    assert job(2).run(count_work, device, folder_of("llama")) == [{"traces": 0} | on_gpu] * 2


def test_a_token_runs_none_of_the_models_python(job):
    def count_forwards(folder):
        model = load_on("cpu", folder)
        finished(model.generate("A", max_tokens=1, chat=False))
        with spying(type(decoder_of(model)._llama), "forward") as forward:
            reply = finished(model.generate("B", max_tokens=10, chat=False))
        return len(reply.tokens), forward.call_count

    assert job(2).run(count_forwards, folder_of("llama")) == [(10, 0)] * 2


def draw(device, folder):
    model = load_on(device, folder)

    def tokens(**settings):
        return finished(model.generate("ABCDEFGH", max_tokens=8, chat=False, **settings)).tokens

    greedy, seeded = tokens(), tokens(temperature=1, seed=1)
    assert seeded == tokens(temperature=1, seed=1 + kept_pipe(device).rank)  # Rank 0's counts.
    assert greedy != seeded != tokens(temperature=1, seed=2)
    for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}):
        assert tokens(**{"temperature": 1} | narrow) == greedy
    assert tokens(temperature=1, seed=1, top_k=10**9) == seeded

    few = tokens(temperature=100, top_k=3, seed=0)
    model.clear()
    logits = model.logits([*b"ABCDEFGH", *few[:-1]])[-len(few) :]
    assert {(row > row[token]).sum() for row, token in zip(logits, few, strict=True)} == {0, 1, 2}

    unseeded = [tuple(tokens(temperature=5)) for _ in range(3)]
    assert len(set(unseeded)) > 1
    return seeded, unseeded


def test_draws_follow_the_seed_and_are_the_same_on_all_ranks(job, device):
    first, second = job(2).run(draw, device, folder_of("llama"))
    assert first == second


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({"temperature": 1}, [8, 4, 2, 1, 0]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 0]),
        ({"temperature": 1, "top_p": 0.79}, [8, 4, 0, 0, 0]),
        ({"temperature": 1, "top_p": 0.81}, [8, 4, 2, 0, 0]),
    ],
)
def test_the_distribution_of_draws(settings, odds):
    sampling, count = Sampling(**settings), 1000
    logits = np.float32([*np.log([8, 4, 2, 1]) + 1000, -np.inf])
    evenly = mock.Mock(random=iter(np.arange(count) / count).__next__)
    draws = [sampling.draw(logits, evenly) for _ in range(count)]
    assert np.bincount(draws, minlength=5) == pytest.approx(
        count * np.divide(odds, sum(odds)), abs=1.5
    )
