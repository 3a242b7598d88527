"""The reductions that other libraries lack. What only moves data, they move as bytes."""

from allreduce.backends.nccl_link import NCCL_OPS
from allreduce.bench.mpi_calls import MPI_TYPES
from allreduce.dtypes import DTYPES, OPS

_NOT_IN_PYTORCHS_BACKENDS = ("int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


def reduction_problem(baseline: str | None, dtype: str, op: str, through_torch: bool) -> str | None:
    """Say why a sweep with this baseline cannot reduce a dtype by an op, if it cannot."""
    uses_nccl = baseline in ("nccl", "best")
    if through_torch and not OPS[op].torch_name:
        return f"torch.distributed has no -o {op}"
    if uses_nccl and op not in NCCL_OPS:
        return f"--vs {baseline} cannot take -o {op}: NCCL has only {', '.join(NCCL_OPS)}"
    if through_torch:
        is_complex_product = DTYPES[dtype].kind == "complex" and op == "prod"
        if baseline and (dtype in _NOT_IN_PYTORCHS_BACKENDS or is_complex_product):
            return f"--vs {baseline} cannot take -o {op} of {dtype}: not every PyTorch has it"
    elif uses_nccl and not DTYPES[dtype].nccl_name:
        return f"--vs {baseline} cannot reduce {dtype}: CuPy's NCCL has no such type"
    elif baseline == "mpi" and dtype not in MPI_TYPES:
        return f"--vs mpi cannot reduce {dtype}: MPI has no such type"
    return None
