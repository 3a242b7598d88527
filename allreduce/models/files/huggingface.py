"""Opens a Hugging Face model, and downloads it from the hub.

A model is a folder with config.json, which is read as transformers reads it, and safetensors in one
file or in several. Only the files that are needed are downloaded, into the hub's cache. That
library locks each file that it downloads, so ranks may ask for the same one at once.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, Checkpoint, ModelConfig
from allreduce.models.extras import require
from allreduce.models.files.gguf_reader import split_paths
from allreduce.models.files.reading import (
    FileSettings,
    StoredTensor,
    check_config,
    check_downloaded,
    check_layers,
    check_tensors,
    dtype_of_tag,
    merge_tensors,
    open_regular,
    quoted,
    read_json,
)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

# Hugging Face's names for the tensors, by ours.
_GLOBAL_NAMES = {
    EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    OUTPUT: "lm_head.weight",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}

# What transformers takes for a key that config.json lacks.
_COMMON = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA = {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": _COMMON | _LLAMA,
    "qwen2": _COMMON | _QWEN,
    "qwen3": _COMMON | _QWEN | {"head_dim": 128},
}

_HUB_ERRORS = "huggingface_hub.errors"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)((/\w[^/]*)+\.gguf)?")
_SMALL_FILES = [
    INDEX,
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


@dataclass(frozen=True)
class FolderConfig:
    """What a config.json says: the `ModelConfig`, and which optional tensors the model has."""

    config: ModelConfig
    tied: bool  # The embedding serves as the output matrix.
    biased: tuple[str, ...]  # The matrices of a layer that have a bias.


def open_folder(folder: Path) -> Checkpoint:
    """Read and check a folder's config and the headers of its weights."""
    files = weight_files(folder)
    described = read_config(folder / CONFIG)
    found: dict[str, StoredTensor] = {}
    for file in files:
        merge_tensors(found, _read_safetensors_header((folder / file).absolute()))
    # Older models saved these frequencies, which follow from the config.
    found = {name: each for name, each in found.items() if not name.endswith("rotary_emb.inv_freq")}
    if described.tied and (output := found.pop(_huggingface_name(OUTPUT), None)):
        found.setdefault(_huggingface_name(EMBEDDING), output)  # Either name may have been saved.

    check_layers(folder, described.config, found)
    shapes = _tensor_shapes(described)
    check_tensors(folder, found, {_huggingface_name(name): shapes[name] for name in shapes}, {})
    tensors = {name: found[_huggingface_name(name)] for name in shapes}
    return Checkpoint(str(folder), described.config, tensors, folder.absolute())


def weight_files(folder: Path) -> list[str]:
    """Return the names of a folder's safetensors. As in transformers, one file beats an index."""
    try:
        present = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"{folder}: {str(error.strerror).lower()}") from error
    if WEIGHTS in present:
        return [WEIGHTS]
    if INDEX in present:
        return _files_in_index(folder / INDEX)
    if ggufs := sorted(name for name in present if name.endswith(".gguf")):
        raise ModelError(f"{folder}: no {WEIGHTS}; name a GGUF file, such as {folder / ggufs[0]}")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in present):
        raise ModelError(f"{folder}: only pickled weights, which are never loaded; use safetensors")
    raise ModelError(f"{folder}: neither {WEIGHTS} nor {INDEX} is there")


def _files_in_index(index: Path) -> list[str]:
    files = FileSettings(index, read_json(index)).section("weight_map").values.values()
    if not files:
        raise ModelError(f"{index}: weight_map names no files")
    for file in files:
        # Only the name is judged: in the hub's cache, every file is a link out of its folder.
        is_plain = isinstance(file, str) and file.isprintable() and "/" not in file
        if not is_plain or not file.endswith(".safetensors"):
            raise ModelError(f"{index}: {quoted(file)} is not a safetensors file of this folder")
    return sorted(set(files))


