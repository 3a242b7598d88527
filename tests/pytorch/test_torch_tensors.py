"""The backend takes its dtypes from the package's table."""

import runpy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist

from allreduce.dtypes import DTYPES, DType
from allreduce.torch import tensors


def test_a_new_row_needs_no_change_in_the_backend():
    rows = [
        DType("uint32", 4, "uint32", "NCCL_UINT32"),
        DType("unknown_to_pytorch", 2, "float32", None, is_float=True),
    ]
    with mock.patch.dict(DTYPES, {row.name: row for row in rows}):
        module = runpy.run_path(tensors.__file__)
    tensor = torch.empty(1, dtype=torch.uint32)
    assert module["pipeline_op"](dist.ReduceOp(dist.ReduceOp.SUM), tensor) == "sum"
    assert module["pipeline_op"](dist.ReduceOp(dist.ReduceOp.AVG), tensor) is None
    assert module["as_bits"](tensor) is tensor


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_other_dtypes_move_as_one_of_their_size_that_nccl_has(dtype):
    row = DTYPES[str(tensors.as_bits(torch.empty(1, dtype=dtype)).dtype).removeprefix("torch.")]
    assert row.itemsize == dtype.itemsize
    assert row.nccl_name
