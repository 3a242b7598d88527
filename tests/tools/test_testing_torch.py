"""`Job.run_in_process_group`."""

import os
import time

import pytest
from support.job import Job

from allreduce import MismatchError
from allreduce.testing import RankError

torch = pytest.importorskip("torch")
dist = torch.distributed

pytestmark = pytest.mark.usefixtures("with_torch")


def options_for(device):
    return {"device": "cpu"} if device == "cpu" else {}


def total(device, scale):
    x = torch.full((1,), scale * (dist.get_rank() + 1.0), device=device)
    dist.all_reduce(x)
    if device.type == "cuda":
        assert device.index == torch.cuda.current_device()
        assert device.index == dist.get_rank() % torch.cuda.device_count()
    return dist.get_backend(), device.type, os.environ["LOCAL_RANK"], x.item()


def skip(device):
    pytest.skip("not in this group")


def test_each_call_gets_a_group_of_its_own(job, device):
    ranks, kind, options = job(2), "cuda" if device == "gpu" else "cpu", options_for(device)
    for scale in (1, 2):
        expected = [("allreduce", kind, str(rank), 3 * scale) for rank in range(2)]
        assert ranks.run_in_process_group(total, scale, **options) == expected
        with pytest.raises(pytest.skip.Exception, match="not in this group"):
            ranks.run_in_process_group(skip, **options)
        assert ranks.run(dist.is_initialized) == [False, False]


def chosen_path(device):
    import allreduce.torch

    path = allreduce.torch.pipeline().explain(torch.ones(4)).path
    dist.destroy_process_group()  # A function may do that itself.
    return path


def test_options_reach_the_groups_pipeline(job):
    assert job(2).run_in_process_group(chosen_path, device="cpu", path="ring") == ["ring"] * 2


def disagree(device):
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device=device), async_op=True)


@pytest.mark.slow
def test_a_fault_of_queued_work_is_raised(device):
    with Job(2, mps=device == "gpu") as job, pytest.raises(RankError) as caught:
        job.run_in_process_group(disagree, **options_for(device))
    assert isinstance(caught.value.__cause__, MismatchError)


def be_late(device):
    x = torch.ones(1, device=device)
    time.sleep(100) if dist.get_rank() == 1 else dist.all_reduce(x)
    return x.item()


@pytest.mark.slow
def test_the_sleeper_is_blamed(device):
    with Job(2, mps=device == "gpu") as job:
        job.run_in_process_group(total, 1, **options_for(device))
        job._deadline = 5 if device == "gpu" else 2  # It need not cover PyTorch's import now.
        with pytest.raises(RankError, match=r"(?s)^rank 1 .*rank 0 .*waiting for other") as caught:
            job.run_in_process_group(be_late, **options_for(device))
    assert caught.value.ranks == [1]
    assert "site-packages" not in str(caught.value)
