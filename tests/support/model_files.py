"""Small random models on disk, written without the package's own reader and writer."""

import json
import math
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from allreduce.dtypes import numpy_dtype
from allreduce.quant import FORMATS

LLAMA3_SCALING = {  # With the default head, some pairs are kept, some blended and some slowed.
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_DEFAULTS = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 32,
    "intermediate_size": 352,
    "vocab_size": 301,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
_FLOAT_TAGS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def save_folder(folder, architecture, *, seed=0, dtype="float32", shards=1, **config_overrides):
    """Write a Hugging Face model, and return its folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": architecture, "architectures": [_CLASSES[architecture]], **_DEFAULTS}
    if architecture == "llama":
        config["hidden_size"] = 192  # transformers wants a Llama's to be a multiple of its heads.
    config |= {"dtype": dtype, **config_overrides}
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    random = np.random.default_rng(seed)
    weights = {
        name: _random_weight(random, name, shape).astype(numpy_dtype(dtype))
        for name, shape in _shapes(config).items()
    }
    if shards == 1:
        safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        part = {name: weights[name] for name in weights if weight_map[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def load_weights(folder):
    """Return a folder's tensors, under their names there."""
    numpy_dtype("bfloat16")  # Teaches NumPy the name.
    files = sorted(Path(folder).glob("*.safetensors"))
    return {
        name: each for file in files for name, each in safetensors.numpy.load_file(file).items()
    }


def convert_to_gguf(folder, path, *, formats=None, shards=1, metadata=None):
    """Do as llama.cpp's converter does, and return the path of the first file.

    `formats` is the dtype or block format of the matrices (float32), or a function of the GGUF name
    that returns it. A format that has no quantiser gets random blocks. `metadata` adds or replaces
    keys, and takes out those that it sets to None.
    """
    config = json.loads((Path(folder) / "config.json").read_text())
    tensors = _converted_tensors(config, load_weights(folder))
    most = 0 if shards == 1 else math.ceil(len(tensors) / shards)
    writer = gguf.GGUFWriter(path, config["model_type"], split_max_tensors=most)
    for key, value in (_metadata(config) | (metadata or {})).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        chosen = formats(name) if callable(formats) and values.ndim == 2 else formats
        chosen = chosen if chosen and values.ndim == 2 else "float32"
        kind = gguf.GGMLQuantizationType[_FLOAT_TAGS.get(chosen, chosen.upper())]
        writer.add_tensor(name, encode(values, chosen).view(np.uint8), raw_dtype=kind)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _shapes(config):
    architecture, hidden = config["model_type"], config["hidden_size"]
    queries = config["num_attention_heads"] * _head_dim(config)
    keys = config["num_key_value_heads"] * _head_dim(config)
    wide = config["intermediate_size"]
    output_bias = architecture != "qwen2" and config.get("attention_bias")
    input_bias = architecture == "qwen2" or output_bias
    mlp_bias = architecture == "llama" and config.get("mlp_bias")
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape, has_bias in [
        ("self_attn.q_proj", (queries, hidden), input_bias),
        ("self_attn.k_proj", (keys, hidden), input_bias),
        ("self_attn.v_proj", (keys, hidden), input_bias),
        ("self_attn.o_proj", (hidden, queries), output_bias),
        ("mlp.gate_proj", (wide, hidden), mlp_bias),
        ("mlp.up_proj", (wide, hidden), mlp_bias),
        ("mlp.down_proj", (hidden, wide), mlp_bias),
    ]:
        layer[f"{name}.weight"] = shape
        if has_bias:
            layer[f"{name}.bias"] = shape[:1]
    if architecture == "qwen3":
        layer |= {f"self_attn.{each}_norm.weight": (_head_dim(config),) for each in "qk"}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _random_weight(random, name, shape):
    if name.endswith("norm.weight"):
        return random.uniform(0.5, 1.5, shape)
    scale = 0.3 if name.endswith(".bias") else shape[-1] ** -0.5
    return scale * random.standard_normal(shape, np.float32)


def _converted_tensors(config, weights):
    architecture = config["model_type"]
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"]
    )
    tensors = {}
    if _scaling(config) == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config)
    for name, values in weights.items():
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            halves = values.reshape(-1, 2, _head_dim(config) // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = values.astype(np.float32)
    return tensors


def _scaling(config):
    scaling = config.get("rope_scaling") or {}
    return scaling.get("rope_type", scaling.get("type"))


def _llama3_divisors(config):
    scaling, head_dim = config["rope_scaling"], _head_dim(config)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = scaling["original_max_position_embeddings"] / wavelengths
    speeds = np.interp(turns, (low, high), (1 / scaling["factor"], 1))
    return (1 / speeds).astype(np.float32)


def _metadata(config):
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(config["rope_theta"]),
        "rope.dimension_count": _head_dim(config),
        "vocab_size": config["vocab_size"],
    }
    if _scaling(config) == "linear":
        keys["rope.scaling.type"] = "linear"
        keys["rope.scaling.factor"] = float(config["rope_scaling"]["factor"])
    prefixed = {f"{config['model_type']}.{key}": value for key, value in keys.items()}
    return prefixed | {"tokenizer.ggml.model": "none"}


def encode(values, name):
    if name in _FLOAT_TAGS:
        return values.astype(numpy_dtype(name))
    block = FORMATS[name]
    assert values.shape[1] % block.values == 0, (
        f"a row of {values.shape} is not whole {name} blocks"
    )
    with np.errstate(all="ignore"):
        if block.encode:
            data = block.encode(values.reshape(-1, block.values))
        else:
            data = _random_blocks(values, block)
    return data.reshape(len(values), -1)


def _random_blocks(values, block):
    """Return blocks that decode to values about as large as these, and are seeded by them."""
    random = np.random.default_rng(values.view(np.uint32).flat[:4])
    candidates = random.integers(256, size=(4096, block.nbytes), dtype=np.uint8)
    decoded = block.decode(candidates)
    sizes = np.sqrt(np.mean(decoded**2, axis=1))
    nearest = np.argsort(abs(np.log(sizes / values.std())))[:64]  # NaN sorts last.
    return candidates[random.choice(nearest, values.size // block.values)]
