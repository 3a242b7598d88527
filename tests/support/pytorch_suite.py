"""Runs PyTorch's own distributed tests, which its wheel ships, on the ranks of a job.

PyTorch starts new processes for each test. Here each only gets a new process group.
"""

import contextlib
import functools
import os
import sys
import traceback
import unittest
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from support.ranks import world

PASSED, SKIPPED = "passed", "skipped"
_TIMEOUT_SECONDS = 60


def load(builtin, stands_in):
    """Load the tests as for the `builtin` backend, and return their names.

    With `stands_in`, ours replaces it under its name.
    """
    os.environ.update(BACKEND=builtin, WORLD_SIZE=str(world().size), INIT_METHOD="file://")
    if stands_in:
        from allreduce.torch import takeover

        takeover.install()
    return [name for name in dir(_suite()) if name.startswith("test_")]


def run(name, backend, folder):
    """Return PASSED, SKIPPED or a traceback. `folder` is a new one, the same for all ranks."""
    from torch.testing._internal.common_distributed import TEST_SKIPS

    case = _suite()(name)
    case.rank, case.file_name = world().rank, f"{folder}/store"
    if getattr(getattr(case, name), "__unittest_skip__", False):
        return SKIPPED
    try:
        with _as_in_a_new_process(folder), _group(case, name, backend), _sharing_gpus():
            getattr(case, name)()
    except unittest.SkipTest:
        return SKIPPED
    except SystemExit as stop:
        is_skip = any(stop.code == skip.exit_code for skip in TEST_SKIPS.values())
        return SKIPPED if is_skip else traceback.format_exc()
    except Exception:
        return traceback.format_exc()
    return PASSED


@functools.cache
def _suite():
    from torch.testing._internal import common_distributed

    common_distributed.skip_if_small_worldsize = unittest.skipIf(world().size < 3, "too few ranks")
    if _shares_gpus():
        _stop_counting_gpus(common_distributed)
    torch.manual_seed(0)  # The import makes a model that all ranks must agree on.
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def __init__(self, name):
            super().__init__(name)
            delattr(self, name)  # The wrapper that would start processes.

    return Suite


@contextlib.contextmanager
def _as_in_a_new_process(folder):
    from torch.testing._internal.distributed import distributed_test

    for part in ("barrier", "test_dir"):
        Path(folder, part).mkdir(parents=True, exist_ok=True)
    distributed_test.Barrier.barrier_id = 0
    torch.manual_seed(0)
    distributed_test.INIT_METHOD = f"file://{folder}/another_store"
    with (
        mock.patch.dict(os.environ, TEMP_DIR=folder),
        mock.patch.object(sys, "excepthook"),
        warnings.catch_warnings(record=True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield
    dist.set_debug_level_from_env()


@contextlib.contextmanager
def _group(case, name, backend):
    from torch.testing._internal.distributed.distributed_test import CUSTOM_PG_TIMEOUT

    import allreduce.torch  # noqa: F401

    seconds = CUSTOM_PG_TIMEOUT.get(name, _TIMEOUT_SECONDS)
    dist.init_process_group(
        backend,
        init_method=case.init_method,
        rank=case.rank,
        world_size=world().size,
        timeout=timedelta(seconds=seconds),
    )
    try:
        world().barrier()  # A test that skips at once must not leave its peers in their set-up.
        yield
        case._barrier(wait_for=world().size)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


# The tests give rank `r` GPU `r`. With fewer GPUs than ranks, it gets `r % GPUs`.


def _shares_gpus():
    return os.environ["BACKEND"] == "nccl" and torch.cuda.device_count() < world().size


def _stop_counting_gpus(helpers):
    def needs(gpus):
        return unittest.skipIf(gpus > world().size, "too few ranks")

    helpers.skip_if_no_gpu = needs(1)
    helpers.skip_if_lt_x_gpu = lambda gpus, **_: needs(gpus)
    helpers.nccl_skip_if_lt_x_gpu = lambda _, gpus: needs(gpus)
    helpers.require_n_gpus_for_nccl_backend = lambda gpus, _: needs(gpus)
    helpers.init_multigpu_helper = lambda size, _: {rank: [rank] for rank in range(size)}


def _folded(device):
    if isinstance(device, str) and device.startswith("cuda:"):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cuda" and device.index:
        return torch.device("cuda", _folded(device.index))
    if type(device) is int and device > 0:
        return device % torch.cuda.device_count()
    return device


class _FoldingMode(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if "device" in keywords:
            keywords["device"] = _folded(keywords["device"])
        if function in (torch.Tensor.cuda, torch.Tensor.to):
            arguments = tuple(map(_folded, arguments))
        return function(*arguments, **keywords)


@contextlib.contextmanager
def _sharing_gpus():
    if not _shares_gpus():
        yield
        return
    ddp, index_of = torch.nn.parallel.distributed, torch.cuda._get_device_index

    def folded_index(*arguments, **keywords):
        return _folded(index_of(*arguments, **keywords))

    with (
        _FoldingMode(),
        mock.patch.object(torch.cuda, "_get_device_index", folded_index),
        mock.patch.object(torch.cuda.memory, "_get_device_index", folded_index),
        mock.patch.object(torch.accelerator, "_get_device_index", folded_index),
        mock.patch.object(ddp, "_get_device_index", folded_index),
    ):
        yield
