"""An elastic job outlives what NCCL does when ranks come and go."""

import textwrap

import pytest
from support.elastic import run_elastic, said
from support.paths import skip_without_nccl

pytestmark = pytest.mark.gpu

PRELUDE = """
import threading
from unittest import mock
from allreduce.backends import nccl_link
from allreduce.backends.nccl_link import NcclLink

def make_step(group, path="nccl"):
    x = group.allreduce(xp.ones(8, np.float32), path=path)
    return pipe.commit() and float(x[0])
"""


@pytest.fixture
def run_with_nccl(tmp_path, doomed_job, monkeypatch):
    monkeypatch.delenv("NCCL_MAX_CTAS", raising=False)  # A pipeline of this process may set it.
    skip_without_nccl(doomed_job(2), "nccl")
    return lambda ranks, script, *flags, **variables: run_elastic(
        tmp_path, ranks, PRELUDE + textwrap.dedent(script), *flags, device="gpu", **variables
    )


@pytest.mark.parametrize(("nodes", "method"), [(1, "_open"), (2, "_warm_up")])
def test_failed_set_ups_cost_a_step_and_raise_after_that(run_with_nccl, nodes, method):
    script = f"""
        def break_on(ranks, group):
            broken = mock.Mock(side_effect=RuntimeError("no NCCL today"))
            method = broken if pipe.rank in ranks else NcclLink.{method}
            with mock.patch.object(NcclLink, "{method}", method):
                group.allreduce(xp.ones(8, np.float32), path="nccl")

        with pytest.raises(allreduce.SetupError, match="no NCCL today"), elastic() as pipe:
            break_on([0], pipe.split(0))
            break_on([1], pipe)
            say(pipe.commit(), make_step(pipe), pipe.members)
            break_on([0, 1], pipe.split(0))
    """
    outcome = run_with_nccl(2, script, "--nodes", nodes)
    assert said(outcome) == ["False 2.0 [0, 1]"] * 2
    assert outcome.stderr.count("regrouped with the same members") == 1
    assert "rank 1: RuntimeError('no NCCL today')" in outcome.stderr


def test_a_joiner_takes_the_limits_of_the_larger_job_that_its_peer_began_in(run_with_nccl):
    script = """
        with elastic(device=0) as pipe:
            if pipe.size == 4:
                make_step(pipe)
                if pipe.rank:
                    die()
            while pipe.members != [0, 4]:
                pipe.commit()
            say(make_step(pipe), os.environ["NCCL_MAX_CTAS"])
    """
    first, second = said(run_with_nccl(4, script, "--respawn", 1))
    assert first == second
    assert first.startswith("2.0 ")


@pytest.mark.parametrize("nodes", [1, 2])
def test_nothing_is_freed_under_a_call_that_is_connecting_to_a_dead_rank(run_with_nccl, nodes):
    """NCCL sleeps between its tries, and so sees an abort late."""
    script = """
        from allreduce.fault.monitor import Monitor

        real, look, calls = nccl_link.NcclCalls, Monitor.look_for_deaths, []
        Monitor.look_for_deaths = lambda monitor: len(calls) > 3 and look(monitor)

        def die_before_the_sends(*arguments, **keywords):
            calls.append(None)
            if len(calls) == 3:
                if pipe.rank == 0:
                    die()
                time.sleep(1.5)  # Until its sockets have closed.
                threading.Timer(0.2, calls.append, [None]).start()
            return real(*arguments, **keywords)

        with elastic() as pipe:
            with mock.patch.object(nccl_link, "NcclCalls", die_before_the_sends):
                first = make_step(pipe)
            time.sleep(2)
            say(first, make_step(pipe))
    """
    variables = {"MALLOC_PERTURB_": "165", "NCCL_SOCKET_RETRY_SLEEP_MSEC": "1500"}
    outcome = run_with_nccl(3, script, "--nodes", nodes, **variables)
    assert said(outcome) == ["False 2.0"] * 2


def test_a_call_that_nccl_refuses_for_a_lost_peer_raises_nothing(run_with_nccl):
    script = """
        from allreduce.fault.monitor import Monitor
        from allreduce.fault.watchdog import Watchdog

        Watchdog._inspect = Monitor.look_for_deaths = lambda _: None  # The call is first to know.
        nccl_link.raise_nccl_error = refusal = mock.Mock(wraps=nccl_link.raise_nccl_error)
        with elastic() as pipe:
            x, first = xp.ones(8, np.float32), make_step(pipe, "hierarchical")
            if pipe.rank == 1:
                die()
            for _ in range(20):
                pipe.allreduce(x, path="hierarchical")
                time.sleep(0.1)
            say(first, pipe.commit(), pipe.members, refusal.call_count)
    """
    assert said(run_with_nccl(2, script, "--nodes", 2)) == ["2.0 False [0] 1"]
