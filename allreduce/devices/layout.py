"""The constants, enums and structs of `csrc/layout.h`, read from that file so they cannot drift."""

import ctypes
import enum
import functools
import hashlib
import re
from typing import Any, NoReturn, TypeAlias

from allreduce.devices.files import installed

SOURCES = installed("csrc")

# An instance of one of the structs. Their fields are known only at run time.
Struct: TypeAlias = Any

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


# The only C++ that the headers may hold. Anything else could have a layout that we do not know.
_DECLARATION = re.compile(
    r"""\s*(?:
        \#pragma\ once$ | \#include\ "layout\.h"$ | namespace\ [\w:]+\ \{ | \}(?=\s*\Z)
      | using\ [ui]\d+\ =\ [a-z ]+;
      | constexpr\ int\ (?P<constant>\w+)\ =\ (?P<value>\w+);
      | enum\ class\ (?P<enum>\w+)\ :\ (?P<base>[ui]\d+)\ \{(?P<members>[\w\s,]+)\};
      | (?P<keyword>struct|union)\ (?P<struct>\w+)\ \{(?P<fields>[^{}]+;)\s*\};
    )""",
    re.VERBOSE | re.MULTILINE,
)
_FIELD = re.compile(r"(\w+)(\*?) (\w+)((?:\[\w+\])*)")


def _parse(header: str, **macros: int) -> dict[str, Any]:
    """Return a header's constants, enums and structs by name. Any other C++ is a ValueError."""
    # A comment that ends in a backslash goes on in the next line, so it is left to be refused.
    text = re.sub(r"(?m)//.*[^\\\s][ \t]*$|//$", "", (SOURCES / header).read_text(encoding="utf-8"))
    text, position = text.rstrip(), 0
    found: dict[str, Any] = {}
    types: dict[str, Any] = dict(_NUMBERS)
    integers = dict(macros)

    def refuse(code: str) -> NoReturn:
        raise ValueError(
            f"csrc/{header}: Python cannot read `{' '.join(code.split()):.80}`; keep to decimal "
            "constants, enums without values, and structs of fields such as `u32 name[kCount];`"
        )

    def integer(word: str, code: str) -> int:
        if word.isdecimal() and word == str(int(word)):  # C++ reads 010 as octal.
            return int(word)
        return integers[word] if word in integers else refuse(code)

    def field(code: str) -> tuple[str, Any]:
        kind, pointer, name, extents = (_FIELD.fullmatch(code.strip()) or refuse(code)).groups()
        ctype = ctypes.c_uint64 if pointer else types.get(kind) or refuse(code)
        for extent in reversed(re.findall(r"\w+", extents)):
            ctype *= integer(extent, code)
        return name, ctype

    while position < len(text):
        match = _DECLARATION.match(text, position) or refuse(text[position:])
        position = match.end()
        if name := match["constant"]:
            found[name] = integers[name] = integer(match["value"], match[0])
            if found[name] >> 31:
                refuse(match[0])
        elif name := match["enum"]:
            found[name] = enum.IntEnum(name, re.findall(r"\w+", match["members"]), start=0)
            types[name] = types.get(match["base"]) or refuse(match[0])
        elif name := match["struct"]:
            fields = list(map(field, match["fields"].split(";")[:-1]))
            base = ctypes.Union if match["keyword"] == "union" else ctypes.Structure
            found[name] = types[name] = type(name, (base,), {"_fields_": fields})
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
MAX_CPU_THREAD_GROUPS: int = _LAYOUT["kMaxCpuThreadGroups"]
WARP_SIZE: int = _LAYOUT["kWarpSize"]
THREAD_GROUP_WARPS: int = _LAYOUT["kThreadGroupWarps"]
Q8_ELEMENTS: int = _LAYOUT["kQ8Elements"]
Q8_BYTES: int = _LAYOUT["kQ8Bytes"]
NOTE_BYTES: int = _LAYOUT["kNoteBytes"]
OWNER_DIED: int = _LAYOUT["kOwnerDied"]

Arithmetic = _LAYOUT["Arithmetic"]
CallKind = _LAYOUT["CallKind"]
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
Detail = _LAYOUT["Detail"]
Header = _LAYOUT["Header"]
Hint = _LAYOUT["Hint"]
Launch = _LAYOUT["Launch"]
Log = _LAYOUT["Log"]
OpLaunch = _LAYOUT["OpLaunch"]
Queue = _LAYOUT["Queue"]
Signature = _LAYOUT["Signature"]
Status = _LAYOUT["Status"]
Counters = _LAYOUT["Counters"]
