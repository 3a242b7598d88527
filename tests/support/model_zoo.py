"""The small models that tests shard. Few shapes, since a GPU compiles kernels for each."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from allreduce import models
from support.model_files import LLAMA3_SCALING, convert_to_gguf, save_folder
from support.model_text import gguf_metadata, save_tokenizer
from support.ranks import kept_pipe

_BIASES = {"attention_bias": True, "mlp_bias": True}
# With 3 KV heads, 2 ranks get unequal shards, and the last of 4 gets none.
_USUAL = {"hidden_size": 192, "head_dim": 32, "max_position_embeddings": 1024}
_MODELS = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, "rope_scaling": LLAMA3_SCALING, "rope_theta": 5e4} | _BIASES,
    ),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-3, "rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    # The last of 4 ranks has no shard of anything.
    "narrow": ("llama", {"intermediate_size": 24, "vocab_size": 20} | _BIASES),
    # Two ranks get equal shards, whose rows are multiples of 256.
    "even": (
        "llama",
        {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64},
    ),
    # Its heads together are one block of 256 values, which only one rank can have.
    "wide": (
        "qwen2",
        {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
        | {"num_attention_heads": 8, "num_key_value_heads": 4},
    ),
}


@functools.cache
def _home():
    home = Path(tempfile.mkdtemp(prefix="models with spaces "))
    atexit.register(shutil.rmtree, home)
    return home


@functools.cache
def folder_of(name, dtype="float32"):
    """No test may change it."""
    architecture, settings = _MODELS[name]
    folder = _home() / f"{name} {dtype}"
    save_tokenizer(save_folder(folder, architecture, dtype=dtype, **_USUAL | settings))
    return folder


@functools.cache
def gguf_of(name, formats="float32"):
    folder = folder_of(name)
    vocabulary = vocabulary_of(folder)
    metadata = gguf_metadata(folder, vocabulary) if name != "narrow" else {}
    path = _home() / f"{name} {formats}.gguf"
    return convert_to_gguf(folder, path, formats=formats, metadata=metadata)


def copy_of(name, parent, **tokenizer_settings):
    folder = shutil.copytree(folder_of(name), parent / "a copy")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | tokenizer_settings))
    return folder


def vocabulary_of(folder):
    return json.loads((folder / "config.json").read_text())["vocab_size"]


def random_tokens(count, vocabulary=256):
    """The first and the last token are among them."""
    drawn = np.random.default_rng(count).integers(vocabulary, size=count - 2)
    return [vocabulary - 1, 0, *drawn.tolist()]


def load_on(device, path, **options):
    return models.load(path, kept_pipe(device), **options)


def decoder_of(model):
    return model._decoder


def reply_to(device, path, prompt, **settings):
    reply = finished(load_on(device, path).generate(prompt, **settings))
    return reply.prompt, reply.tokens, reply.text, reply.has_stopped


def finished(generation):
    """Run it to its end."""
    pieces = list(generation)
    assert "".join(pieces) == generation.text
    return generation
