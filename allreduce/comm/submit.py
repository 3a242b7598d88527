"""How one rank makes a planned call: logged for its peers, and in order with its other calls."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from allreduce.backends.copy_engine import CopyEnginePlan
from allreduce.backends.kernels import KernelPlan
from allreduce.backends.mpi import MpiPlan
from allreduce.backends.rmsnorm import NormPlan
from allreduce.backends.steps import Plan, run_alone
from allreduce.comm.rank import Rank
from allreduce.fault.flight_recorder import Turn

if TYPE_CHECKING:
    from allreduce.devices.cuda import GpuLaunch

# Makes a call on the arrays at some addresses, on a stream.
Submit = Callable[[Sequence[int], int], None]

MPI_IS_NOT_CAPTURED = "the mpi path cannot be captured in a CUDA graph"


def submitter(rank: Rank, plan: Plan, on_gpu: bool) -> Submit:
    if isinstance(plan, KernelPlan):
        return (_gpu_kernel if on_gpu else _cpu_kernel)(rank, plan)
    return (_gpu_steps if on_gpu else _cpu_steps)(rank, plan)


def counted(rank: Rank, submit: Submit, sizes: Sequence[int]) -> Submit:
    """Have the host count a call's launches of these sizes, which no kernel counts."""
    counters, calls, nbytes = rank.host_counters, len(sizes), sum(sizes)

    def submit_and_count(addresses: Sequence[int], stream: int) -> None:
        submit(addresses, stream)
        counters.calls += calls
        counters.bytes += nbytes

    return submit_and_count if sizes else submit


def norm_submitter(rank: Rank, norm: NormPlan) -> Submit:
    def submit(addresses: Sequence[int], stream: int) -> None:
        rank.streams.queue_call(stream, lambda _: norm.run(addresses, stream))

    return submit if norm.on_gpu else norm.run


def _cpu_kernel(rank: Rank, plan: KernelPlan) -> Submit:
    log, monitor = rank.flight_recorder.log, rank.monitor

    def submit(addresses: Sequence[int], stream: int) -> None:
        plan.set_pointers(addresses)
        plan.call.number = log(plan.header)
        plan.launch(stream)
        if monitor.control.abort_word.value:
            monitor.check()

    return submit


def _gpu_kernel(rank: Rank, plan: KernelPlan) -> Submit:
    set_pointers, queue_kernel, launch = (
        plan.set_pointers,
        rank.streams.queue_kernel,
        cast("GpuLaunch", plan.launch),
    )

    def submit(addresses: Sequence[int], stream: int) -> None:
        set_pointers(addresses)
        queue_kernel(launch, stream)

    return submit


def _cpu_steps(rank: Rank, plan: Plan) -> Submit:
    def submit(addresses: Sequence[int], stream: int) -> None:
        run_alone(plan.steps(addresses, stream, _announce(rank, plan, is_capturing=False)))
        rank.monitor.check()

    return submit


def _gpu_steps(rank: Rank, plan: Plan) -> Submit:
    def submit(addresses: Sequence[int], stream: int) -> None:
        def queue(is_capturing: bool) -> None:
            if is_capturing and isinstance(plan, MpiPlan):
                raise rank.reject(ValueError(MPI_IS_NOT_CAPTURED))
            run_alone(plan.steps(addresses, stream, _announce(rank, plan, is_capturing)))

        rank.streams.queue_call(stream, queue)

    return submit


def _announce(rank: Rank, plan: Plan, is_capturing: bool) -> Turn:
    if isinstance(plan, CopyEnginePlan):  # It compares headers itself, as a kernel does.
        return Turn() if is_capturing else Turn(rank.flight_recorder.log(plan.header))
    flight_recorder = rank.flight_recorder
    turn = (
        flight_recorder.barrier(plan.header)
        if rank.check
        else Turn(flight_recorder.pass_unchecked(plan.header))
    )
    return turn._replace(number=0) if is_capturing else turn
