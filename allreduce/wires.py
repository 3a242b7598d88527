"""The table of wire formats: how elements are encoded while they travel between ranks.

A new one needs a row here, its name in `Wire` of `csrc/layout.h`, and its `Format` in
`csrc/collectives/wire.h`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from allreduce.dtypes import DTYPES

_SLICE_ALIGNMENT = 128  # In bytes.


class Coding(NamedTuple):
    """A wire format on one kind of device. A *unit* is what a thread sends at once."""

    elements: int  # In a unit.
    nbytes: int  # Of a unit.
    ll_bytes: int  # Of a unit together with the LL protocol's stamps.
    granule: int  # A slice's units are a multiple of this.


@dataclass(frozen=True)
class WireFormat:
    """An encoding. Elements travel as they are, as another dtype, or in quantised blocks."""

    name: str
    dtypes: tuple[str, ...]  # Of the arrays that it takes.
    travels_as: str | None = None
    block: Coding | None = None
    packs_a_unit: int = 1  # What a GPU thread holds of the array, in 16-byte packs, for one unit.

    def coding(self, dtype: str, pack_bytes: int) -> Coding:
        """Return the units of a dtype, on a device whose threads move `pack_bytes` at once."""
        elements = pack_bytes // DTYPES[self.travels_as or dtype].itemsize
        plain = Coding(elements, pack_bytes, 2 * pack_bytes, _SLICE_ALIGNMENT // pack_bytes)
        return self.block or plain


EXACT = WireFormat("exact", tuple(DTYPES))
WIRES = {
    row.name: row
    for row in (
        EXACT,
        WireFormat("bf16", ("float32", "bfloat16"), travels_as="bfloat16", packs_a_unit=2),
        WireFormat(
            "q8_0",
            ("float32", "float16", "bfloat16"),
            block=Coding(elements=32, nbytes=34, ll_bytes=80, granule=32),
            packs_a_unit=8,
        ),
        WireFormat(
            "q4",
            ("float32", "float16", "bfloat16"),
            block=Coding(elements=32, nbytes=18, ll_bytes=48, granule=32),
            packs_a_unit=8,
        ),
    )
}
LOSSY_WIRES = tuple(name for name, row in WIRES.items() if row is not EXACT)


def wire_for(name: str | None, dtype: str) -> WireFormat:
    """Return the format in which a dtype travels, if a caller asks for this `wire`."""
    row = EXACT if name is None else WIRES[name]
    if dtype not in row.dtypes:
        raise TypeError(f"wire '{name}' takes arrays of {', '.join(row.dtypes)}, not {dtype}")
    return EXACT if row.travels_as == dtype else row
