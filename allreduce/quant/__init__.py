"""Block formats for quantised weights, in NumPy, laid out byte for byte as GGUF stores them."""

from allreduce.quant import mxfp4, nvfp4, q1_0, q2_k, q4_0, q4_k, q5_0, q5_k, q6_k, q8_0
from allreduce.quant.base import Format

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        q8_0.FORMAT,
        q4_0.FORMAT,
        q1_0.FORMAT,
        mxfp4.FORMAT,
        nvfp4.FORMAT,
        q5_0.FORMAT,
        q2_k.FORMAT,
        q4_k.FORMAT,
        q5_k.FORMAT,
        q6_k.FORMAT,
    )
}
QUANTIZABLE = tuple(name for name, block in FORMATS.items() if block.encode)

__all__ = ["FORMATS", "QUANTIZABLE", "Format"]