def _read_safetensors_header(path: Path) -> dict[str, StoredTensor]:
    safetensors = require("safetensors")
    with open_regular(path) as file:
        check_downloaded(path, file)
        try:
            # It checks every type, shape and offset against the file, but does not tell offsets.
            with safetensors.safe_open(path, "numpy"):
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except safetensors.SafetensorError as error:
            cause = quoted(str(error).removeprefix("Error while deserializing header: "))
            raise ModelError(f"{path}: cut short, damaged or not safetensors: {cause}") from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            offset=8 + length + entry["data_offsets"][0],
            dtype=dtype_of_tag(entry["dtype"]),
            axes=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def _tensor_shapes(described: FolderConfig) -> dict[str, tuple[int, int]]:
    """Return the shapes of all of the model's tensors: config.json leaves none optional."""
    biases = tuple(f".{matrix}.bias" for matrix in described.biased)
    return described.config.required_tensors() | {
        name: shape
        for name, shape in described.config.optional_tensors().items()
        if name.endswith(biases) or (name == OUTPUT and not described.tied)
    }


def _huggingface_name(name: str) -> str:
    if name in _GLOBAL_NAMES:
        return _GLOBAL_NAMES[name]
    _, layer, part, kind = name.split(".")
    return f"model.layers.{layer}.{_LAYER_NAMES[part]}.{kind}"


