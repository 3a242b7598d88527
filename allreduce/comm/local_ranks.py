"""The ranks of a `LocalPipeline`, which all live in this process."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from allreduce import _native, arrays
from allreduce._native import Handle, WarmCalls
from allreduce.arrays import Array, ArrayInfo, StreamLike
from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.processes import own_pid
from allreduce.bootstrap.threads import ThreadBootstrap
from allreduce.bootstrap.waiting import Future, Worker
from allreduce.comm import foreign
from allreduce.comm.communicator import Communicator
from allreduce.comm.counts import GivenCounts
from allreduce.comm.executor import MPI_IS_NOT_CAPTURED, Executor, RankCall
from allreduce.comm.lifecycle import Lifecycle
from allreduce.comm.operands import checked_call, require_known, with_feedback, without_absent
from allreduce.comm.options import Options
from allreduce.comm.overlap import overlaps
from allreduce.comm.planner import Binding
from allreduce.devices.base import Device, Memory
from allreduce.dtypes import DTYPES
from allreduce.errors import AllreduceError, describe_exception, list_by_rank, name_ranks
from allreduce.fault.history import for_this_line
from allreduce.fault.signatures import list_pairs, unequal_pairs
from allreduce.interrupts import uninterrupted
from allreduce.tracing_state import refuse_while_tracing

Result = TypeVar("Result")

# For each of a collective's operands, what each rank has: an array, a list of them, or None.
Operands = Sequence[Sequence[Any]]


class LocalRanks(Lifecycle):
    """A communicator for each device, each with a thread for set-up and for the mpi path.

    The native executor makes the other calls for all the ranks at once.
    """

    def __init__(self, devices: Sequence[int | str], options: Options) -> None:
        super().__init__(uninterrupted)
        # The calls' arguments are all at hand, and are compared before anything is sent.
        each = [dataclasses.replace(options, device=device, check=False) for device in devices]
        bootstraps = ThreadBootstrap.create(len(devices), options.timeout)
        self._identities: dict[tuple[Device, str, str], Memory] = {}
        self._workers: list[Worker] = []
        futures: list[Future] = []
        try:
            self._workers.extend(Worker() for _ in devices)
            futures = self._start(lambda rank: Communicator(bootstraps[rank], each[rank]))
            self.communicators: list[Communicator] = _results(futures)
        except BaseException as error:
            _wait_for(futures)
            for comm in filter(None, (future.result for future in futures)):
                comm.leave(describe_exception(error), True)
            self._stop_workers()
            raise
        self._monitor = self.communicators[0].monitor
        executors = [comm.executor for comm in self.communicators]
        self.warm = WarmCalls(self._lock, executors, is_local=True)

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Run a call alone, holding all the ranks."""
        if own_pid() != self._pid:
            raise RuntimeError("a forked child cannot use a LocalPipeline, whose threads it lacks")
        refuse_while_tracing()
        return self._run_locked(self._call, method, arguments)

    def on_all(self, method: Callable[[Communicator], Result]) -> list[Result]:
        """Make a call on every rank's own thread, and wait."""
        communicators = self.communicators
        try:
            futures = self._start(
                lambda rank: communicators[rank].call(method, communicators[rank])
            )
            _wait_for(futures)
        except BaseException as error:
            self._monitor.fail_with(error)  # Perhaps only some ranks were given the call.
            _wait_for(self._start(lambda rank: None))  # They may be writing the caller's arrays.
            raise
        self._monitor.check()
        return _results(futures)

    def collective(
        self,
        key: CallKey,
        operands: Operands,
        streams: Sequence[StreamLike],
        counts: GivenCounts = (),
    ) -> None:
        """Make a call, through `call`. Its counts are one list for all ranks, or one each."""
        calls = self._bind_all(key, operands, streams, counts)
        if calls and calls[0].prepared.blocks_host:
            self._run_on_threads(calls)
        elif calls:
            self._wait_for_turn(calls, calls[1:])
            self.communicators[0].call(_native.run, calls)
            self.warm.remember(key, operands, calls, counts)
        foreign.release(calls)

    def start(self, key: CallKey, operands: Operands, streams: Sequence[StreamLike]) -> Handle:
        """Begin an allreduce that runs beside the caller's work, through `call`."""
        calls, result = self._bind_all(key, operands, streams), operands[1]
        if calls[0].prepared.blocks_host:
            self._run_on_threads(calls)
            self.on_all(Communicator.synchronize)
            return Handle(self._monitor, result)
        self._wait_for_turn(calls, calls)
        handle = self.communicators[0].call(_native.start, calls, result, None)
        self.warm.remember(key, operands, calls)
        return foreign.releasing(handle, calls, self._monitor)

    def is_unused(self) -> bool:
        return all(comm.is_unused() for comm in self.communicators)

    def break_off(self, reason: str) -> None:
        self.communicators[0].break_off(reason)

    def _call(self, method: Callable[..., Result], arguments: Sequence[Any]) -> Result:
        self.require_open()
        self._monitor.check()
        try:
            return method(*arguments)
        except AllreduceError:
            if self._monitor.fault():  # Whichever rank raised it.
                self._monitor.note_raised()
            raise

    def _bind_all(
        self,
        key: CallKey,
        operands: Operands,
        streams: Sequence[StreamLike],
        counts: GivenCounts = (),
    ) -> list[RankCall]:
        """Check a call, and return each rank's part in it. Empty lists have none."""
        ranks = self.communicators
        call = with_feedback(checked_call(key, len(ranks), counts), operands)
        present = _arrays_by_rank(call, operands)
        if not any(present.values()):
            require_known(call)
            return []
        bindings, bound = {}, {}
        for rank, members in present.items():
            bindings[rank], bound[rank] = self._bind(
                ranks[rank], call, members, streams[rank], counts
            )
        _require_agreement(bindings)
        _require_apart(bindings)
        model = next(iter(bound.values()))
        if model.prepared.is_provisional:
            self.on_all(_connect_or_give_up_nccl)
            return self._bind_all(key, operands, streams, counts)
        if model.prepared.gpu is not None:
            _require_one_capture(list(bound.values()))
        if not all(connection.is_connected for connection in model.prepared.connections):
            self.on_all(lambda comm: comm.nccl_link.connect())
        return [bound.get(each.rank) or self._stand_in(each, call, model) for each in ranks]

    def _bind(
        self,
        comm: Communicator,
        call: CollectiveCall,
        members: Sequence[Array],
        stream: StreamLike,
        counts: GivenCounts,
    ) -> tuple[Binding, RankCall]:
        try:
            own_counts = tuple(_counts_of(comm, each) for each in counts)
            members, stream = foreign.adopt(members, stream, comm.gpu)
            binding = comm.planner.bind(call, members, own_counts)
            prepared, addresses, library, _, exchange = binding
            current, chosen = arrays.streams_for(library, prepared.gpu, stream)
        except (TypeError, ValueError) as error:
            raise type(error)(f"rank {comm.rank}: {error}") from None
        executor, is_foreign = comm.executor, chosen != current
        home = self._home_of(executor.side_streams.context_of(chosen)) if is_foreign else executor
        bound = RankCall(executor, prepared, addresses, chosen, members, is_foreign, home, exchange)
        return binding, foreign.acquire(bound)

    def _home_of(self, context: int) -> Executor:
        for comm in self.communicators:
            if comm.executor.side_streams.context == context:
                return comm.executor
        raise ValueError("the stream is on none of the pipeline's GPUs")

    def _stand_in(self, comm: Communicator, call: CollectiveCall, model: RankCall) -> RankCall:
        """Return the part of a rank that has no arrays: its op's identity, at every index."""
        device, models = comm.device_for(model.prepared.gpu is not None), model.prepared.arrays
        addresses = [self._identity(device, array.dtype, call.op).address for array in models]
        # Kernels never write at stride 0.
        repeated = (ArrayInfo(device.gpu, x.dtype, x.count, ((x.count, 0),), 0) for x in models)
        prepared = comm.planner.prepare(call, tuple(repeated))
        # It has no stream of its own to follow, but must be part of a capture that the others are.
        return RankCall(comm.executor, prepared, addresses, model.stream, home=model.home)

    def _identity(self, device: Device, dtype: str, op: str) -> Memory:
        def allocate() -> None:
            memory = device.allocate(DTYPES[dtype].itemsize)
            memory.stop_exporting()
            device.write(memory.address, DTYPES[dtype].identity(op))
            self._identities[device, dtype, op] = memory

        if (device, dtype, op) not in self._identities:
            uninterrupted(allocate)
        return self._identities[device, dtype, op]

    def _wait_for_turn(self, calls: Sequence[RankCall], on_workers: Sequence[RankCall]) -> None:
        """Let earlier calls on the CPU end, unless these will queue behind them on the workers."""
        on_cpu = calls[0].prepared.gpu is None
        queued = {call.executor for call in on_workers if on_cpu}
        for call in calls:
            if call.executor in queued:
                call.executor.worker()
            else:
                call.executor.catch_up()

    def _run_on_threads(self, calls: Sequence[RankCall]) -> None:
        """Make a call that blocks each rank's host. A GPU's runs on its side stream."""
        if calls[0].prepared.gpu is None:
            self.on_all(lambda comm: comm.executor.run(calls[comm.rank]))
            return
        sides = [
            call.executor.side_streams.fork(call.stream, call.home_streams)[0] for call in calls
        ]
        moved = [call._replace(stream=s, home=None) for call, s in zip(calls, sides, strict=True)]
        try:
            self.on_all(lambda comm: comm.executor.run(moved[comm.rank]))
        finally:
            for call, side in zip(calls, sides, strict=True):
                call.executor.side_streams.join(call.stream, side, call.home_streams)

    def _close(self) -> None:
        if not self.is_open:
            return
        try:
            if not self._monitor.was_raised:
                self._monitor.check()
                self.on_all(Communicator.synchronize)
        finally:
            self._leave("closed its pipeline", hurry=True)

    def _leave(self, reason: str, hurry: bool) -> None:
        self._mark_closed()
        self.warm.close()
        monitor = self._monitor
        del self._monitor
        futures = self._start(lambda rank: self.communicators[rank].leave(reason, hurry))
        try:
            _wait_for(futures)
        except BaseException as error:  # An interrupt, which ends the wait for queued calls.
            monitor.fail_because(describe_exception(error))
        self._stop_workers()
        if not monitor.fault():  # Else a kernel may be stuck, and freeing would wait for it.
            self._identities.clear()
        elif not monitor.was_raised:
            exit_policy.fail_process_at_exit()
        _results(futures)

    def _start(self, function: Callable[[int], object]) -> list[Future]:
        return [
            worker.submit(functools.partial(for_this_line(function), rank))
            for rank, worker in enumerate(self._workers)
        ]

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()


