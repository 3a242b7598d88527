"""A call as a run of steps, so that one thread can make it for one rank, or for all in lockstep.

A plan queues what it can by itself, and yields a `Step` where the ranks must act together.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self

from allreduce.fault.flight_recorder import Turn


class Step(ABC):
    @abstractmethod
    def take_alone(self) -> None:
        """Take the step, while other processes take theirs."""

    @classmethod
    @abstractmethod
    def take_together(cls, steps: Sequence[Self]) -> None:
        """Take every rank's step."""


Steps = Iterator[Step]


class Plan(Protocol):
    header: bytes

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps: ...


class WaitingKernel(Step):
    """A kernel that waits for the other ranks'. Nothing may be queued between their launches:
    streams share hardware queues, where whatever waits for one could hold up the next."""

    def __init__(
        self, launch: Callable[[int], None], stream: int, context: AbstractContextManager[None]
    ) -> None:
        self._launch = launch
        self.stream = stream
        self.context = context

    def take_alone(self) -> None:
        self._launch(self.stream)

    @classmethod
    def take_together(cls, steps: Sequence[Self]) -> None:
        for step in steps:
            with step.context:
                step.take_alone()


def run_alone(steps: Steps) -> None:
    for step in steps:
        step.take_alone()


def run_together(calls: Sequence[Steps], contexts: Sequence[AbstractContextManager[None]]) -> None:
    """Make every rank's call, each with its own context current."""
    while True:
        steps = []
        for call, context in zip(calls, contexts, strict=True):
            with context:
                if step := next(call, None):
                    steps.append(step)
        if not steps:
            return
        with contexts[0]:  # A library may change the current device; this changes it back.
            type(steps[0]).take_together(steps)


def interleave(runs: Iterable[Steps]) -> Steps:
    """Yield a step of each in turn."""
    waiting = deque(runs)
    while waiting:
        run = waiting.popleft()
        if step := next(run, None):
            yield step
            waiting.append(run)
