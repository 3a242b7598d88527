"""Reading and writing models: GGUF files, Hugging Face folders, and a stand-in for the hub."""

import dataclasses
import json
import os
import random
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors as hub_errors
from support.model_files import LLAMA3_SCALING, convert_to_gguf, load_weights, save_folder

from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, ModelConfig
from allreduce.models.files import gguf_writer, open_checkpoint, write_gguf
from allreduce.models.files.huggingface import read_config
from allreduce.quant import FORMATS

TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 64,
    "vocab_size": 11,
}
WIDE = TINY | {"hidden_size": 512}  # A row of the embedding has two of the largest blocks.
INDEX = "model.safetensors.index.json"
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture
def folder(tmp_path):
    return save_folder(tmp_path / "my model", "qwen3", **TINY)


@pytest.fixture
def file(folder):
    return convert_to_gguf(folder, folder.with_suffix(".gguf"), formats="q8_0")


def whole(tensor):
    return tensor.read(*map(range, tensor.shape))


def contents(checkpoint):
    return {name: (each.dtype, whole(each).tobytes()) for name, each in checkpoint.tensors.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(model, *causes):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(model)
    (line,) = str(caught.value).splitlines()
    assert all(cause in line for cause in causes), line


@pytest.mark.parametrize(
    ("architecture", "dtype", "shards", "options"),
    [
        ("llama", "float32", 1, {"attention_bias": True, "mlp_bias": True}),
        ("llama", "bfloat16", 3, {"rope_scaling": LLAMA3_SCALING}),
        ("qwen2", "float16", 2, {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("qwen3", "bfloat16", 1, {"tie_word_embeddings": True}),
    ],
)
def test_a_folder_and_its_gguf_hold_the_same_model(tmp_path, architecture, dtype, shards, options):
    folder = save_folder(tmp_path, architecture, dtype=dtype, shards=shards, **TINY, **options)
    saved = open_checkpoint(folder)
    converted = open_checkpoint(convert_to_gguf(folder, tmp_path / "m.gguf", shards=shards))

    divisors = saved.config.rope_divisors
    assert saved.config == ModelConfig(
        architecture, 1, 32, 64, 4, 2, 8, 11, 256, rope_divisors=divisors
    )
    assert converted.config == dataclasses.replace(
        saved.config,
        eps=pytest.approx(1e-5),
        rope_pairing="adjacent" if architecture == "llama" else "halves",
        rope_divisors=pytest.approx(divisors),
    )
    assert bool(divisors) == ("rope_scaling" in options)
    assert saved.text == folder
    assert saved.tensors.keys() == converted.tensors.keys()
    assert len(saved.tensors) == len(load_weights(folder))
    for name, tensor in saved.tensors.items():
        values = whole(tensor)
        assert tensor.dtype == values.dtype.name == dtype
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            heads = values.reshape(-1, 8, 32 if name.endswith("weight") else 1)
            values = heads[:, [0, 4, 1, 5, 2, 6, 3, 7]].reshape(tensor.shape)
        np.testing.assert_array_equal(whole(converted.tensors[name]), values.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FORMATS])
def test_any_part_of_any_type_is_read_and_written(tmp_path, dtype):
    folder = save_folder(tmp_path, "qwen2", **WIDE, tie_word_embeddings=True)
    path = convert_to_gguf(folder, tmp_path / "m.gguf", formats={EMBEDDING: dtype}.get)
    checkpoint = open_checkpoint(path)
    tensor = checkpoint.tensors[EMBEDDING]
    (expected,) = (each.data for each in gguf.GGUFReader(path).tensors if each.name == EMBEDDING)
    expected = expected.view(np.uint8)
    half = expected.shape[1] // 2

    assert (tensor.dtype, tensor.shape) == (dtype, (11, 512))
    assert whole(tensor).dtype.name == ("uint8" if dtype in FORMATS else dtype)
    for rows, columns, part in [
        (range(3, 9), range(512), np.s_[3:9]),
        (range(2, 11), range(256, 512), np.s_[2:, half:]),
        (range(4, 4), range(512), np.s_[:0]),
        (range(4, 4), range(256), np.s_[:0, :half]),
        (range(11), range(256, 256), np.s_[:, :0]),
    ]:
        np.testing.assert_array_equal(tensor.read(rows, columns).view(np.uint8), expected[part])

    alone = dataclasses.replace(checkpoint, tensors={EMBEDDING: tensor})
    write_gguf(alone, tmp_path / "out.gguf")
    written = gguf.GGUFReader(tmp_path / "out.gguf")
    assert written.tensors[0].data.tobytes() == expected.tobytes()
    file_type = gguf.LlamaFileType(written.fields["general.file_type"].contents())
    assert written.tensors[0].tensor_type.name in file_type.name


def reads_so_far():
    """Return the bytes and the calls, this function's own included."""
    with Path("/proc/self/io").open("rb", buffering=0) as counters:
        text = counters.read(4096)
    fields = dict(line.split(b": ") for line in text.splitlines())
    return np.array([int(fields[b"rchar"]), int(fields[b"syscr"])]), np.array([len(text), 1])


@pytest.mark.parametrize(("columns", "expected"), [(range(64), [340, 1]), (range(32), [170, 5])])
def test_only_the_bytes_asked_for_are_read(file, columns, expected):
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    tensor = open_checkpoint(file).tensors[DOWN]
    before, own = reads_so_far()
    tensor.read(range(10, 15), columns)
    after, _ = reads_so_far()
    assert (after - before - own).tolist() == expected
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors


def test_a_read_outside_the_tensor_or_the_file_raises(file):
    tensor = open_checkpoint(file).tensors[DOWN]
    for rows, columns in [
        (range(33), range(64)),
        (range(0, 4, 2), range(64)),
        (range(1), range(9)),
    ]:
        with pytest.raises(ValueError, match=r"no part of|not whole q8_0 blocks"):
            tensor.read(rows, columns)
    os.truncate(file, tensor.offset + 100)
    with pytest.raises(ModelError, match="cut short after it was opened"):
        whole(tensor)


def test_any_file_of_a_model_names_it(folder, tmp_path):
    convert_to_gguf(folder, tmp_path / "m.gguf", shards=3)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    expected = contents(open_checkpoint(folder))
    for path in (config, folder / "model.safetensors", tmp_path / "m-00002-of-00003.gguf"):
        assert contents(open_checkpoint(str(path))) == expected


def test_metadata_is_plain_values(folder, tmp_path):
    extra = {"words": ["é", ""], "scores": [0.5, -2.0], "kinds": [1, -1], "flag": True, "id": 7}
    text = open_checkpoint(convert_to_gguf(folder, tmp_path / "m.gguf", metadata=extra)).text
    assert json.dumps({key: text[key] for key in extra}) == json.dumps(extra)


def test_absent_keys_have_the_defaults_of_transformers(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"model_type": "llama"}')
    assert read_config(path).config == ModelConfig(
        "llama", 32, 4096, 11008, 32, 32, 128, 32000, 2048, 1e-6
    )
    edit_json(path, model_type="qwen3", num_attention_heads=64)
    assert read_config(path).config == ModelConfig(
        "qwen3", 32, 4096, 22016, 64, 32, 128, 151936, 32768, 1e-6
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling(folder, key):
    edit_json(folder / "config.json", **{key: LLAMA3_SCALING | {"rope_theta": 625}})
    # In 64 positions the pairs turn 10.2, 2.04, 0.41 and 0.08 times.
    expected = [1, 0.2 * (0.125 + 0.875 * (2.037183 - 1) / 3), 0.04 / 8, 0.008 / 8]
    assert open_checkpoint(folder).config.rope_frequencies() == pytest.approx(expected)


def test_harmless_tensors_and_settings_are_left_out(folder):
    weights = load_weights(folder)
    harmless = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}
    safetensors.numpy.save_file(weights | harmless, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True, use_sliding_window=True)
    tensors = open_checkpoint(folder).tensors
    assert OUTPUT not in tensors
    np.testing.assert_array_equal(whole(tensors[EMBEDDING]), weights["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2\n"}, r"model_type is 'gpt2\n', which is not supported"),
        ({"num_hidden_layers": 10**9}, "too few for 1000000000 layers"),
        ({"num_hidden_layers": 2}, "'model.layers.1.self_attn.q_proj.weight' is missing"),
        ({"num_hidden_layers": True}, "not a positive integer"),
        ({"hidden_size": "32"}, "hidden_size is '32', not a positive integer"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"vocab_size": 12}, "has the shape [11, 32], but the config implies [12, 32]"),
        ({"num_key_value_heads": 3}, "4 heads are not a multiple of 3"),
        ({"head_dim": 7}, "even and at most 512, not 7"),
        ({"head_dim": 2**30, "rope_scaling": LLAMA3_SCALING}, "even and at most 512"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"model_type": "llama"}, "k_norm.weight' has no place"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.type is 'yarn'"),
        ({"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1}}, "not above low_freq_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor is missing"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "part of a head"),
        ({"rope_parameters": {"full_attention": {}}}, "by layer type"),
        ({"use_sliding_window": True, "max_window_layers": 0}, "sliding window"),
        ({"layer_types": ["sliding_attention"]}, "sliding window"),
        ({"quantization_config": {"bits": 4}}, "use a GGUF file"),
        ({"num_experts": 8}, "no support for experts"),
    ],
)
def test_a_bad_config_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, str(folder), cause)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "gemma3"}, "'gemma3', which is not supported"),
        ({"qwen3.block_count": 10**9}, "too few for 1000000000 layers"),
        ({"qwen3.context_length": None}, "qwen3.context_length is missing"),
        ({"qwen3.attention.head_count": [4]}, "is [4], not a positive integer"),
        ({"qwen3.feed_forward_length": 32}, "but the config implies"),
        ({"qwen3.expert_count": 8}, "no support for experts"),
        ({"qwen3.rope.dimension_count": 4}, "part of a head"),
        ({"qwen3.rope.scaling.type": "yarn"}, "'yarn', which is not supported"),
        ({"general.alignment": 0}, "general.alignment is 0"),
        ({"nested": [[1]]}, "unsupported type 9"),
    ],
)
def test_bad_metadata_is_refused(folder, tmp_path, metadata, cause):
    assert_refused(convert_to_gguf(folder, tmp_path / "m.gguf", metadata=metadata), "m.gguf", cause)


