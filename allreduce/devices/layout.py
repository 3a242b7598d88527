"""The constants, enums and structs of `csrc/layout.h`, as the compiler has laid them out."""

import functools
import hashlib
from typing import Any, TypeAlias

from allreduce import _native
from allreduce.devices.files import installed

SOURCES = installed("csrc")

# An instance of one of the structs. Their fields are known only at run time.
Struct: TypeAlias = Any


@functools.cache
def build_id() -> str:
    """Name the sources that define the protocol."""
    sources = b"".join(source.read_bytes() for source in sorted(SOURCES.rglob("*.h")))
    return hashlib.sha256(sources).hexdigest()[:12]


# Those of `csrc/ops/parameters.h`.
ops = _native.op_layout

MAX_RANKS: int = _native.layout.MAX_RANKS
CPU_PACK_BYTES: int = _native.layout.CPU_PACK_BYTES
GPU_PACK_BYTES: int = _native.layout.GPU_PACK_BYTES
MAX_CPU_THREAD_GROUPS: int = _native.layout.MAX_CPU_THREAD_GROUPS
WARP_SIZE: int = _native.layout.WARP_SIZE
HEADER_WORDS: int = _native.layout.HEADER_WORDS
ENVELOPE_BYTES: int = _native.layout.ENVELOPE_BYTES
CHANNEL_STRETCHES: int = _native.layout.CHANNEL_STRETCHES
Q8_ELEMENTS: int = _native.layout.Q8_ELEMENTS
Q8_BYTES: int = _native.layout.Q8_BYTES
NOTE_BYTES: int = _native.layout.NOTE_BYTES

Arithmetic = _native.layout.Arithmetic
CallKind = _native.layout.CallKind
Collective = _native.layout.Collective
DType = _native.layout.DType
Fault = _native.layout.Fault
Kernel = _native.layout.Kernel
Mark = _native.layout.Mark
Motion = _native.layout.Motion
Op = _native.layout.Op
Path = _native.layout.Path
Phase = _native.layout.Phase
Target = _native.layout.Target
Topic = _native.layout.Topic
Wire = _native.layout.Wire

Array = _native.layout.Array
Axis = _native.layout.Axis
Call = _native.layout.Call
ChannelHead = _native.layout.ChannelHead
ChannelState = _native.layout.ChannelState
Detail = _native.layout.Detail
GroupHead = _native.layout.GroupHead
Header = _native.layout.Header
Hierarchy = _native.layout.Hierarchy
Hint = _native.layout.Hint
Pair = _native.layout.Pair
Place = _native.layout.Place
Range = _native.layout.Range
Signature = _native.layout.Signature
Status = _native.layout.Status
Counters = _native.layout.Counters