def _arrays_by_rank(call: CollectiveCall, operands: Operands) -> dict[int, Sequence[Array]]:
    """Return the arrays of the ranks that have any. Only an allreduce can do without a rank's."""
    if call.collective == "allreduce":
        operands = without_absent(call, operands, 0)
    if call.row.is_list:
        present = {rank: each for rank, each in enumerate(operands[0]) if each is not None}
    elif call.collective == "allreduce" and len(operands) == 1:
        present = {rank: (x,) for rank, x in enumerate(operands[0]) if x is not None}
    elif call.collective == "allreduce":
        for operand, each in zip(call.row.operands, operands, strict=True):
            if any(array is None for array in each):
                raise TypeError(f"{operand.name} must hold an array for every rank, not None")
        present = dict(enumerate(zip(*operands, strict=True)))
    else:
        by_rank = enumerate(zip(*operands, strict=True))
        present = {rank: without_absent(call, each, rank) for rank, each in by_rank}
    if not present:
        raise ValueError("at least one rank must have an array, but all are None")
    if len(set(map(len, present.values()))) > 1 and not call.row.is_exchange:
        lengths = {rank: f"{len(members)} arrays" for rank, members in present.items()}
        raise ValueError(f"the ranks' lists differ in length\n{list_by_rank(lengths)}")
    return present


