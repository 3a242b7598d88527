"""What the rivals cannot do, as far as that is known before their libraries are loaded.

Each function returns the cause, or None. No cause names a size, so that a sweep tells it once.
"""

from allreduce.bench.trial import TrialCase
from allreduce.dtypes import ITEMSIZES

TORCH_UNROLLED_RANKS = (2, 4, 8)  # Some of PyTorch's kernels exist only for these.
_COLLECTIVES = ("allreduce", "allreduce_async", "allgather", "reduce_scatter")


def placement_problem(ranks: int, in_one_process: bool, nodes: int = 1) -> str | None:
    if ranks < 2:
        return "it needs at least 2 ranks"
    if in_one_process:
        return "it needs a process for each rank"
    return "it needs all ranks on one node" if nodes > 1 else None


def nccl_case_problem(case: TrialCase, ranks: int) -> str | None:
    ops = ("sum", "avg") if case.collective == "reduce_scatter" else ("sum",)
    return _missing_kernel(case, ("float32", "float16", "bfloat16"), ops)


def torch_case_problem(case: TrialCase, ranks: int) -> str | None:
    if problem := _missing_kernel(case, ("float32", "bfloat16"), ("sum",)):
        return problem
    if case.collective == "reduce_scatter" and ranks not in TORCH_UNROLLED_RANKS:
        return f"it has no reduce_scatter for {ranks} ranks"
    multiple = 4 if case.row.movement.is_in_place else 16
    if case.count(ranks) * ITEMSIZES[case.dtype] % multiple:
        return f"its {case.collective} takes only arrays of a multiple of {multiple} bytes"
    return None


def _missing_kernel(case: TrialCase, dtypes: tuple[str, ...], ops: tuple[str, ...]) -> str | None:
    if case.collective not in _COLLECTIVES:
        return f"it has no {case.collective}"
    if case.row.movement.reduces and not (case.dtype in dtypes and case.op in ops):
        return f"its {case.collective} takes only -o {','.join(ops)} -d {','.join(dtypes)}"
    return None if case.size else "it launches no kernel for an empty array"


CASE_PROBLEMS = {"nccl-symmetric": nccl_case_problem, "torch-symmetric": torch_case_problem}
