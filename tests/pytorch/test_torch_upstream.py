"""PyTorch's own distributed tests: each that passes on its backend must pass on ours."""

import tempfile

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's tests import it.

from support import pytorch_suite
from support.job import Job
from support.pytorch_suite import PASSED, SKIPPED

from allreduce.testing import RankError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_torch")]

PARTS = 4  # They can run side by side.
# These require the wording of Gloo's timeouts.
EXEMPT = {
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_global",
    "test_barrier_timeout_group",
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
        """Return the names of the tests."""
        shared_gpu = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "8"}
        self.job = Job(2, shared_gpu, mps=True) if self.on_gpu else Job(3)
        return self.job.run(pytorch_suite.load, self.builtin, self.stands_in)[0]

    def run(self, name):
        if not self.job:
            self.start()
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes = self.job.run(pytorch_suite.run, name, self.backend, folder)
            except RankError as error:
                outcomes = [str(error)]
        if failures := [each for each in outcomes if each not in (PASSED, SKIPPED)]:
            self.close()
        return "\n".join(failures) or outcomes[0]

    def close(self):
        if self.job:
            self.job.close()
        self.job = None


@pytest.mark.parametrize("part", range(PARTS))
def test_what_passes_on_pytorchs_own_backend_passes_on_ours(device, part, request):
    ours, theirs = Suite(device, is_ours=True), Suite(device, is_ours=False)
    request.addfinalizer(ours.close)
    request.addfinalizer(theirs.close)
    outcomes = {name: ours.run(name) for name in ours.start()[part::PARTS] if name not in EXEMPT}
    failed = {name: why for name, why in outcomes.items() if why not in (PASSED, SKIPPED)}
    regressions = [name for name in failed if theirs.run(name) == PASSED]
    passed = list(outcomes.values()).count(PASSED)
    print(f"{passed} passed", *(f"{name} failed: {why}" for name, why in failed.items()), sep="\n")
    assert not regressions
    assert passed >= 20
