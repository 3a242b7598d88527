"""Models give transformers' logits, however they are stored, split and run."""

from unittest import mock

import gguf
import numpy as np
import pytest
from support.model_files import convert_to_gguf, encode
from support.model_references import (
    reference_logits,
    relative_error,
    with_greedy_tokens,
    with_matrices_changed,
)
from support.model_zoo import (
    decoder_of,
    finished,
    folder_of,
    gguf_of,
    load_on,
    random_tokens,
    vocabulary_of,
)

from allreduce.models import loading

TOLERANCES = {"float32": 1e-3, "float16": 6e-3, "bfloat16": 5e-2}
PROMPT, STEPS = 24, 4
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_cpu(*values):
    return pytest.param("cpu", *values)


def on_both(*values):
    return on_cpu(*values), pytest.param("gpu", *values, marks=pytest.mark.gpu)


def logits_at_once_and_singly(device, path, sequence, **options):
    """Return all logits at once, and the last `STEPS` as decoding finds them, with its choices."""
    with mock.patch.object(loading, "_CHUNK_VALUES", 20_000):  # So that a matrix takes several.
        model = load_on(device, path, **options)
    at_once = model.logits(sequence)
    assert (at_once.dtype, model.tokens) == (np.float32, sequence)
    decoder, vocabulary = decoder_of(model), at_once.shape[1]
    beginnings = [sequence[: len(sequence) - back] for back in reversed(range(STEPS))]

    model.clear()
    singly = np.full((STEPS, vocabulary), np.nan, np.float32)
    for row, beginning in zip(singly, beginnings, strict=True):
        tokens, logits = decoder.candidates(beginning, vocabulary)
        assert (np.diff(logits) <= 0).all()
        row[tokens] = logits
    greedy = [int(decoder.candidates(beginning, 1).tokens[0]) for beginning in beginnings]
    return at_once, singly, greedy


def check(job, device, path, reference, length=PROMPT, tolerance=TOLERANCES["float32"], **options):
    """`reference` is a folder with the values that the model at `path` should compute with."""
    sequence = with_greedy_tokens(reference, random_tokens(length, vocabulary_of(reference)), STEPS)
    expected = reference_logits(reference, sequence[:-1])
    first, *others = job.run(logits_at_once_and_singly, device, path, sequence[:-1], **options)
    at_once, singly, greedy = first
    errors = relative_error(at_once, expected), relative_error(singly, expected[-STEPS:])
    print(f"relative errors: {errors[0]:.1e} at once, {errors[1]:.1e} singly")
    assert all(error < tolerance for error in errors)
    if tolerance == TOLERANCES["float32"]:
        assert greedy == sequence[-STEPS:]
    for other in others:  # Or the ranks could choose different tokens.
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize(
    ("device", "name", "stored", "ranks"),
    [
        on_cpu("llama", folder_of, 1),
        *on_both("llama", folder_of, 2),
        on_cpu("llama", gguf_of, 3),
        on_cpu("llama3", folder_of, 4),
        *on_both("llama3", gguf_of, 2),
        *on_both("qwen2", folder_of, 2),
        on_cpu("qwen2", gguf_of, 4),
        on_cpu("qwen3", folder_of, 3),
        *on_both("qwen3", gguf_of, 2),
        *on_both("narrow", folder_of, 4),
    ],
)
def test_architectures(job, device, name, stored, ranks):
    check(job(ranks), device, stored(name), folder_of(name))


@pytest.mark.parametrize(("device", "length"), [on_cpu(513), *on_both(512 + PROMPT)])
def test_a_prompt_of_several_batches(job, device, length):
    check(job(2), device, folder_of("llama"), folder_of("llama"), length=length)


def test_a_split_gguf_file(job, tmp_path):
    first = convert_to_gguf(folder_of("qwen2"), tmp_path / "split.gguf", shards=3)
    check(job(2), "cpu", first, folder_of("qwen2"))