@pytest.mark.parametrize(
    ("after", "skipped", "replacement", "cause"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**62), f"claims {2**62} items"),
        (b"GGUF", 20, struct.pack("<Q", 2**62), "its header claims"),
        (b"GGUF", 28, b"\xff", "not UTF-8"),
        (b"qwen3.attention.head_count_kv", 0, struct.pack("<I", 13), "unsupported type 13"),
        (DOWN.encode(), 0, struct.pack("<I", 2**31), "axes"),
        (DOWN.encode(), 4, struct.pack("<Q", 63), "not whole q8_0 blocks"),
        (DOWN.encode(), 12, struct.pack("<Q", 2**60), "cut short"),
        (DOWN.encode(), 20, struct.pack("<I", 11), f"'{DOWN}' has the type q3_k"),
        (DOWN.encode(), 20, struct.pack("<I", 999), "has the type 999"),
        (DOWN.encode(), 24, struct.pack("<Q", 0), "overlaps"),
    ],
)
def test_a_damaged_gguf_header_is_refused(file, after, skipped, replacement, cause):
    data = bytearray(file.read_bytes())
    start = data.index(after) + len(after) + skipped
    data[start : start + len(replacement)] = replacement
    file.write_bytes(data)
    assert_refused(file, str(file), cause)


