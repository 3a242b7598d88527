"""Everything that the backend needs of PyTorch beyond its public API.

Each private name is looked up when this package is imported. A PyTorch that lacks one fails there,
with an error that names it, and not later with a wrong result or a hang. Names that warm calls use
are bound directly, so that they add no Python frame.
"""

from allreduce.torch.compat import checks, ddp, dispatcher, groups, runtime, shrinking

__all__ = ["checks", "ddp", "dispatcher", "groups", "runtime", "shrinking"]
