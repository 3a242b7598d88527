"""Models on disk: GGUF files and Hugging Face folders, here or on the hub."""

from allreduce.models.files.gguf_writer import write_gguf
from allreduce.models.files.opening import open_checkpoint

__all__ = ["open_checkpoint", "write_gguf"]
