"""What can go wrong with a model. Each message is one line."""

from allreduce.errors import AllreduceError


class ModelError(AllreduceError):
    """A model cannot be found, read or run."""


class ContextFullError(ModelError):
    """The KV cache has no room for more tokens. It holds what it held before."""
