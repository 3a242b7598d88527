"""Reads a Hugging Face config.json as transformers does."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from allreduce.errors import ModelError
from allreduce.models.checkpoint import Config
from allreduce.models.files.checks import check_config
from allreduce.models.files.settings import Settings
from allreduce.models.json_file import read_json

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


@dataclass(frozen=True)
class FolderConfig:
    config: Config
    tied: bool  # The embedding serves as the output matrix.
    biased: tuple[str, ...]  # The matrices of a layer that have a bias.


def read_config(path: Path) -> FolderConfig:
    values = read_json(path)
    architecture = Settings(path, values).choice("model_type", _DEFAULTS)
    settings = Settings(path, _DEFAULTS[architecture] | values)
    _refuse_other_features(settings, architecture)
    rope = settings.section("rope_scaling" if values.get("rope_scaling") else "rope_parameters")
    for each in (settings, rope):
        each.refuse("partial_rotary_factor", "rotating part of a head", unless=1)

    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    config = Config(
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
        dataclasses.replace(config, rope_divisors=_divisors(config, settings, rope)),
        tied=settings.flag("tie_word_embeddings"),
        biased=_biased(settings, architecture),
    )


def _refuse_other_features(settings: Settings, architecture: str) -> None:
    settings.choice("hidden_act", ("silu", "swish"), "silu")  # Two names for one function.
    settings.refuse("quantization_config", "quantised safetensors; use a GGUF file")
    settings.refuse("is_causal", "attention to later tokens", unless=True)
    for key in ("num_experts", "num_local_experts"):
        settings.refuse(key, "experts", unless=0)
    if architecture != "llama" and _has_sliding_layers(settings):
        raise ModelError(f"{settings.path}: there is no support for a sliding window")


def _has_sliding_layers(settings: Settings) -> bool:
    if "layer_types" in settings:
        kinds = settings.values["layer_types"]
        if not isinstance(kinds, list):
            raise settings.error("layer_types", "not a list", kinds)
        return any(kind != "full_attention" for kind in kinds)
    if not settings.flag("use_sliding_window") or "sliding_window" not in settings:
        return False
    layers, first_sliding = settings.size("num_hidden_layers"), "max_window_layers"
    return settings.values[first_sliding] == 0 or settings.size(first_sliding) < layers


def _biased(settings: Settings, architecture: str) -> tuple[str, ...]:
    if architecture == "qwen2":
        return ("attn_q", "attn_k", "attn_v")
    biased: tuple[str, ...] = ()
    if settings.flag("attention_bias"):
        biased += ("attn_q", "attn_k", "attn_v", "attn_output")
    if architecture == "llama" and settings.flag("mlp_bias"):
        biased += ("ffn_gate", "ffn_up", "ffn_down")
    return biased


def _divisors(config: Config, settings: Settings, rope: Settings) -> tuple[float, ...]:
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
