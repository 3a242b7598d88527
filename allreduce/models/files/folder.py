"""Opens a Hugging Face folder: config.json, and safetensors in one file or in several."""

import json
from pathlib import Path

from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, Checkpoint
from allreduce.models.extras import require
from allreduce.models.files.checks import add_shard, check_layers, check_tensors
from allreduce.models.files.folder_config import FolderConfig, read_config
from allreduce.models.files.settings import Settings, quoted
from allreduce.models.files.stored import StoredTensor, dtype_named
from allreduce.models.json_file import read_json
from allreduce.models.regular_file import check_downloaded, open_regular

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    OUTPUT: "lm_head.weight",
}
_IN_A_LAYER = {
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


def open_folder(folder: Path) -> Checkpoint:
    files = weight_files(folder)
    described = read_config(folder / CONFIG)
    found: dict[str, StoredTensor] = {}
    for file in files:
        add_shard(found, _read_header((folder / file).absolute()))
    # Older models saved these frequencies, which follow from the config.
    found = {name: each for name, each in found.items() if not name.endswith("rotary_emb.inv_freq")}
    if described.tied and (output := found.pop(_stored_name(OUTPUT), None)):
        found.setdefault(_stored_name(EMBEDDING), output)  # Either name may have been saved.

    check_layers(folder, described.config, found)
    shapes = _shapes(described)
    check_tensors(folder, found, {_stored_name(name): shapes[name] for name in shapes}, {})
    tensors = {name: found[_stored_name(name)] for name in shapes}
    return Checkpoint(str(folder), described.config, tensors, folder.absolute())


def weight_files(folder: Path) -> list[str]:
    """Return their names. As in transformers, a single file goes before an index."""
    try:
        present = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"{folder}: {str(error.strerror).lower()}") from error
    if WEIGHTS in present:
        return [WEIGHTS]
    if INDEX in present:
        return _shards_in(folder / INDEX)
    if ggufs := sorted(name for name in present if name.endswith(".gguf")):
        raise ModelError(f"{folder}: no {WEIGHTS}; name a GGUF file, such as {folder / ggufs[0]}")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in present):
        raise ModelError(f"{folder}: only pickled weights, which are never loaded; use safetensors")
    raise ModelError(f"{folder}: neither {WEIGHTS} nor {INDEX} is there")


def _shards_in(index: Path) -> list[str]:
    shards = Settings(index, read_json(index)).section("weight_map").values.values()
    if not shards:
        raise ModelError(f"{index}: weight_map names no files")
    for shard in shards:
        # Only the name is judged: in the hub's cache, every file is a link out of its folder.
        is_plain = isinstance(shard, str) and shard.isprintable() and "/" not in shard
        if not is_plain or not shard.endswith(".safetensors"):
            raise ModelError(f"{index}: {quoted(shard)} is not a safetensors file of this folder")
    return sorted(set(shards))


def _read_header(path: Path) -> dict[str, StoredTensor]:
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
            dtype=dtype_named(entry["dtype"]),
            axes=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def _shapes(described: FolderConfig) -> dict[str, tuple[int, int]]:
    """Return all of the model's tensors: its config leaves none optional."""
    biases = tuple(f".{matrix}.bias" for matrix in described.biased)
    return described.config.required_tensors() | {
        name: shape
        for name, shape in described.config.optional_tensors().items()
        if name.endswith(biases) or (name == OUTPUT and not described.tied)
    }


def _stored_name(name: str) -> str:
    if name in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[name]
    _, layer, part, kind = name.split(".")
    return f"model.layers.{layer}.{_IN_A_LAYER[part]}.{kind}"
