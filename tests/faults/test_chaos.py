"""Ranks that are killed or stopped from outside, at random moments, amid verified random calls.

Starting processes costs more than a trial does. So a job serves a few stalls, each on a new
pipeline, and ends with a kill. It runs without MPS, which a killed client can upset.

`--chaos N` sets the number of trials. To spread them over processes, give each one of `-k shard0`
to `-k shard4`.
"""

import contextlib
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from support import kernels, pinned
from support.faults import on_nodes, set_timeout
from support.job import DIED, Job
from support.paths import OURS
from support.ranks import can_run, download, open_pipe, upload

from allreduce import AllreduceError, PeerLostError, PeerTimeoutError
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PERIOD
from allreduce.bootstrap.waiting import becomes_true
from allreduce.diagnostics.soak.arena import Arena, SoakPatterns, lay_out, make_calls
from allreduce.diagnostics.soak.calls import CallKind, draw_call
from allreduce.diagnostics.soak.collectives import COLLECTIVES

TRIALS_A_JOB = 4
SHARDS = 5
LARGEST_BYTES = 2 << 20
# In seconds. Detection is counted from the signal.
TIMEOUTS = {"kill": 100, "long stall": 1, "short stall": 2}
DETECTION = {"kill": (0, 2), "long stall": (0.5, 3)}
LONGEST_SHORT_STALL = 0.4
LONGEST_CLOSE = 5
LONGEST_STALL = 20  # It ends sooner, when the other ranks have closed.
ERRORS = {"kill": PeerLostError, "long stall": PeerTimeoutError, "short stall": type(None)}


@dataclass(frozen=True)
class Trial:
    """One fault, and the pipeline and paths that it strikes."""

    seed: int
    fault: str
    victim: int
    moment: float
    pipeline: str  # As `open_pipe` takes it.
    paths: list[str]
    nodes: str | None  # Each rank's, if they are to seem apart.


@dataclass
class Account:
    """What one rank saw."""

    calls: int = 0  # That `synchronize` certified, and were checked.
    mistakes: tuple = ()
    error: AllreduceError | None = None
    ended: float = 0  # By the monotonic clock, which all processes share.
    closing: float = 0


def draw_trials(seed, device):
    """Return a job's number of ranks, and its trials."""
    generator = random.Random(seed)
    ranks, stalls = generator.choice((3, 4)), ["short stall", "long stall"]
    faults = [*generator.sample(stalls, 2), stalls[seed % 2], "kill"]
    pipelines = [device] * 3 + [kind for kind in pinned.KINDS if kind.startswith(device)]
    trials = []
    for fault in faults:
        pipeline = generator.choice(pipelines)
        libraries = {"cpu": ["mpi"], "gpu": ["mpi", "nccl"]}.get(pipeline, [])
        paths = generator.sample([*OURS, *libraries], generator.choice((1, 1, 2)))
        victim, moment = generator.randrange(ranks), generator.uniform(0.02, 0.3)
        # Only in pairs, since a death is noticed in time by a neighbour alone.
        nodes = "aabb" if (pipeline, ranks) == ("cpu", 4) and generator.random() < 0.4 else None
        paths = ["mpi"] if nodes else paths
        trial_seed = generator.getrandbits(32)
        trials.append(Trial(trial_seed, fault, victim, moment, pipeline, paths, nodes))
    return ranks, trials


class Caller:
    """One rank's part in a trial: a call of each collective, over and over, on fresh data."""

    current = None

    def __init__(self, trial):
        with on_nodes(trial.nodes) if trial.nodes else contextlib.nullcontext():
            self.pipe = pipe = open_pipe(trial.pipeline)
        self.paths = [path for path in trial.paths if can_run(pipe, path)] or ["auto"]
        self.account = Account()
        self._generator = generator = random.Random(trial.seed)
        kinds = [
            CallKind(name, generator.choice(self.paths), "float32", "sum" if row.reduces else None)
            for name, row in COLLECTIVES.items()
        ]
        # Half are large, since a signal seldom lands within a small one.
        sizes = generator.choices([(0, LARGEST_BYTES), (64 << 10, LARGEST_BYTES)], k=len(kinds))
        self._calls = [
            draw_call(generator, kind, between, pipe.size)
            for kind, between in zip(kinds, sizes, strict=True)
        ]
        self._room = lay_out(self._calls, sys.maxsize)[-1].end  # The same in any order.
        patterns = SoakPatterns(trial.seed, pipe.size, kinds)
        self._arena = Arena(BenchContext(pipe), patterns, self._room)
        # Kernels load and NCCL connects before the timeout is short.
        self._run_batch(is_over=False)
        set_timeout(pipe, TIMEOUTS[trial.fault])

    def keep_calling(self, folder):
        """Until an error, or until a rank sees that the trial is over."""
        account = self.account
        try:
            while not self._run_batch(is_over=(folder / "over").exists()):
                pass
        except AllreduceError as error:
            account.error = error
        account.ended = time.monotonic()
        self.pipe.close()
        account.closing = time.monotonic() - account.ended
        (folder / f"closed-{self.pipe.rank}").touch()
        return account

    def _run_batch(self, is_over):
        self._generator.shuffle(self._calls)
        batch = lay_out(self._calls, self._room)
        self._arena.fill(batch, self._generator.choices(range(PERIOD), k=len(batch)))
        votes = upload(self.pipe, np.float32([is_over]))
        make_calls(self._arena, batch)
        self.pipe.allreduce(votes, path=self.paths[0])
        self.pipe.synchronize()
        self.account.calls += len(batch)
        self.account.mistakes += tuple(self._arena.find_mistakes(batch))
        return download(votes).any()


