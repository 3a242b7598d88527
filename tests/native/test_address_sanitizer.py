"""The extension module under AddressSanitizer and UBSan, in the tests' process and all ranks."""

import os
import re
import sys

import pytest
from support import asan
from support.commands import write_script
from support.job import DEADLINE, TESTS
from support.mutations import Mutation

pytestmark = pytest.mark.slow

FILES = [
    "native/test_driver_calls.py",
    "native/test_gil.py",
    "native/test_leaks.py::test_a_closed_pipeline_keeps_no_array_plan_or_executor",
    "collectives/test_warm_calls.py",
    "collectives/test_warm_refusals.py",
    "collectives/test_local_async.py",
    "collectives/test_local.py::test_the_other_collectives",
    "collectives/test_local.py::test_a_forked_child_is_rejected",
    "collectives/test_async.py",
    "collectives/test_collectives.py::test_the_part_may_lie_in_the_whole",
    "collectives/test_many.py::test_a_bad_list_is_rejected_whole",
    "faults/test_interrupts.py::test_signals_at_random_moments",
    "faults/test_interrupts.py::test_ctrl_c_ends_a_wait_for_peers_that_never_come",
    "faults/test_faults.py::test_a_forked_child_cannot_call_or_wait_in_its_parents_place",
]
FAULT = Mutation("host/arrays.cpp", "axis < PyArray_NDIM(array)", "axis <= PyArray_NDIM(array)")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    if reason := asan.why_missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return asan.SanitizedPackage.build(tmp_path_factory.mktemp("sanitized"), apart=FAULT.file)


def test_the_sanitizers_find_nothing(package, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu"]
    command += ["-k", "not mapped and not engines"]  # The CPU only mimics those transports.
    command += [f"--basetemp={tmp_path / 'tests'}", *(TESTS / each for each in FILES)]
    outcome, reports = package.run(command, tmp_path, deadline=5 * DEADLINE)
    assert not reports, reports
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert int(re.search(r"(\d+) passed", outcome.stdout)[1]) > 100


def test_a_read_past_an_arrays_strides_is_found_on_a_rank(package, tmp_path):
    faulty = package.with_fault(tmp_path, FAULT)
    # The ranks start as those of the tests do.
    script = """
        import numpy as np, allreduce.testing

        allreduce.testing.run_on_ranks(lambda pipe: pipe.allreduce(np.ones(4)), 2, device="cpu")
    """
    outcome, reports = faulty.run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in reports, outcome.stderr
    assert "read_numpy" in reports
