"""The pytest plugin of `allreduce.testing`.

Every pytest run in the environment loads it, so it lies outside the package: importing that loads
NumPy, before a project's conftest.py could configure it, and can take a second.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from allreduce.testing import Job


@pytest.fixture(scope="session")
def allreduce_job() -> Iterator[Callable[..., "Job"]]:
    """`allreduce_job(n)` is a running `allreduce.testing.Job` of n ranks, and takes its keywords.

    Jobs stay up between tests, and one that is no longer healthy is replaced.
    """
    from allreduce.testing import Job
    from allreduce.testing.pool import JobPool

    with contextlib.closing(JobPool(Job)) as pool:
        yield pool.get
