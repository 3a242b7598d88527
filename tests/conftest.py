"""The suite's environment, flags and fixtures. pyproject.toml describes its markers."""

import contextlib
import functools
import os
import signal

# These come before NumPy is imported, and every process that a test starts inherits them.
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # MPICH then naps while it waits.
if len(os.sched_getaffinity(0)) <= 4:  # There, the pools of NumPy and PyTorch spin against ranks.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# A file that cannot exist, so that the developer's own tuning changes no choice.
os.environ["ALLREDUCE_TUNING_FILE"] = f"{os.devnull}/none"
os.environ["ALLREDUCE_CALIBRATE"] = "0"  # Nor does a measurement, which would take seconds too.
# Unbuffered, Python writes each line in pieces, so the ranks' lines would mix.
os.environ.pop("PYTHONUNBUFFERED", None)

import pytest
from hypothesis import HealthCheck, settings
from support import chaos, kernels, reference, seeds
from support.job import DEADLINE, PooledJob
from support.paths import NO_NCCL, require_torch

from allreduce.devices import discovery
from allreduce.testing.pool import JobPool

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    """Restore signals that are blocked or ignored, as after `nohup`: children inherit that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ignored_by_python = {signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - ignored_by_python:
        if signal.getsignal(number) == signal.SIG_IGN:
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run the tests marked `slow`, as CI does"
    )
    parser.addoption(
        "--huge",
        action="store_true",
        help="run the tests that need 4 GiB a rank, or a real model on more ranks",
    )
    parser.addoption(
        "--strict-gpu",
        action="store_true",
        help="fail, and do not skip, where the package says that it cannot use the GPU or NCCL",
    )
    parser.addoption(
        "--chaos", type=int, default=4, metavar="N", help="kills and stalls on each device (4)"
    )


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "doomed_job" in item.fixturenames)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    for line in chaos.summarise(reports):
        terminalreporter.write_line(line)


@functools.cache
def why_no_gpu():
    return discovery.missing_gpu_package() if discovery.visible_gpus() else "there is no GPU"


def pytest_runtest_setup(item):
    seeds.start_test(item.nodeid)
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())
    marker = next(filter(item.get_closest_marker, ["huge", "slow"]), None)
    if marker and not item.config.getoption(marker):
        pytest.skip(f"needs --{marker}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A fault in the package's own judgement of a machine would otherwise pass for a skip."""
    report = yield
    if report.skipped and item.config.getoption("--strict-gpu"):
        reason = report.longrepr[-1]
        if NO_NCCL in reason or (item.get_closest_marker("gpu") and why_no_gpu()):
            report.outcome, report.longrepr = "failed", f"--strict-gpu forbids this: {reason}"
    return report


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def with_torch(request):
    require_torch("gpu" if request.node.get_closest_marker("gpu") else "cpu")


@pytest.fixture(scope="session")
def warm_kernels():
    sums = [(dtype, "sum") for dtype in reference.DTYPES]
    others = [(dtype, op) for dtype in reference.DTYPES for op in reference.ops_for(dtype)[1:]]
    specs = kernels.collective_specs(sums, (2, 3, 4, 8)) + kernels.collective_specs(others, [3])
    kernels.compile_ahead(specs)


@pytest.fixture(scope="session")
def job_pool():
    with contextlib.closing(JobPool(PooledJob)) as pool:
        yield pool


@pytest.fixture(scope="module", autouse=True)
def pause_idle_jobs(job_pool):
    """On a few cores, the jobs that earlier files started would slow all later ones."""
    yield
    if why_no_gpu():
        for each in job_pool._jobs.values():
            each.pause()


@pytest.fixture
def job(request, job_pool):
    """`job(n)` is a running job of n ranks, with GPUs if the test is marked for them."""
    on_gpu = request.node.get_closest_marker("gpu") is not None
    if on_gpu and not request.node.get_closest_marker("smoke"):
        request.getfixturevalue("warm_kernels")
    return functools.partial(job_pool.get, deadline=DEADLINE, mps=on_gpu)


@pytest.fixture
def doomed_job(job_pool):
    """As `job`, for a test that kills a rank. It runs last, so no other has to start a new job."""
    return functools.partial(job_pool.get, deadline=DEADLINE, mps=False)
