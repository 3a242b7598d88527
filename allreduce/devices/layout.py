"""The constants, enums and structs of `csrc/layout.h`, read from that file so they cannot drift."""

import ctypes
import enum
import functools
import hashlib
import re
from typing import Any

from allreduce.devices.files import installed

SOURCES = installed("csrc")

_NUMBERS = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


def _parse(header: str, **macros: int) -> dict[str, Any]:
    text = re.sub(r"//.*", "", (SOURCES / header).read_text(encoding="utf-8"))
    constants = re.findall(r"constexpr int (\w+) = (\w+);", text)
    found: dict[str, Any] = {name: int(macros.get(value, value)) for name, value in constants}
    types: dict[str, Any] = dict(_NUMBERS)
    for name, base, body in re.findall(r"enum class (\w+) : (\w+) \{(.*?)\};", text, re.DOTALL):
        found[name] = enum.IntEnum(name, re.findall(r"\w+", body), start=0)
        types[name] = types[base]
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", text, re.DOTALL):
        fields = []
        for kind, pointer, field, extents in re.findall(r"(\w+)(\*?) (\w+)(\S*);", body):
            ctype = ctypes.c_uint64 if pointer else types[kind]
            for extent in reversed(re.findall(r"\w+", extents)):
                ctype *= int(found.get(extent, extent))
            fields.append((field, ctype))
        found[name] = types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return found


@functools.cache
def build_id() -> str:
    """Name the sources that define the protocol."""
    sources = b"".join(source.read_bytes() for source in sorted(SOURCES.rglob("*.h")))
    return hashlib.sha256(sources).hexdigest()[:12]


@functools.cache
def op_layout(operands: int, axes: int) -> dict[str, Any]:
    """Return the structs of `csrc/ops/parameters.h`, as a kernel of this size sees them."""
    return _parse("ops/parameters.h", ALLREDUCE_OPERANDS=operands, ALLREDUCE_AXES=axes)


_LAYOUT = _parse("layout.h")

MAX_RANKS: int = _LAYOUT["kMaxRanks"]
CPU_PACK_BYTES: int = _LAYOUT["kCpuPackBytes"]
GPU_PACK_BYTES: int = _LAYOUT["kGpuPackBytes"]
MOST_CPU_TEAMS: int = _LAYOUT["kMostCpuTeams"]
WARP_SIZE: int = _LAYOUT["kWarpSize"]
TEAM_WARPS: int = _LAYOUT["kTeamWarps"]
Q8_ELEMENTS: int = _LAYOUT["kQ8Elements"]
Q8_BYTES: int = _LAYOUT["kQ8Bytes"]
NOTE_BYTES: int = _LAYOUT["kNoteBytes"]
OWNER_DIED: int = _LAYOUT["kOwnerDied"]

Arithmetic = _LAYOUT["Arithmetic"]
Collective = _LAYOUT["Collective"]
DType = _LAYOUT["DType"]
Fault = _LAYOUT["Fault"]
Kernel = _LAYOUT["Kernel"]
Mark = _LAYOUT["Mark"]
Op = _LAYOUT["Op"]
Path = _LAYOUT["Path"]
Phase = _LAYOUT["Phase"]
Target = _LAYOUT["Target"]
Topic = _LAYOUT["Topic"]
Wire = _LAYOUT["Wire"]

Array = _LAYOUT["Array"]
Axis = _LAYOUT["Axis"]
Call = _LAYOUT["Call"]
ChannelHead = _LAYOUT["ChannelHead"]
ChannelState = _LAYOUT["ChannelState"]
Header = _LAYOUT["Header"]
Launch = _LAYOUT["Launch"]
Log = _LAYOUT["Log"]
OpLaunch = _LAYOUT["OpLaunch"]
Queue = _LAYOUT["Queue"]
Signature = _LAYOUT["Signature"]
Status = _LAYOUT["Status"]
Tally = _LAYOUT["Tally"]
