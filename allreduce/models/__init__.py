"""Llama and Qwen models, split over the ranks of a pipeline.

Only the names exported here are public.
"""

from allreduce.errors import ContextFullError, ModelError
from allreduce.models.generation import Generation
from allreduce.models.model import Model, load

__all__ = ["ContextFullError", "Generation", "Model", "ModelError", "load"]
