"""Reads a model's shape from GGUF metadata, as llama.cpp does."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from allreduce.models.checkpoint import Config
from allreduce.models.files.checks import check_config
from allreduce.models.files.settings import Settings

# The converter reorders the rows of a Llama's Q and K, so that neighbours rotate together.
PAIRINGS = {"llama": "adjacent", "qwen2": "halves", "qwen3": "halves"}


def config_from(path: Path, metadata: Mapping[str, Any], embedding_rows: int | None) -> Config:
    architecture = Settings(path, metadata).choice("general.architecture", PAIRINGS)
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    settings = Settings(path, values, prefix)
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    config = Config(
        architecture=architecture,
        layers=settings.size("block_count"),
        hidden=hidden,
        feed_forward=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_dim=settings.size("attention.key_length", hidden // heads),
        vocabulary=settings.size("vocab_size", embedding_rows),
        context=settings.size("context_length"),
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        rope_base=settings.number("rope.freq_base", 10000.0),
        rope_pairing=PAIRINGS[architecture],
    )
    check_config(path, config)
    _refuse_other_features(settings, config)
    if (factor := _linear_factor(settings)) == 1:
        return config
    return dataclasses.replace(config, rope_divisors=(factor,) * (config.head_dim // 2))


def _refuse_other_features(settings: Settings, config: Config) -> None:
    settings.refuse("expert_count", "experts", unless=0)
    settings.refuse("attention.causal", "attention to later tokens", unless=True)
    settings.refuse("attention.sliding_window", "a sliding window", unless=0)
    settings.refuse("attention.value_length", "values unlike keys in size", unless=config.head_dim)
    settings.refuse("rope.dimension_count", "rotating part of a head", unless=config.head_dim)
    settings.refuse("rope.scaling.attn_factor", "scaling what RoPE returns", unless=1)


def _linear_factor(settings: Settings) -> float:
    kind = settings.choice("rope.scaling.type", ("none", "linear"), "linear")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or settings.values.get(key) == 0:
        return 1.0
    return settings.number(key, 1.0)
