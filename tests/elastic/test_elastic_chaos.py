"""Elastic jobs whose ranks are killed, stopped and replaced at random moments.

`--chaos N` sets the number of kills and stops in each job. Each that loses a rank brings a join.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support.commands import ALLREDUCE
from support.job import DEADLINE, ENVIRONMENT

from allreduce.launcher.job import WatchedProcess

SCRIPTS = Path(__file__).with_name("scripts")
SIZE = 4
ACTIONS = ["kill"] * 7 + ["short stop"] * 2 + ["long stop"]
SHARED_FIELDS = "answer", "members", "step", "sum_of_steps", "weights"


class ChaoticJob:
    """A running job of `scripts/steps.py`, and what its ranks have logged."""

    def __init__(self, folder, launcher, device, timeout, paths):
        self.logs = defaultdict(list)  # By process.
        self.harmed = set()
        self._folder, self._processes, self._read = folder, {}, Counter()
        command = [*launcher, SCRIPTS / "steps.py", folder, device, timeout, paths]
        with (folder / "output").open("w") as output:
            self._launcher = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()

    def alive(self):
        self.read_logs()
        self._processes = {pid: each for pid, each in self._processes.items() if each.is_alive()}
        return dict(self._processes)

    def read_logs(self):
        for file in self._folder.glob("*.log"):
            if (pid := int(file.stem)) not in self.logs:
                self._processes[pid], self.logs[pid] = WatchedProcess.of(pid), []
            if pid in self._processes or file.stat().st_size > self._read[pid]:
                with file.open("rb") as stream:
                    stream.seek(self._read[pid])
                    lines = stream.read().rpartition(b"\n")[0].splitlines()
                self._read[pid] += sum(len(line) + 1 for line in lines)
                self.logs[pid] += map(json.loads, lines)

    def wait_for(self, condition):
        end = time.monotonic() + DEADLINE
        while not (outcome := condition()):
            assert time.monotonic() < end, f"it hangs:\n{self.output()}"
            assert self._launcher.poll() is None, f"it has ended:\n{self.output()}"
            time.sleep(0.01)
        return outcome

    def wait_until_whole(self):
        """Return the processes, once all of them have since made a step together."""
        begun = {pid: len(self.logs[pid]) for pid in self.alive()}

        def whole():
            alive = self.alive()
            latest = [self.logs[pid][begun.get(pid, 0) :][-1:] for pid in alive]
            sizes = [len(each["members"]) for last in latest for each in last if each.get("answer")]
            return sizes == [SIZE] * SIZE and len(alive) == SIZE and alive

        return self.wait_for(whole)

    def finish(self):
        (self._folder / "stop").touch()
        assert self._launcher.wait(DEADLINE) == 0, self.output()
        self.read_logs()

    def output(self):
        return (self._folder / "output").read_text()[-6000:]


def strike(job, draw, timeout, counts):
    """Harm up to three ranks in quick succession, so that some are regrouping or joining."""
    spared, stopped = draw.choice(sorted(job.wait_until_whole())), []
    time.sleep(draw.uniform(0, 0.02))
    for _ in range(draw.choice([1, 2, 3])):
        others = {pid: each for pid, each in job.alive().items() if pid != spared}
        if not others:
            break
        pid, action = draw.choice(sorted(others)), draw.choice(ACTIONS)
        if action == "kill" and draw.random() < 0.5:
            pid = max(others, key=lambda each: int(others[each].birth))
        counts[action] += 1
        others[pid].send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        if action == "short stop":
            time.sleep(draw.uniform(0, timeout / 4))
            others[pid].send_signal(signal.SIGCONT)
            continue
        job.harmed.add(pid)
        stopped += [others[pid]] * (action == "long stop")
        if action == "kill" and draw.random() < 0.4:
            known = set(job.logs)
            job.wait_for(lambda known=known: job.alive().keys() - known)
        time.sleep(draw.uniform(0, draw.choice([0, 0.05, 0.25])))
    if stopped:
        time.sleep(timeout + draw.uniform(0, 2))  # Some wake just as they are being dropped.
    for process in stopped:
        process.send_signal(signal.SIGCONT)


def judge(job):
    """Check the logs against each other, and return how many commits there were."""
    by_commit = defaultdict(list)
    for pid, log in job.logs.items():
        commits = [each for each in log if each["event"] == "commit"]
        has_survived = log[-1:] == [{"event": "ends"}]
        assert has_survived or pid in job.harmed, f"process {pid}: {log[-1:]}\n{job.output()}"
        assert all("was dropped" in each["error"] for each in log if each["event"] == "fails")
        assert all(each["is_right"] for each in commits), "a commit vouched for a wrong result"
        # One that is lost may have seen its last vote pass, which the survivors then did not.
        for each in commits if has_survived else commits[:-1]:
            by_commit[each["commit"]].append([each[field] for field in SHARED_FIELDS])
    steps = 0
    for commit in range(1, len(by_commit) + 1):
        first, *others = by_commit[commit]
        assert others == [first] * len(others), f"survivors differ on commit {commit}"
        answer, _, step, sum_of_steps, _ = first
        steps += answer
        assert (step, sum_of_steps) == (steps, steps * (steps + 1) // 2)
    return len(by_commit)


def launched(*flags):
    return [*ALLREDUCE, "run", "--elastic", "--respawn", 1_000_000, "-n", SIZE, *flags]


def by_any_means(nodes):
    return [sys.executable, SCRIPTS / "by_any_means.py", nodes]


ACROSS = "auto,hierarchical,mpi"
JOBS = {
    "one node": (launched(), "auto,oneshot,twoshot,ring,mpi"),
    "two nodes": (launched("--nodes", 2), ACROSS),
    "two nodes in a store": (by_any_means("a,a,b,b"), ACROSS),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", JOBS)
def test_survivors_agree_on_every_commit(request, tmp_path, kind, device, capsys):
    launcher, paths = JOBS[kind]
    if "store" in kind:
        pytest.importorskip("torch")
    timeout, paths = (3, paths) if device == "cpu" else (10, f"{paths},nccl")
    draw, counts = random.Random(kind), Counter()
    with contextlib.closing(ChaoticJob(tmp_path, launcher, device, timeout, paths)) as job:
        while counts.total() < request.config.getoption("--chaos"):
            strike(job, draw, timeout, counts)
        job.wait_until_whole()
        job.finish()
    commits = judge(job)
    events = ", ".join(f"{count} {action}s" for action, count in sorted(counts.items()))
    with capsys.disabled():
        print(f"\n{kind}, {device}: {events}, {len(job.logs) - SIZE} joins, {commits} commits")