def test_a_tensor_named_twice_is_refused(file):
    file.write_bytes(file.read_bytes().replace(b"attn_q.weight", b"attn_v.weight"))
    assert_refused(file, "'blk.0.attn_v.weight' appears twice")


@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors", "config.json"])
def test_what_is_not_a_model_file_is_refused(folder, name):
    path = folder / name
    for data, cause in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", ": "),
        (b"[" * 100_000, "not "),
    ]:
        path.write_bytes(data)
        assert_refused(path, str(path), cause)
    path.unlink()
    os.mkfifo(path)
    assert_refused(path, str(path), "not a regular file")


def test_a_folder_without_usable_weights_is_refused(folder):
    weights = load_weights(folder) | {"model.norm.weight": np.ones(32)}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    assert_refused(folder, "'model.norm.weight' has the type f64")
    assert_refused(shutil.copy(folder / "model.safetensors", folder / "b.safetensors"), "not among")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "neither model.safetensors nor")
    (folder / "pytorch_model.bin").touch()
    assert_refused(folder, "pickled")
    (folder / "m.gguf").touch()
    assert_refused(folder, f"such as {folder}/m.gguf")


def test_bad_shards_of_a_folder_are_refused(tmp_path):
    first, second = sorted(save_folder(tmp_path, "qwen3", shards=2, **TINY).glob("*.safetensors"))
    shutil.copy(first, second)
    assert_refused(tmp_path, second.name, f"is also in {first.name}")
    second.unlink()
    assert_refused(tmp_path, f"{second}: no such file")
    for shard in (f"../{tmp_path.name}/{first.name}", str(first), "pytorch_model.bin", [1]):
        edit_json(tmp_path / INDEX, weight_map={"a": shard})
        assert_refused(tmp_path, INDEX, "not a safetensors file of this folder")