def read_config(path: Path) -> FolderConfig:
    """Read a config.json, and raise if the model needs anything that we lack."""
    values = read_json(path)
    architecture = FileSettings(path, values).choice("model_type", _DEFAULTS)
    settings = FileSettings(path, _DEFAULTS[architecture] | values)
    _reject_unsupported(settings, architecture)
    rope = settings.section("rope_scaling" if values.get("rope_scaling") else "rope_parameters")
    for each in (settings, rope):
        each.reject("partial_rotary_factor", "rotating part of a head", unless=1)

    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    config = ModelConfig(
        architecture=architecture,
        layers=settings.size("num_hidden_layers"),
        hidden=hidden,
        feed_forward=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=settings.size("head_dim", hidden // heads),
        vocabulary=settings.size("vocab_size"),
        context=settings.size("max_position_embeddings"),
        eps=settings.number("rms_norm_eps", 1e-6),
        rope_base=rope.number("rope_theta", settings.number("rope_theta", 10000.0)),
    )
    check_config(path, config)
    return FolderConfig(
        dataclasses.replace(config, rope_divisors=_rope_divisors(config, settings, rope)),
        tied=settings.flag("tie_word_embeddings"),
        biased=_biased_matrices(settings, architecture),
    )


def _reject_unsupported(settings: FileSettings, architecture: str) -> None:
    settings.choice("hidden_act", ("silu", "swish"), "silu")  # Two names for one function.
    settings.reject("quantization_config", "quantised safetensors; use a GGUF file")
    settings.reject("is_causal", "attention to later tokens", unless=True)
    for key in ("num_experts", "num_local_experts"):
        settings.reject(key, "experts", unless=0)
    if architecture != "llama" and _has_sliding_layers(settings):
        raise ModelError(f"{settings.path}: there is no support for a sliding window")


def _has_sliding_layers(settings: FileSettings) -> bool:
    if "layer_types" in settings:
        kinds = settings.values["layer_types"]
        if not isinstance(kinds, list):
            raise settings.error("layer_types", "not a list", kinds)
        return any(kind != "full_attention" for kind in kinds)
    if not settings.flag("use_sliding_window") or "sliding_window" not in settings:
        return False
    layers, first_sliding = settings.size("num_hidden_layers"), "max_window_layers"
    return settings.values[first_sliding] == 0 or settings.size(first_sliding) < layers


def _biased_matrices(settings: FileSettings, architecture: str) -> tuple[str, ...]:
    if architecture == "qwen2":
        return ("attn_q", "attn_k", "attn_v")
    biased: tuple[str, ...] = ()
    if settings.flag("attention_bias"):
        biased += ("attn_q", "attn_k", "attn_v", "attn_output")
    if architecture == "llama" and settings.flag("mlp_bias"):
        biased += ("ffn_gate", "ffn_up", "ffn_down")
    return biased


def _rope_divisors(
    config: ModelConfig, settings: FileSettings, rope: FileSettings
) -> tuple[float, ...]:
    """Return what RoPE scaling divides each frequency by, or () if there is none."""
    if "full_attention" in rope:
        raise ModelError(f"{rope.path}: there is no support for RoPE settings by layer type")
    key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(key, ("default", "linear", "llama3"), "default")
    if kind == "default":
        return ()
    factor = rope.number("factor")
    if kind == "linear":
        return (factor,) * (config.head_dim // 2)

    # Llama 3 slows the pairs that turned under `low` times in its first context, leaves those
    # that turned over `high` times, and blends the two in between.
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "not above low_freq_factor", high)
    key = "original_max_position_embeddings"
    first_context = settings.number(key, rope.number(key, config.context))
    turns = first_context * config.rope_frequencies().astype(np.float64) / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def is_hub_name(name: str) -> bool:
    """Return whether a name has the form `org/name` or `org/name/file.gguf`."""
    match = _HUB_NAME.fullmatch(name)
    return bool(match and not match["repository"].endswith((".gguf", ".safetensors", ".json")))


def download(name: str) -> Path:
    """Download a model unless it is cached, and return its folder or GGUF file in the cache."""
    owner, model, *file = name.split("/")
    if not file:
        return _download_folder(name)
    fetched = [_fetch(f"{owner}/{model}", str(each)) for each in split_paths(Path(*file))]
    return fetched[0]


def _download_folder(repository: str) -> Path:
    config = _fetch(repository, CONFIG)
    read_config(config)  # Rejects a model that cannot run, before gigabytes are fetched.
    folder, commit = config.parent, config.parent.name
    _fetch_small_files(repository, commit)
    try:
        _fetch(repository, WEIGHTS, commit)
    except ModelError as error:
        is_absent = isinstance(error.__cause__, require(_HUB_ERRORS).EntryNotFoundError)
        if not is_absent or not (folder / INDEX).exists():
            raise
        for file in weight_files(folder):
            _fetch(repository, file, commit)
    return folder


def _fetch(repository: str, file: str, commit: str | None = None) -> Path:
    hub = require("huggingface_hub")
    with _wrap_hub_errors(repository, file):
        return Path(hub.hf_hub_download(repository, file, revision=commit))


def _fetch_small_files(repository: str, commit: str) -> None:
    """Fetch those of `_SMALL_FILES` that the model has."""
    hub = require("huggingface_hub")

    class HiddenBar(require("tqdm").tqdm):  # type: ignore[misc]
        """A progress bar that never shows. A snapshot draws them even with nothing to fetch."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _wrap_hub_errors(repository, "tokenizer"):
        hub.snapshot_download(
            repository, revision=commit, allow_patterns=_SMALL_FILES, tqdm_class=HiddenBar
        )


@contextlib.contextmanager
def _wrap_hub_errors(repository: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library's HTTP clients and its own errors share no base.
        raise ModelError(f"{repository}: {_describe_hub_error(error, file)}") from error


def _describe_hub_error(error: Exception, file: str) -> str:
    errors = require(_HUB_ERRORS)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; ask for access on the hub, then set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such file or folder, nor model on the hub; for a private one, set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = _first_line(error.__cause__ or error)
        return (
            f"no such file or folder, its {file} is not in the cache, and the hub failed: {cause}"
        )
    if isinstance(error, errors.EntryNotFoundError):
        return f"the hub has no {file} for it; a model is safetensors, or org/name/file.gguf"
    return f"the download of its {file} failed: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