@pytest.mark.parametrize(
    ("device", "name", "dtype"),
    [*on_both("even", "float16"), on_cpu("qwen3", "float16"), *on_both("llama3", "bfloat16")],
)
def test_half_precision(job, device, name, dtype):
    """A GPU takes the file's type unasked."""
    folder, asked = folder_of(name, dtype), dtype if device == "cpu" else None
    check(job(2), device, folder, folder, tolerance=TOLERANCES[dtype], dtype=asked)


def test_the_cpu_widens_half_precision_unasked(job):
    folder = folder_of("llama3", "bfloat16")
    check(job(2), "cpu", folder, folder)


def rounded(name, target, *formats):
    """Return the model as llama.cpp's own Python quantises it, to each format in turn."""

    def change(values):
        for kind in (gguf.GGMLQuantizationType[each.upper()] for each in formats):
            values = gguf.dequantize(gguf.quantize(values, kind), kind)
        return values

    return with_matrices_changed(folder_of(name), target, change)


@pytest.mark.parametrize(
    ("name", "stored", "quant", "ranks"),
    [
        ("llama3", None, "q8_0", 2),
        ("qwen3", None, "MXFP4", 4),
        ("qwen2", "q4_0", None, 3),
        ("llama", "q8_0", "q4_0", 2),
    ],
)
def test_quantised_weights(job, tmp_path, name, stored, quant, ranks):
    path = gguf_of(name, stored) if stored else folder_of(name)
    reference = rounded(name, tmp_path, *filter(None, (stored, quant)))
    check(job(ranks), "cpu", path, reference, quant=quant)


def test_large_blocks_that_cannot_be_written(job, tmp_path):
    def change(values):
        return gguf.dequantize(encode(values, "q6_k"), gguf.GGMLQuantizationType.Q6_K)

    reference = with_matrices_changed(folder_of("wide"), tmp_path, change)
    check(job(3), "cpu", gguf_of("wide", "q6_k"), reference)


@pytest.mark.parametrize(("ranks", "is_stored"), [(1, False), (2, True)])
def test_q4_0_in_float16_with_rows_of_whole_tiles(job, device, tmp_path, ranks, is_stored):
    path, quant = (gguf_of("even", "q4_0"), None) if is_stored else (folder_of("even"), "q4_0")
    reference, tolerance = rounded("even", tmp_path, "q4_0"), TOLERANCES["float16"]
    check(job(ranks), device, path, reference, tolerance=tolerance, quant=quant, dtype="float16")


@pytest.fixture(scope="module")
def smol_lm():
    """Fetched without the package, whose own faults must not make a test skip."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return hub.snapshot_download(SMOL_LM, allow_patterns=files)
    except Exception as error:  # Its HTTP clients and its own errors shard no base.
        pytest.skip(f"{SMOL_LM} cannot be downloaded: {str(error).splitlines()[:1]}")


def answer(device, question):
    model = load_on(device, SMOL_LM, dtype="float32", context=128)
    reply = finished(model.generate(question, max_tokens=32))
    model.clear()
    return reply.prompt, reply.tokens, reply.text, model.logits(reply.prompt + reply.tokens[:-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.huge) for n in (1, 3, 4))]
)
def test_a_real_model(job, device, smol_lm, ranks):
    question = "Why is the sky blue?"
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smol_lm)
    chat = [{"role": "user", "content": question}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    first, *others = job(ranks).run(answer, device, question)
    prompt, tokens, text, logits = first
    assert (prompt, len(tokens), text) == (asked, 32, tokenizer.decode(tokens))
    expected = reference_logits(smol_lm, prompt + tokens[:-1])
    print(f"relative error: {relative_error(logits, expected):.1e}")
    assert relative_error(logits, expected) < TOLERANCES["float32"]
    # Each is transformers' choice after those before it, so they are its greedy tokens.
    assert tokens == expected[-32:].argmax(axis=1).tolist()
    for other in others:
        np.testing.assert_equal(other, first)