def test_bad_shards_of_a_gguf_are_refused(folder, tmp_path):
    first = convert_to_gguf(folder, tmp_path / "m.gguf", shards=2)
    second = tmp_path / "m-00002-of-00002.gguf"
    assert_refused(second.rename(tmp_path / "renamed.gguf"), "one of 2 shards")
    assert_refused(first, f"{second}: no such file")
    shutil.copy(first, second)
    assert_refused(first, str(second), "not that of the shard")


@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors", "config.json"])
def test_any_damage_gives_a_model_or_one_line(tmp_path, name):
    save_folder(tmp_path, "llama", **TINY, rope_scaling=LLAMA3_SCALING)
    convert_to_gguf(tmp_path, tmp_path / "m.gguf", formats="q4_0", metadata={"words": ["a", "b"]})
    path, generator = tmp_path / name, random.Random(0)
    intact = path.read_bytes()
    for _ in range(150):
        at = generator.randrange(min(len(intact), 1500))  # The headers.
        byte = bytes([generator.choice(b'\x00\x01\n\x7f\xff09-"{')])
        path.write_bytes(intact[:at] + byte + intact[at + 1 :])
        try:
            contents(open_checkpoint(path))
        except ModelError:
            assert_refused(path, str(tmp_path))
    for length in generator.sample(range(len(intact) - 32), 10) + list(range(0, 400, 13)):
        path.write_bytes(intact[:length])
        assert_refused(path, str(path))


