"""A multi-GPU allreduce that is fast, exact, never hangs, and runs without a GPU too.

Only the names exported here are public; the submodules may change in any release.
"""

from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    SetupError,
)
from allreduce.pipeline import Pipeline

__all__ = [
    "AllreduceError",
    "MismatchError",
    "PeerLostError",
    "PeerTimeoutError",
    "Pipeline",
    "SetupError",
]
