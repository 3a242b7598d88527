"""The public interface of test jobs: `Job`, `run_on_ranks` and `devices`."""

import contextlib
import numbers
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, TypeVarTuple

from allreduce.devices import discovery
from allreduce.errors import SetupError
from allreduce.pipeline import Pipeline
from allreduce.testing import blame, shipping, warned, wrappers
from allreduce.testing.ranks import ConnectedRanks

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")
Arguments = TypeVarTuple("Arguments")

DEFAULT_DEADLINE = 300.0


class Job:
    """An MPI job on this machine, whose ranks run one function after another.

    Args:
        ranks: How many processes to start.
        nodes: How many nodes to simulate, or the name of each rank's node.
        deadline: The seconds that each function may take.
        environment: Variables for the ranks, on top of this process's own.
        mps: Run a private MPS daemon if there are more ranks than GPUs.
    """

    def __init__(
        self,
        ranks: int,
        *,
        nodes: int | Sequence[str] = 1,
        deadline: float = DEFAULT_DEADLINE,
        environment: Mapping[str, str] | None = None,
        mps: bool = True,
    ) -> None:
        self._size = checked_ranks(ranks)
        self._deadline = _checked_deadline(deadline)
        self._is_marked_unhealthy = False
        with contextlib.ExitStack() as stack:
            self._ranks = ConnectedRanks(stack, self._size, nodes, environment or {}, mps)
            # A job that is never closed ends when it is collected, or at exit.
            self._end = weakref.finalize(self, _close_in_owner, stack.pop_all(), os.getpid())

    @property
    def size(self) -> int:
        return self._size

    @property
    def is_healthy(self) -> bool:
        """Whether it is fit for more functions. Set it to False if one left the ranks unfit."""
        return self._end.alive and self._ranks.are_alive() and not self._is_marked_unhealthy

    @is_healthy.setter
    def is_healthy(self, value: bool) -> None:
        self._is_marked_unhealthy = not value

    def run(
        self,
        function: Callable[Parameters, Result],
        /,
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> list[Result]:
        """Call `function(*arguments, **keywords)` on every rank; return the results in rank order.

        Raises RankError, and ends the job, if a rank raises, dies or misses the deadline. A rank's
        warnings, and its `pytest.skip` or the like, take effect in this process.
        """
        __tracebackhide__ = True  # pytest then shows the ranks' tracebacks, not this code.
        results = self._call(shipping.pack_call(function, *arguments, **keywords))
        return [results[rank] for rank in range(self._size)]

    def run_with_pipeline(
        self,
        function: Callable[[Pipeline, *Arguments], Result],
        /,
        *arguments: *Arguments,
        **options: Any,
    ) -> list[Result]:
        """As `run`, but call `function(pipe, *arguments)` with a new `Pipeline(**options)`.

        The pipeline's GPU is the current one. It is synchronized and closed afterwards.
        """
        __tracebackhide__ = True
        return self.run(wrappers.call_with_pipeline, function, arguments, options)

    def run_in_process_group(
        self,
        function: Callable[["torch.device", *Arguments], Result],
        /,
        *arguments: *Arguments,
        **options: Any,
    ) -> list[Result]:
        """As `run`, but call `function(device, *arguments)` in a new PyTorch process group.

        That is the default group, with the "allreduce" backend and `options` for its pipeline.
        It is destroyed afterwards. `device` is the rank's `torch.device`, and the current one.
        """
        __tracebackhide__ = True
        store = self._ranks.files.new_store()
        return self.run(wrappers.call_in_process_group, function, arguments, options, store)

    def close(self) -> None:
        """End every rank. Closing again does nothing."""
        try:
            if self.is_healthy:
                self._ranks.quit()
        finally:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Job of {self._size} ranks{'' if self._end.alive else ', closed'}>"

    def _call(self, call: bytes, may_die: Collection[int] = ()) -> dict[int, Any]:
        """Return the results by rank. A rank that may die, and did, has none."""
        __tracebackhide__ = True
        if not self._end.alive:
            raise ValueError("the job is closed, or was ended by a failure")
        try:
            answers = self._ranks.call(call, self._deadline, may_die)
            output = self._ranks.new_output()
            error = blame.error_for(answers.failures, self._ranks.pids, output)
        except BaseException as interrupt:  # Such as Ctrl-C, which leaves the ranks in mid-call.
            try:
                _show(self._ranks.new_output())
            finally:
                self._end_for(interrupt)
            raise
        if error is not None and not blame.is_unanimous_skip(answers.failures, self._size):
            self._end_for(error)
        if error is None or blame.is_skip(error):
            _show(output)
            warned.reissue(answers.warnings)
        else:
            try:
                warned.reissue(answers.warnings)
            except Warning as warning:  # A filter has made it an error, which must hide no other.
                error.add_note(f"A rank also warned: {warning!r}")
        if error is not None:
            raise error
        return answers.results

    def _end_for(self, error: BaseException) -> None:
        """End the job. If MPS has failed too, that must not hide the error."""
        try:
            self._end()
        except SetupError as failure:
            error.add_note(str(failure))


def run_on_ranks(
    function: Callable[[Pipeline, *Arguments], Result],
    ranks: int,
    /,
    *arguments: *Arguments,
    nodes: int | Sequence[str] = 1,
    deadline: float = DEFAULT_DEADLINE,
    environment: Mapping[str, str] | None = None,
    mps: bool = True,
    **options: Any,
) -> list[Result]:
    """Call `function(pipe, *arguments)` in `ranks` new processes; return the results in rank order.

    `pipe` is the rank's `Pipeline(**options)`. The other keywords are those of `Job`.
    Raises RankError if a rank raises, dies or misses the deadline.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    mps = mps and options.get("device") != "cpu"
    with Job(ranks, nodes=nodes, deadline=deadline, environment=environment, mps=mps) as job:
        return job.run_with_pipeline(function, *arguments, **options)


def devices(ranks: int) -> list[int | str]:
    """Return a device for each rank: the GPUs' indices in turn, or "cpu" if there is no GPU."""
    ranks = checked_ranks(ranks)
    gpus = len(discovery.visible_gpus())
    if gpus and (missing := discovery.missing_gpu_package()):
        warnings.warn(f"using the CPU although there is a GPU: {missing}", RuntimeWarning, 2)
        gpus = 0
    return [rank % gpus if gpus else "cpu" for rank in range(ranks)]


def checked_ranks(ranks: int) -> int:
    if isinstance(ranks, bool) or not hasattr(ranks, "__index__"):
        raise TypeError(f"ranks must be an integer, not {ranks!r}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    return operator.index(ranks)


def _show(output: str) -> None:
    """Print the ranks' output, escaping what the caller's stream cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding), end="")


def _checked_deadline(deadline: object) -> float:
    if not isinstance(deadline, numbers.Real) or isinstance(deadline, bool):
        raise TypeError(f"deadline must be a number of seconds, not {deadline!r}")
    if not float(deadline) > 0:
        raise ValueError(f"deadline must be positive, not {deadline!r}")
    return float(deadline)


def _close_in_owner(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not end its parent's job.
        stack.close()