def test_a_missing_library_names_the_extra(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused(file, "gguf", "pip install 'allreduce[models]'")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.files` as org/name, linking each into a snapshot as the real cache does."""
    files, snapshot = tmp_path / "served", tmp_path / "snapshots" / "abc123"
    files.mkdir()
    snapshot.mkdir(parents=True)

    def download(repository, name, revision=None):
        assert repository == "org/name"
        if not (files / name).exists():
            raise hub_errors.LocalEntryNotFoundError(f"no {name}\nand more")
        if not (snapshot / name).exists():
            (snapshot / name).symlink_to(files / name)
        return str(snapshot / name)

    def download_snapshot(repository, allow_patterns, **options):
        for pattern in allow_patterns:
            for path in files.glob(pattern):
                download(repository, path.name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(files=files, fetched=lambda: {path.name for path in snapshot.iterdir()})


@pytest.mark.parametrize("shards", [1, 2])
def test_only_what_is_needed_comes_from_the_hub(hub, shards):
    save_folder(hub.files, "qwen3", shards=shards, **TINY)
    (hub.files / "tokenizer.json").touch()
    needed = {path.name for path in hub.files.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (hub.files / name).touch()
    checkpoint = open_checkpoint("org/name")
    assert checkpoint.name == "org/name"
    assert contents(checkpoint) == contents(open_checkpoint(hub.files))
    assert hub.fetched() == needed


def test_an_unsupported_model_stays_on_the_hub(hub):
    edit_json(save_folder(hub.files, "qwen3", **TINY) / "config.json", model_type="gpt2")
    assert_refused("org/name", "'gpt2', which is not supported")
    assert hub.fetched() == {"config.json"}


def test_a_gguf_comes_from_the_hub_with_its_shards(hub, folder):
    convert_to_gguf(folder, hub.files / "m.gguf", shards=2)
    convert_to_gguf(folder, hub.files / "other.gguf")
    checkpoint = open_checkpoint("org/name/m-00002-of-00002.gguf")
    assert contents(checkpoint) == contents(open_checkpoint(folder))
    assert hub.fetched() == {"m-00001-of-00002.gguf", "m-00002-of-00002.gguf"}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (hub_errors.GatedRepoError, "gated"),
        (hub_errors.RepositoryNotFoundError, "no such file or folder, nor model on the hub"),
        (hub_errors.EntryNotFoundError, "has no config.json"),
        (hub_errors.LocalEntryNotFoundError, "not in the cache"),
        (RuntimeError, "its config.json failed: first"),
    ],
)
def test_a_failure_of_the_hub_is_one_line(hub, monkeypatch, kind, cause):
    def fail(*arguments, **options):
        error = kind.__new__(kind)  # What the constructors take differs between versions.
        error.args = ("first\nsecond",)
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    assert_refused("org/name", "org/name: ", cause)


@pytest.mark.parametrize(
    "model", ["", "x", "./x", "../x/y", "/x/y", "x/y.gguf", "x/y/z", "served/x", Path("org/name")]
)
def test_a_mistyped_path_does_not_reach_the_hub(hub, monkeypatch, model):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused(model, f"{model}: no such file or folder")


@pytest.mark.parametrize("scaling", [None, LLAMA3_SCALING, {"type": "linear", "factor": 2}])
def test_a_written_model_is_the_same_model(tmp_path, monkeypatch, scaling):
    monkeypatch.setattr(gguf_writer, "_CHUNK_BYTES", 200)
    tokenizer = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.eos_token_id": 1}
    folder = save_folder(tmp_path, "llama", **TINY, rope_scaling=scaling)
    path = convert_to_gguf(folder, tmp_path / "m.gguf", formats="q4_0", metadata=tokenizer)
    original, steps = open_checkpoint(path), []
    expected = contents(original)
    write_gguf(
        original, path, lambda *counts: steps.append(counts)
    )  # Over the file that it reads from.

    written = open_checkpoint(path)
    assert (written.config, contents(written)) == (original.config, expected)
    assert tokenizer.items() <= written.text.items()
    divisors = 16 if scaling is LLAMA3_SCALING else 0
    total = sum(len(data) for _, data in expected.values()) + divisors
    assert steps[-1] == (total, total)
    assert np.diff([0, *(done for done, _ in steps)]).max() < 250


def test_a_folder_is_written_as_llama_cpp_needs_it(tmp_path):
    saved = open_checkpoint(save_folder(tmp_path, "qwen2", dtype="bfloat16", **TINY))
    write_gguf(saved, tmp_path / "m.gguf")
    written = open_checkpoint(tmp_path / "m.gguf")
    assert (written.text["tokenizer.ggml.model"], written.text["qwen2.vocab_size"]) == ("none", 11)
    for name, tensor in written.tensors.items():
        assert tensor.dtype == ("float32" if tensor.shape[0] == 1 else "bfloat16")
        np.testing.assert_array_equal(whole(tensor), whole(saved.tensors[name]))


def test_a_failed_write_leaves_the_old_file(folder, file, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    checkpoint, old = open_checkpoint(folder), file.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_gguf(checkpoint, file, interrupt)
    with pytest.raises(ModelError, match="cannot be written: no such file"):
        write_gguf(checkpoint, tmp_path / "absent" / "m.gguf")
    config = dataclasses.replace(checkpoint.config, rope_pairing="adjacent")
    with pytest.raises(ValueError, match="'halves', not 'adjacent'"):
        write_gguf(dataclasses.replace(checkpoint, config=config), file)
    assert file.read_bytes() == old
    assert set(tmp_path.iterdir()) == {folder, file}
