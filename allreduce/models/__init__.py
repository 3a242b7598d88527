"""Tensor-parallel inference of Llama and Qwen models over the ranks of a pipeline.

Only the names exported here are public. A model goes through these files, in this order:

    files/         read the headers of a GGUF file or a Hugging Face folder into a `Checkpoint`
    sharding.py    decides which part of each tensor a rank holds
    loading.py     reads that shard onto the rank's device
    llama.py       is the forward pass, with its allreduces
    decoder.py     runs it, and keeps the KV cache
    generation.py  samples one token after another
    text/          turns text into tokens, and back
    model.py       is the public face of all that: `load` and `Model`
"""

from allreduce.errors import ContextFullError, ModelError
from allreduce.models.generation import Generation
from allreduce.models.model import Model, load

__all__ = ["ContextFullError", "Generation", "Model", "ModelError", "load"]
