"""A call's header as bytes, and a disagreement between headers in words."""

import functools
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from allreduce.collectives import COLLECTIVES
from allreduce.devices import layout
from allreduce.dtypes import DTYPES, OPS
from allreduce.errors import MismatchError, list_by_rank
from allreduce.wires import WIRES

HEADER_BYTES: int = layout.Header.SIZE
SIGNATURE_BYTES: int = layout.Signature.SIZE

# For some ranks of an exchange, the bytes that each sends to every rank, and expects from it.
PairBytes = Mapping[int, tuple[Sequence[int], Sequence[int]]]

_MAX_PAIRS_SHOWN = 8
_OP_NAMES = {op.member: name for name, op in OPS.items()}
_NO_DETAIL, _NO_HINT = layout.Detail(), layout.Hint()


def make_header(
    kind: str, detail: layout.Struct = _NO_DETAIL, hint: layout.Struct = _NO_HINT
) -> bytes:
    """Return the header of a call that moves no array. `kind` is a member of `CallKind`."""
    signature = layout.Signature(kind=layout.CallKind[kind], detail=detail)
    return bytes(layout.Header(signature=signature, hint=hint))


REFUSED, CLOSE, LEFT = map(make_header, ("rejected", "close", "left"))


def empty_header(count: int, dtype: str, on_gpu: bool) -> bytes:
    signature = layout.Signature(
        count=count, kind=layout.CallKind.empty, dtype=layout.DType[dtype], target=_target(on_gpu)
    )
    return bytes(layout.Header(signature=signature))


def collective_header(
    collective: str,
    *,
    count: int = 0,
    dtype: str = "float32",
    op: str = "sum",
    wire: str = "exact",
    path: str = "oneshot",
    arithmetic: str = "native",
    on_gpu: bool = False,
    motion: str = "pushed",
    channels: int = 0,
    variant: str = "",
    detail: layout.Struct = _NO_DETAIL,
    hint: layout.Struct = _NO_HINT,
) -> bytes:
    signature = layout.Signature(
        count=count,
        kind=layout.CallKind.collective,
        collective=layout.Collective[collective],
        dtype=layout.DType[dtype],
        op=layout.Op[OPS[op].member],
        wire=layout.Wire[wire],
        path=layout.Path[path],
        arithmetic=layout.Arithmetic[arithmetic],
        target=_target(on_gpu),
        motion=layout.Motion[motion],
        channels=channels,
        variant=zlib.crc32(variant.encode()) % 0xFFFF + 1 if variant else 0,
        detail=detail,
    )
    return bytes(layout.Header(signature=signature, hint=hint))


def mismatch(
    call: str, headers: Mapping[int, bytes], lines: Mapping[int, str], *, in_time: bool = True
) -> MismatchError:
    """Return the error for ranks whose headers differ. It blames those outside the majority."""
    signatures = {rank: header[:SIGNATURE_BYTES] for rank, header in headers.items()}
    calls = ((in_words(each), lines.get(rank, "")) for rank, each in signatures.items())
    table = list_by_rank(dict(zip(signatures, beside_their_lines(calls), strict=True)))
    outcome = "No array was changed." if in_time else "With check=False, arrays may have changed."
    return MismatchError(
        f"ranks disagree on {call}\n{table}\n"
        f"Every rank must make the same calls in the same order. {outcome}",
        _outside_the_majority(signatures),
    )


def beside_their_lines(calls: Iterable[tuple[str, str]]) -> list[str]:
    """Return each call's words and then its line of the program, in two columns."""
    calls = list(calls)
    width = max((len(words) for words, line in calls if line), default=0)
    return [f"{words:{width}}   {line}" if line else words for words, line in calls]


def counts_mismatch(call: str, signature: bytes, counts: PairBytes) -> MismatchError:
    """Return the error for an exchange in which a rank expects other than what it is sent."""
    fields = layout.Signature.from_bytes(signature)
    itemsize = DTYPES[layout.DType(fields.dtype).name].itemsize
    pairs = unequal_pairs(counts, itemsize, itemsize == 1 and fields.variant > 0)
    return MismatchError(
        f"ranks disagree on the counts of {call}, {in_words(signature)}\n{list_pairs(pairs)}\n"
        "What one rank sends must be what the other expects. No array was changed.",
        {rank for pair in pairs for rank in pair},
    )


