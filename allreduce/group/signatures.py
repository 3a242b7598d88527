"""A call's header as bytes, and a disagreement between headers in words."""

import ctypes
from collections import Counter
from collections.abc import Mapping

from allreduce.devices import layout
from allreduce.errors import MismatchError, list_by_rank

HEADER_BYTES = ctypes.sizeof(layout.Header)
SIGNATURE_BYTES = ctypes.sizeof(layout.Signature)


def make_header(
    collective: str,
    *,
    count: int = 0,
    dtype: str = "float32",
    op: str = "sum",
    path: str = "oneshot",
    arithmetic: str = "native",
    on_gpu: bool = False,
    channels: int = 0,
    location: int = 0,
) -> bytes:
    signature = layout.Signature(
        count=count,
        collective=layout.Collective[collective],
        dtype=layout.DType[dtype],
        op=layout.Op[op],
        path=layout.Path[path],
        arithmetic=layout.Arithmetic[arithmetic],
        target=layout.Target["gpu" if on_gpu else "cpu"],
        channels=channels,
    )
    return bytes(layout.Header(signature, location))


def mismatch(call: str, headers: Mapping[int, bytes], *, in_time: bool = True) -> MismatchError:
    """Return the error for ranks whose headers differ. It blames those outside the majority."""
    signatures = {rank: header[:SIGNATURE_BYTES] for rank, header in headers.items()}
    commonest, votes = Counter(signatures.values()).most_common(1)[0]
    has_majority = 2 * votes > len(signatures)
    table = list_by_rank({rank: _in_words(signature) for rank, signature in signatures.items()})
    outcome = "No array was changed." if in_time else "With check=False, arrays may have changed."
    return MismatchError(
        f"ranks disagree on {call}\n{table}\n"
        f"Every rank must make the same calls in the same order. {outcome}",
        (rank for rank in signatures if not has_majority or signatures[rank] != commonest),
    )


def _in_words(raw: bytes) -> str:
    signature = layout.Signature.from_buffer_copy(raw)
    collective: str = layout.Collective(signature.collective).name
    array = f"{layout.DType(signature.dtype).name}[{signature.count}]"
    device = layout.Target(signature.target).name.upper()
    if collective == "refused":
        return "a call that was refused for its arguments"
    if collective == "empty":
        return f"empty {array} on the {device}"
    if collective != "allreduce":
        return collective
    path = layout.Path(signature.path).name
    if signature.arithmetic:
        path += f" ({layout.Arithmetic(signature.arithmetic).name})"
    return f"allreduce {layout.Op(signature.op).name} {array} on the {device}, by {path}"
