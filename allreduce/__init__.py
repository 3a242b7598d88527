"""A multi-GPU allreduce that is fast, exact, never hangs, and runs without a GPU too.

Only the names exported here and by `allreduce.ops`, `allreduce.torch` and `allreduce.testing` are
public; the other submodules may change in any release.
"""

import pkgutil

# If this was imported from a checkout, what the build adds lies with the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    SetupError,
)
from allreduce.local import LocalPipeline
from allreduce.pipeline import Pipeline

__all__ = [
    "AllreduceError",
    "LocalPipeline",
    "MismatchError",
    "PeerLostError",
    "PeerTimeoutError",
    "Pipeline",
    "SetupError",
]