def unequal_pairs(counts: PairBytes, itemsize: int, is_opaque: bool) -> dict[tuple[int, int], str]:
    """Describe each sender and receiver that disagree."""
    noun = "byte" if is_opaque else "element"
    return {
        (sender, receiver): f"rank {sender} sends {count_in_words(sent[receiver], itemsize, noun)} "
        f"to rank {receiver}, which expects {expected[sender] // itemsize}"
        for sender, (sent, _) in counts.items()
        for receiver, (_, expected) in counts.items()
        if sent[receiver] != expected[sender]
    }


def list_pairs(pairs: Mapping[tuple[int, int], str]) -> str:
    lines = list(pairs.values())
    if len(lines) > _MAX_PAIRS_SHOWN:
        lines[_MAX_PAIRS_SHOWN:] = [f"and {len(lines) - _MAX_PAIRS_SHOWN} more"]
    return "\n".join(f"  {line}" for line in lines)


def count_in_words(nbytes: int, itemsize: int, noun: str = "element") -> str:
    count = nbytes and nbytes // itemsize
    return f"{count} {noun}{'' if count == 1 else 's'}"


def unchecked_mismatch(number: int, digests: Mapping[int, bytes]) -> MismatchError:
    return MismatchError(
        f"ranks disagree on an unchecked call before call {number}\n"
        "Arrays may have changed. Run with check=True to see which call it is.",
        _outside_the_majority(digests),
    )


@functools.lru_cache(1024)
def in_words(raw: bytes) -> str:
    """Describe the call that a header or a signature announces."""
    try:
        return _describe(layout.Signature.from_bytes(raw))
    except (ValueError, LookupError):  # A field holds none of its enum's values.
        return f"an unknown call ({raw[:SIGNATURE_BYTES].hex()})"


def _target(on_gpu: bool) -> int:
    return int(layout.Target["gpu" if on_gpu else "cpu"])


def _outside_the_majority(values: Mapping[int, bytes]) -> list[int]:
    """Return the ranks that differ from the majority, or all if there is none."""
    commonest, votes = Counter(values.values()).most_common(1)[0]
    return [rank for rank in values if 2 * votes <= len(values) or values[rank] != commonest]


def _describe(signature: layout.Struct) -> str:
    kind: str = layout.CallKind(signature.kind).name
    dtype = layout.DType(signature.dtype).name
    array = f"{dtype}[{signature.count}]"
    device, detail = layout.Target(signature.target).name.upper(), signature.detail
    if kind == "rejected":
        return "a call that was refused for its arguments"
    if kind == "fallback":
        return "allreduce of a sparse tensor, by PyTorch's own backend"
    if kind == "replay":
        return f"a compiled function's graph with NCCL in it, of digest {detail.digest:08x}"
    if kind == "empty":
        return f"empty {array} on the {device}"
    if kind != "collective":
        return kind
    row = COLLECTIVES[layout.Collective(signature.collective).name]
    op = _OP_NAMES[layout.Op(signature.op).name]
    array = dtype if row.is_exchange else array
    if signature.variant:
        meaning = "scaled" if row.reduces else "the bytes of a dtype or list"
        array += f" ({meaning}, with digest {signature.variant:04x})"
    route = layout.Path(signature.path).name
    if signature.arithmetic:
        route += f" ({layout.Arithmetic(signature.arithmetic).name})"
    if signature.motion:
        route += f" ({layout.Motion(signature.motion).name.replace('_', ' ')})"
    if signature.wire:
        route += f", as {WIRES[layout.Wire(signature.wire).name].name}"
    if row.name == "allreduce" and detail.has_feedback:
        route += " with feedback"
    arguments = row.description.format(op=op, array=array, detail=detail)
    return f"{row.name} {arguments} on the {device}, by {route}"
