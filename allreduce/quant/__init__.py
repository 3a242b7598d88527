"""Block formats for quantised weights, in NumPy, laid out byte for byte as GGUF stores them."""

from allreduce.quant.base import BlockFormat
from allreduce.quant.fp4 import MXFP4, NVFP4
from allreduce.quant.k_quants import Q2_K, Q4_K, Q5_K, Q6_K
from allreduce.quant.single_scale import Q1_0, Q4_0, Q5_0, Q8_0

FORMATS: dict[str, BlockFormat] = {
    each.name: each for each in (Q8_0, Q4_0, Q1_0, MXFP4, NVFP4, Q5_0, Q2_K, Q4_K, Q5_K, Q6_K)
}
QUANTIZABLE = tuple(name for name, block in FORMATS.items() if block.encode)

__all__ = ["FORMATS", "QUANTIZABLE", "BlockFormat"]
