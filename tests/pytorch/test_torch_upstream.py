"""PyTorch's own distributed tests: each that passes on its backend must pass on ours."""

import contextlib
import tempfile

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's tests import it.

from support import pytorch_suite
from support.job import Job
from support.pytorch_suite import PASSED, SKIPPED

from allreduce.testing import RankError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_torch")]

FAILED = "failed"
PARTS = 4  # They can run side by side.
EXEMPT = {
    "cpu": {
        # They want Gloo's wording of a timeout, and no error on the rank that was late.
        "test_barrier_timeout_full_group",
        "test_barrier_timeout_global",
        "test_barrier_timeout_group",
    },
    "gpu": {
        # They want NCCL's name, or its own records in a profile.
        "test_get_backend",
        "test_ddp_profiling_execution_trace",
        "test_ddp_profiling_torch_profiler",
        # They use only NCCL's and Gloo's own groups, and leave NCCL's hanging.
        "test_monitored_barrier_allreduce_hang",
        "test_monitored_barrier_allreduce_hang_wait_all_ranks",
        # Its ranks differ in their calls, and it wants `destroy_process_group` to say nothing.
        "test_ddp_model_diff_shape_across_ranks",
        # They want a GPU for each rank.
        "test_ddp_device",
        "test_ddp_logging_data_gpu",
    },
}


class Suite:
    """The tests on one backend, in a job that is started anew after each failure."""

    def __init__(self, device, is_ours):
        self.on_gpu = device == "gpu"
        self.builtin = "nccl" if self.on_gpu else "gloo"
        # Under PyTorch's own name they also check the profile's events. On a GPU they want those
        # marked as asynchronous, which Python cannot do.
        self.stands_in = is_ours and not self.on_gpu
        self.backend = "allreduce" if is_ours and self.on_gpu else self.builtin
        self.job = None

    def start(self):
        """Start the job unless it runs, and return the names of the tests."""
        if not self.job:
            shared_gpu = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "8"}
            self.job = Job(2, shared_gpu, mps=True) if self.on_gpu else Job(3)
            self._names = self.job.run(pytorch_suite.load, self.builtin, self.stands_in)[0]
        return self._names

    def run(self, name):
        self.start()
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes = self.job.run(pytorch_suite.run, name, self.backend, folder)
            except RankError as error:
                outcomes = [str(error)]
        print(f"{name} on {self.backend}:", *outcomes)  # pytest shows it if the test fails.
        if set(outcomes) <= {PASSED, SKIPPED}:
            return outcomes[0]
        self.close()
        return FAILED

    def close(self):
        if self.job:
            self.job.close()
        self.job = None


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def suites(request):
    """The device, and its suites. The parts share them, since a rank takes seconds to load one."""
    ours, theirs = Suite(request.param, is_ours=True), Suite(request.param, is_ours=False)
    with contextlib.closing(ours), contextlib.closing(theirs):
        yield request.param, ours, theirs


@pytest.mark.parametrize("part", range(PARTS))
def test_what_passes_on_pytorchs_own_backend_passes_on_ours(suites, part):
    device, ours, theirs = suites
    names = [name for name in ours.start() if name not in EXEMPT[device]]
    outcomes = {name: ours.run(name) for name in names[part::PARTS]}
    failed = [name for name, outcome in outcomes.items() if outcome == FAILED]
    assert [name for name in failed if theirs.run(name) == PASSED] == []
    assert list(outcomes.values()).count(PASSED) >= 20