def _counts_of(comm: Communicator, given: Any) -> Any:
    """Return a rank's counts, which are its own if there is a list for each rank."""
    counts = given.tolist() if hasattr(given, "tolist") else given
    is_nested = isinstance(counts, list | tuple) and len(counts) == comm.size
    return counts[comm.rank] if is_nested and any(np.iterable(each) for each in counts) else counts


def _require_one_capture(calls: Sequence[RankCall]) -> None:
    capturing = {call.is_capturing() for call in calls}
    if len(capturing) > 1:
        raise ValueError(
            "only some ranks' streams are being captured; pass that of the capture as `stream`"
        )
    if calls[0].prepared.blocks_host and capturing.pop():
        raise ValueError(MPI_IS_NOT_CAPTURED)


def _connect_or_give_up_nccl(comm: Communicator) -> None:
    try:
        comm.nccl_link.connect()
    except NcclSetupError as error:
        comm.planner.give_up_nccl(error)


def _require_agreement(calls: dict[int, Binding]) -> None:
    exchanges = {rank: call.exchange for rank, call in calls.items() if call.exchange}
    kinds = {
        rank: [(x.opaque or x.dtype, x.count, x.gpu is None) for x in call.prepared.arrays]
        for rank, call in calls.items()
    }
    for across_ranks in zip(*kinds.values(), strict=False):  # Only a root may have more.
        if len(set(across_ranks)) > 1:
            words = {
                rank: f"{dtype}{'' if exchanges else [count]} on {'the CPU' if on_cpu else 'a GPU'}"
                for rank, (dtype, count, on_cpu) in zip(kinds, across_ranks, strict=True)
            }
            raise ValueError(f"the ranks' arrays differ\n{list_by_rank(words)}")
    labels = {rank: call.prepared.label for rank, call in calls.items()}
    if len(set(labels.values())) > 1:  # As when the rows of a norm differ.
        raise ValueError(f"the ranks' calls differ\n{list_by_rank(labels)}")
    first = next(iter(calls.values())).arrays[0]
    counts = {rank: (each.sent_bytes, each.received_bytes) for rank, each in exchanges.items()}
    if counts and (pairs := unequal_pairs(counts, first.itemsize, bool(first.opaque))):
        raise ValueError(f"the ranks' counts differ\n{list_pairs(pairs)}")


def _require_apart(calls: dict[int, Binding]) -> None:
    owners = [(rank, index) for rank in calls for index in range(len(calls[rank].addresses))]
    described = [array for each in calls.values() for array in each.arrays]
    addresses = [address for each in calls.values() for address in each.addresses]
    for pair in overlaps(described, addresses):
        sharers = [owners[each] for each in pair]
        ranks = {rank for rank, _ in sharers}
        is_written = any(calls[rank].prepared.is_written[index] for rank, index in sharers)
        if len(ranks) > 1 and is_written:
            raise ValueError(f"the arrays of {name_ranks(ranks)} share memory")


def _wait_for(futures: Sequence[Future]) -> None:
    for future in futures:
        future.wait()


def _results(futures: Sequence[Future]) -> list[Any]:
    """Wait for all, and raise the error that explains the most."""
    _wait_for(futures)
    errors = [future.error for future in futures if future.error]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, AllreduceError))
    return [future.result for future in futures]
