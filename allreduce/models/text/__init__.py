"""Turns text into a model's tokens and back, with its tokenizer and its chat template."""

from pathlib import Path

from allreduce.models.checkpoint import Checkpoint
from allreduce.models.text.from_gguf import tokenizer_from_gguf
from allreduce.models.text.from_huggingface import tokenizer_from_folder
from allreduce.models.text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "open_tokenizer"]


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Return the tokenizer that came with a model. Raise ModelError if none did."""
    vocabulary = checkpoint.config.vocabulary
    if isinstance(checkpoint.text, Path):
        return tokenizer_from_folder(checkpoint.name, checkpoint.text, vocabulary)
    return tokenizer_from_gguf(checkpoint.name, checkpoint.text, vocabulary)
