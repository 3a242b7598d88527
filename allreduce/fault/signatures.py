"""A call's header as bytes, and a disagreement between headers in words."""

import ctypes
from collections import Counter
from collections.abc import Mapping
from typing import Any

from allreduce.devices import layout
from allreduce.errors import MismatchError, list_by_rank

HEADER_BYTES = ctypes.sizeof(layout.Header)
SIGNATURE_BYTES = ctypes.sizeof(layout.Signature)

# The collectives that another library may make in a pipeline's stead.
FALLBACK_COLLECTIVES = (
    "allreduce",
    "reduce",
    "allgather",
    "reduce_scatter",
    "gather",
    "scatter",
    "alltoall",
)


def make_header(
    collective: str,
    *,
    count: int = 0,
    dtype: str = "float32",
    op: str = "sum",
    wire: str = "exact",
    path: str = "oneshot",
    arithmetic: str = "native",
    on_gpu: bool = False,
    by_copy_engines: bool = False,
    channels: int = 0,
    detail: int = 0,
    location: int = 0,
) -> bytes:
    signature = layout.Signature(
        count=count,
        collective=layout.Collective[collective],
        dtype=layout.DType[dtype],
        op=layout.Op[op],
        wire=layout.Wire[wire],
        path=layout.Path[path],
        arithmetic=layout.Arithmetic[arithmetic],
        target=layout.Target["gpu" if on_gpu else "cpu"],
        by_copy_engines=by_copy_engines,
        channels=channels,
        detail=detail,
    )
    return bytes(layout.Header(signature, location))


def mismatch(call: str, headers: Mapping[int, bytes], *, in_time: bool = True) -> MismatchError:
    """Return the error for ranks whose headers differ. It blames those outside the majority."""
    signatures = {rank: header[:SIGNATURE_BYTES] for rank, header in headers.items()}
    table = list_by_rank({rank: in_words(signature) for rank, signature in signatures.items()})
    outcome = "No array was changed." if in_time else "With check=False, arrays may have changed."
    return MismatchError(
        f"ranks disagree on {call}\n{table}\n"
        f"Every rank must make the same calls in the same order. {outcome}",
        _outside_the_majority(signatures),
    )


def unchecked_mismatch(number: int, digests: Mapping[int, bytes]) -> MismatchError:
    return MismatchError(
        f"ranks disagree on an unchecked call before call {number}\n"
        "Arrays may have changed. Run with check=True to see which call it is.",
        _outside_the_majority(digests),
    )


def _outside_the_majority(values: Mapping[int, bytes]) -> list[int]:
    """All ranks, if there is no majority."""
    commonest, votes = Counter(values.values()).most_common(1)[0]
    return [rank for rank in values if 2 * votes <= len(values) or values[rank] != commonest]


def in_words(raw: bytes) -> str:
    try:
        return _describe(layout.Signature.from_buffer_copy(raw))
    except (ValueError, IndexError):  # A field holds none of its enum's values.
        return f"an unknown call ({raw[:SIGNATURE_BYTES].hex()})"


def _describe(signature: Any) -> str:
    collective: str = layout.Collective(signature.collective).name
    array = f"{layout.DType(signature.dtype).name}[{signature.count}]"
    device = layout.Target(signature.target).name.upper()
    if collective == "refused":
        return "a call that was refused for its arguments"
    if collective == "fallback":
        return f"{FALLBACK_COLLECTIVES[signature.detail]}, by PyTorch's own backend"
    if collective == "replay":
        return f"a compiled function's graph with NCCL in it, of digest {signature.detail:08x}"
    if collective == "empty":
        return f"empty {array} on the {device}"
    if signature.collective >= layout.Collective.barrier:
        return collective
    op = layout.Op(signature.op).name
    call = {
        "allreduce": f"{op} {array}",
        "allreduce_many": f"{op} {array} of a list with digest {signature.detail:08x}",
        "broadcast": f"{array} from rank {signature.detail}",
        "allgather": f"{array} a rank",
        "reduce_scatter": f"{op} {array} a rank",
    }[collective]
    if collective == "allreduce" and signature.detail:
        collective, call = "allreduce_rmsnorm", f"{array} in rows of {signature.detail}"
    way = layout.Path(signature.path).name
    if signature.arithmetic:
        way += f" ({layout.Arithmetic(signature.arithmetic).name})"
    if signature.by_copy_engines:
        way += " (copy engines)"
    if signature.wire:
        way += f", as {layout.Wire(signature.wire).name}"
    return f"{collective} {call} on the {device}, by {way}"