def prepare(trial):
    Caller.current = Caller(trial)
    return Caller.current.paths


def keep_calling(folder):
    return Caller.current.keep_calling(folder)


def strike(job, trial, folder):
    """Return when the signal was sent."""
    pid = job.pids[trial.victim]
    time.sleep(trial.moment)
    struck = time.monotonic()
    os.kill(pid, signal.SIGKILL if trial.fault == "kill" else signal.SIGSTOP)
    if trial.fault == "short stall":
        time.sleep(random.Random(trial.seed).uniform(0, LONGEST_SHORT_STALL))
    elif trial.fault == "long stall":
        becomes_true(lambda: len(list(folder.glob("closed-*"))) == job.size - 1, LONGEST_STALL)
    if trial.fault != "kill":
        os.kill(pid, signal.SIGCONT)
        (folder / "over").touch()
    return struck


def run_trial(job, trial, folder):
    paths = job.run(prepare, trial)[0]
    with ThreadPoolExecutor(1) as saboteur:
        struck = saboteur.submit(strike, job, trial, folder)
        accounts = job.run(keep_calling, folder, may_die=[trial.victim] * (trial.fault == "kill"))
    return judge(trial, paths, accounts, struck.result())


def judge(trial, paths, accounts, struck):
    alive = [account for account in accounts if account != DIED]
    others = accounts[: trial.victim] + accounts[trial.victim + 1 :]
    delays = [account.ended - struck for account in others]
    closing = max(account.closing for account in alive)
    checks = {
        "wrong result": not any(account.mistakes for account in alive),
        "wrong error": all(type(account.error) is ERRORS[trial.fault] for account in alive),
        "wrong rank named": all(
            each.error.ranks == [trial.victim] for each in others if each.error
        ),
        "slow close": closing < LONGEST_CLOSE,
    }
    if trial.fault in DETECTION:
        soonest, latest = DETECTION[trial.fault]
        checks["untimely error"] = all(soonest <= delay <= latest for delay in delays)
    return {
        "device": trial.pipeline[:3],
        "fault": trial.fault,
        "paths": paths,
        "calls": min(account.calls for account in alive),
        "detection": max(delays),
        "closing": closing,
        "problems": [problem for problem, is_absent in checks.items() if not is_absent],
        "story": "\n  ".join(map(str, (trial, *accounts))),
    }


@pytest.fixture(scope="session")
def chaos_kernels():
    """Compile the commonest on all cores, in a random order so that shards share the work."""
    views = {
        "allreduce": ("dense", "ragged", "strided", "list"),
        "broadcast": ("dense", "ragged", "strided"),
        "allgather": ("dense", "strided"),
        "reduce_scatter": ("dense", "strided"),
    }
    specs = [
        spec
        for name in views
        for is_pinned in (False, True)
        for spec in kernels.collective_specs(
            [("float32" if COLLECTIVES[name].reduces else "uint32", "sum")],
            (3, 4),
            views[name],
            collective=name,
            pinned=is_pinned,
        )
        if name == "allreduce" or not spec.kernel.startswith("twoshot")
    ]
    kernels.compile_ahead(random.sample(specs, len(specs)))


def pytest_generate_tests(metafunc):
    seeds = range(-(-metafunc.config.getoption("--chaos") // TRIALS_A_JOB))
    metafunc.parametrize("seed", seeds, ids=lambda seed: f"seed{seed}-shard{seed % SHARDS}")


def test_kills_and_stalls(request, tmp_path_factory, device, seed):
    if device == "gpu":
        request.getfixturevalue("chaos_kernels")
    ranks, trials = draw_trials(seed, device)
    failures = []
    with Job(ranks) as job:
        for trial in trials:
            request.node.user_properties.append(("begun", device))
            verdict = run_trial(job, trial, tmp_path_factory.mktemp("trial"))
            request.node.user_properties.append(("verdict", verdict))
            if verdict["problems"]:
                failures.append(f"{', '.join(verdict['problems'])}: {verdict['story']}")
    assert not failures, "\n".join(failures)
