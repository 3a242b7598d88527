"""Runs functions on several ranks of this machine, be it with many GPUs, one, or none.

Only the names exported here, and the pytest fixture `allreduce_job`, are public.
"""

from allreduce.testing.blame import RankError
from allreduce.testing.job import Job, devices, run_on_ranks

__all__ = ["Job", "RankError", "devices", "run_on_ranks"]
