"""The constants, enums and structs of `csrc/layout.h`, as the compiler has laid them out."""

import ctypes
import enum
import functools
import hashlib
import re
from typing import Any, NoReturn, TypeAlias

from allreduce import _native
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


MAX_RANKS: int = _native.layout.MAX_RANKS
CPU_PACK_BYTES: int = _native.layout.CPU_PACK_BYTES
GPU_PACK_BYTES: int = _native.layout.GPU_PACK_BYTES
MAX_CPU_THREAD_GROUPS: int = _native.layout.MAX_CPU_THREAD_GROUPS
WARP_SIZE: int = _native.layout.WARP_SIZE
THREAD_GROUP_WARPS: int = _native.layout.THREAD_GROUP_WARPS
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
Header = _native.layout.Header
Hint = _native.layout.Hint
Signature = _native.layout.Signature
Status = _native.layout.Status
Counters = _native.layout.Counters
