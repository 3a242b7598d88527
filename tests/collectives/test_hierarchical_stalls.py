"""However slow one rank of a hierarchical call is, no box is read too early or filled too soon."""

import contextlib
import time
from unittest import mock

import pytest
from support import reference
from support.groups import PATH, members_of, open_grouped, small_chunks
from support.marks import slow_except
from support.ranks import Case

from allreduce._native import HostStep
from allreduce.backends.hierarchical import _Schedule

LAYOUT = "ababa"  # Rank 4 is no gateway, so nothing but its group's barriers holds it back.
COUNT = 500_000  # Enough chunks for every stage to be busy at once.


def with_ticks(rewrite):
    """Have the plans that are made inside take `rewrite(tick, steps)` for each tick's steps."""
    steps_of = _Schedule._tick
    return mock.patch.object(
        _Schedule, "_tick", lambda schedule, tick: rewrite(tick, list(steps_of(schedule, tick)))
    )


def stalled(steps, seconds):
    stall = HostStep(lambda *_: time.sleep(seconds))
    return [each for step in steps for each in (stall, step)]


def count_wrong_sums(device, slow_rank, slow_down):
    with small_chunks(), open_grouped(device, LAYOUT) as pipe:
        # One trade and two, back to back, so that a quick rank begins its next call meanwhile.
        cases = [Case.random(pipe, COUNT, dtype) for dtype in ("float32", "bfloat16", "float32")]
        with with_ticks(slow_down) if pipe.rank == slow_rank else contextlib.nullcontext():
            for case in cases:
                pipe.allreduce(case.array, path=PATH)
    groups = members_of(LAYOUT)
    expected = (reference.reduce_in_order(case.inputs, "sum", groups) for case in cases)
    return sum(
        case.result().tobytes() != each.tobytes()
        for case, each in zip(cases, expected, strict=True)
    )


@pytest.mark.parametrize("device", ["cpu-push", "cpu-pull"])
@pytest.mark.parametrize("slow_rank", slow_except([0, 3, 4], 4))
def test_a_slow_rank_changes_no_sum(job, device, slow_rank):
    wrong = job(5).run(count_wrong_sums, device, slow_rank, lambda _, steps: stalled(steps, 0.002))
    assert wrong == [0] * 5


def count_wrong_sums_without_a_barrier():
    """Rank 4 deals its third chunk late, and the barrier that ends that tick is missing."""
    with with_ticks(lambda tick, steps: steps[:-1] if tick == 2 else steps):
        return count_wrong_sums(
            "cpu-push", 4, lambda tick, steps: stalled(steps, 0.3) if tick == 2 else steps
        )


def test_a_missing_barrier_is_caught(job):
    assert all(job(5).run(count_wrong_sums_without_a_barrier))
