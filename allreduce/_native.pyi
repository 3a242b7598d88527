"""The extension module that `csrc/host/` builds. Its headers explain each class."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, final, overload

_Result = TypeVar("_Result")

# Records of the layers above, whose attributes native code reads.
_Monitor: TypeAlias = object
_Plan: TypeAlias = object
_RankCall: TypeAlias = object
_Op: TypeAlias = object
_Tracer: TypeAlias = Any
_WarmOp: TypeAlias = object
_WarmTrace: TypeAlias = object

# module.cpp

@final
class TracingState:
    tracer: _Tracer | None  # Each thread sees its own.

# layout.cpp and op_layout.cpp. `devices/layout.py` names their members.

layout: Any
op_layout: Any

# source_lines.h

def register_library_test(test: Callable[[str], bool], /) -> None:
    """Say which modules, by name, are not the user's program."""

def caller_line() -> int: ...
def call_on_behalf_of(
    line: int, function: Callable[..., _Result], /, *arguments: Any
) -> _Result: ...

# control.cpp. Ranks are local ranks.

LOG_BYTES: int
LOG_ENTRIES: int
IS_LOCAL_RANK: int
REPLAYED: int

class ControlBlock:
    gpu_compares_nccl: bool
    def __init__(self, abort: int, statuses: int, logs: int, ranks: int, own: int, /) -> None: ...
    def is_aborted(self) -> bool: ...
    def status(self, rank: int, /) -> Any: ...
    def reports(self) -> list[tuple[int, Any]]:
        """Return the `Report` of each kernel that gave up, with its rank."""
    def has_departed(self, rank: int, /) -> bool: ...
    def log(self, header: bytes, /) -> int:
        """Log a call of this rank's, and return its sequence number."""
    def end_calls(self) -> None:
        """Note that the host is done with the calls that it has logged."""
    def log_wait(self, number: int, rank: int, seconds: float, /) -> None:
        """Note how long a call of this rank's has waited, and for which rank of the job."""
    def entry(self, rank: int, number: int, /) -> tuple[Any, ...] | None: ...
    def last_line(self, max_bytes: int, /) -> bytes:
        """Return the end of a text such as b"train.py:88", for this rank's last call."""
    def waits(self, rank: int, /) -> list[tuple[int, int, int]]: ...
    def last_traced(self, rank: int, /) -> int: ...
    def set_last_traced(self, rank: int, number: int, /) -> None: ...
    def set_after_call(self, function: Callable[[int], object] | None, /) -> None: ...
    def claim_report(self) -> bool:
        """Return True on the first of the node's ranks to ask."""
    def last_call(self, rank: int, /) -> int:
        """Return the sequence number of the last call that a rank has logged."""
    def header(self, rank: int, number: int, /) -> bytes | None:
        """Return the header of a call, if the log holds it."""
    def common_calls(self) -> int:
        """Return how many calls every rank has logged."""
    def find_mismatch(self, first: int, last: int, *, with_gpu_kernels: bool) -> int:
        """Return the first of these calls on which the logs differ, or 0."""
    def _set_aborted(self) -> None: ...
    def _set_departed(self) -> None: ...
    def _store_note(self, topic: int, text: bytes, /) -> None: ...
    def _load_note(self, rank: int, topic: int, /) -> bytes: ...
    def _hold_lifeline(self) -> bool: ...
    def _drop_lifeline(self) -> None: ...
    def is_marked_dead(self, rank: int, /) -> bool: ...

@final
class Clock:
    def run(self, control: ControlBlock, /) -> None: ...
    def stop(self) -> None: ...

# arrays.h

class Library(enum.Enum):
    numpy = ...
    cupy = ...
    pytorch = ...

def register_array_type(
    kind: type, library: Library, current_stream: Callable[[int], object], /
) -> None: ...

# streams.h. Contexts and streams are raw handles.

def is_capturing(stream: int, context: int, /) -> bool: ...

@final
class Event:
    def __init__(self, context: int, /) -> None: ...

@final
class SideStreams:
    context: int
    def __init__(self, context: int, count: int = 1, adopted: int = 0) -> None: ...
    def context_of(self, stream: int, /) -> int: ...
    def fork(self, origin: int, home: SideStreams, /) -> list[int]: ...
    def join(self, origin: int, side: int, home: SideStreams, /) -> None: ...

@final
class StreamOrder:
    has_captured: bool
    def is_idle(self) -> bool: ...
    def is_stream_idle(self, stream: int, /) -> bool: ...

# launches.h

def has_avx2() -> bool: ...

@final
class HeapIndex:
    def add(self, address: int, nbytes: int, mapped_at: Sequence[int], /) -> None: ...
    def remove(self, address: int, /) -> None: ...

class Reach(enum.Enum):
    heap = 0
    cuda_malloc = 1
    any = 2

class Parameter:
    call: Any
    def __init__(self, content: bytes, /) -> None: ...
    def offer_if_reachable(self, nbytes: int, heap: HeapIndex, reach: Reach, /) -> None: ...

class Launch:
    call: Any
    def __call__(self, stream: int, /) -> None: ...

@final
class GpuLaunch(Launch):
    def __init__(
        self, call: Any, function: int, blocks: int, lanes: int, groups: int, uses_pdl: bool, /
    ) -> None: ...
    def follow(self, entry_barrier: GpuLaunch, /) -> None: ...

@final
class CpuKernels:
    def __init__(self, path: bytes, /) -> None: ...
    def prepare(self, call: Any, kernel: int, signature: Any, groups: int, /) -> Launch | None: ...

# plan.h and plan.cpp. A step's `stream` is an index: 0 is the call's own, and forked ones follow.

class Step:
    is_collective: bool
    def run(self, addresses: Sequence[int], stream: int, sequence: int = 0) -> None:
        """Issue it outside any plan. Its context must be current."""

@final
class LaunchKernel(Step):
    """Launches one of our kernels. The keywords from `offset` to `mark` are fields of its `Call`.

    In an exchange it takes the segment that is `sent_to` a rank, or `received_from` one.
    """

    launch: Launch
    stream: int
    def __init__(
        self,
        launch: Launch,
        *,
        stream: int = 0,
        is_collective: bool = False,
        offset: int = 0,
        units: int = 0,
        buffer: int = 0,
        own: int = 0,
        segments: int = 0,
        segmented_array: int = 0,
        hop: int = 0,
        turn: int = 0,
        phase: int = 0,
        mark: int = 0,
        sent_to: int | None = None,
        received_from: int | None = None,
    ) -> None: ...

@final
class HostStep(Step):
    def __init__(self, function: Callable[[Sequence[int], int], object], /) -> None: ...

@final
class Fork(Step):
    def __init__(self, streams: SideStreams, last_barrier: Event | None = None) -> None: ...

@final
class Join(Step):
    def __init__(self, streams: SideStreams, /) -> None: ...

@final
class Copy(Step):
    def __init__(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

@final
class TransferBarrier(Step):
    def __init__(self, kernel: LaunchKernel, last_barrier: Event, /) -> None: ...

class Connection:
    is_connected: bool

class PreparedCall:
    def __init__(
        self,
        plans: Iterable[_Plan],
        label: str,
        on_gpu: bool,
        is_written: Sequence[bool],
        host_counted: Sequence[int],
        exchange_layout: object,
        /,
    ) -> None: ...
    def _add_line(self, line: object, /) -> None: ...

# exchange.h

@final
class Exchange:
    """What one rank sends to each rank in one call, and receives from it."""

    sent_starts: list[int]
    sent_bytes: list[int]
    received_starts: list[int]
    received_bytes: list[int]
    longest_units: int

def cut_exchange(
    layout: object, extents: Iterable[tuple[int, int, int]], counts: Sequence[Sequence[int]], /
) -> Exchange:
    """`extents` are each array's bytes, its entries along the first axis, and its item size."""

@final
class ExchangeStep(Step):
    def __init__(self, function: Callable[[Exchange, int], object], /) -> None: ...

@final
class LaunchExchange(Step):
    """The keywords from `channels` on are the `ExchangeTiling` of `csrc/collectives/pairs.h`."""

    def __init__(
        self,
        in_rounds: Launch,
        in_one_pass: GpuLaunch | None,
        *,
        header_lanes: int,
        channels: int,
        pack_bytes: int,
        lockstep_lanes: int,
        max_ll_units: int,
        slot_units: int,
        even_slot_units: int,
    ) -> None: ...

# nccl.cpp

class NcclLink(Connection):
    _handle: int
    _pair_handle: int
    _loan: int
    def __init__(self, monitor: _Monitor, /) -> None: ...
    def _withdraw(self, seconds: float, /) -> bool: ...

@final
class Address:
    def __init__(self, offset: int = 0, *, operand: int = -1, unit_bytes: int = 0) -> None: ...

class NcclMethod(enum.Enum):
    allreduce = ...
    reduce = ...
    reduce_scatter = ...
    broadcast = ...
    allgather = ...
    send = ...
    receive = ...
    send_segment = ...
    receive_segment = ...

@final
class NcclCall:
    def __init__(
        self,
        method: NcclMethod,
        source: Address,
        target: Address,
        count: int,
        dtype: int,
        *,
        op: int = 0,
        peer: int = 0,
    ) -> None: ...

@final
class NcclCalls(Step):
    def __init__(
        self,
        link: NcclLink,
        calls: Sequence[NcclCall],
        *,
        of_pair: bool = False,
        if_captured: Sequence[NcclCall] | None = None,
    ) -> None: ...

# work_queue.h

@final
class WorkQueue:
    def put(self, item: object) -> None: ...
    def get(self) -> Any: ...
    def free_ended_jobs(self) -> None: ...
    def is_idle(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...

# handle.h, executor.h and warm_calls.h

@final
class Handle:
    """A call that runs beside the caller's work. Both methods raise a fault that is known."""

    def __init__(self, monitor: _Monitor, result: object = None) -> None: ...
    def done(self) -> bool:
        """Whether the call has ended. This never blocks."""
    def wait(self) -> Any:
        """Order the current stream after the call, or on the CPU block until it has ended.

        Returns the array.
        """

def add_worker(handle: Handle, queue: WorkQueue, /) -> None: ...
def add_side_stream(
    handle: Handle, streams: SideStreams, side: int, array_type: type, gpu: int, /
) -> None: ...

class Executor:
    host_counters: Any
    order: StreamOrder
    side_streams: SideStreams
    def __init__(self, monitor: _Monitor, argument_errors: list[int], /) -> None: ...
    def _use_gpu(self, gpu: int, context: int, /) -> None: ...
    def _use_spans(self, begins: Step, ends: Step, /) -> None: ...
    def _use_worker(self, queue: WorkQueue, /) -> None: ...
    def _use_nvtx(self, push: Callable[[str], object], pop: Callable[[], object], /) -> None: ...

def run(calls: Sequence[_RankCall], /) -> None: ...
def start(calls: Sequence[_RankCall], result: object, streams: SideStreams | None) -> Handle: ...
def capture(call: _RankCall, /) -> None: ...

@final
class Lock:
    def run(self, function: Callable[..., _Result], /, *arguments: object) -> _Result: ...
    def is_owned(self) -> bool: ...
    def acquire(self, seconds: float) -> bool: ...
    def release(self) -> None: ...

@final
class WarmCalls:
    def __init__(self, lock: Lock, executors: Iterable[Executor], *, is_local: bool) -> None: ...
    def run(
        self, call: tuple[Any, ...], arrays: object, stream: object, /, counts: tuple[Any, ...] = ()
    ) -> bool: ...
    def start(
        self,
        call: tuple[Any, ...],
        arrays: object,
        stream: object,
        result: object,
        streams: SideStreams | None,
        /,
        counts: tuple[Any, ...] = (),
    ) -> Handle | None: ...
    def run_prepared(
        self, prepared: PreparedCall, addresses: Sequence[int], stream: int, /
    ) -> bool: ...
    def remember(
        self,
        call: tuple[Any, ...],
        arrays: object,
        made: Sequence[_RankCall],
        /,
        counts: tuple[Any, ...] = (),
    ) -> None: ...
    def close(self) -> None: ...

class WarmTorchCalls:
    is_batching: bool
    """Whether calls must be blocking, since the work that ends a batch knows only of NCCL's."""
    sequence_number: int
    def __init__(
        self,
        warm: WarmCalls,
        callbacks: list[Any],
        completed: object,
        no_timeout: object,
        is_grad_enabled: Callable[[], bool],
        watchers: tuple[Callable[[], object], ...],
        /,
    ) -> None: ...
    def run_if_warm(
        self,
        opts: object,
        call: tuple[Any, ...],
        tensors: object,
        outputs: object,
        counts: tuple[Any, ...],
        /,
    ) -> Any:
        """Make a call and return its work, or return None if the warm path declines it."""

def make_warm_allreduce(
    function: Callable[..., Any], options: type, calls: dict[int, tuple[str, str]], /
) -> Callable[..., Any]:
    """Return a process group's `allreduce`, which runs `function` unless the call is warm."""

def register_exchange(name: str, /) -> None:
    """Let warm calls of this collective take contiguous arrays of any length."""

def register_op_constant(op: object, /) -> None:
    """Let warm calls know a reduction of mpi4py or PyTorch by its address."""

# warm_method.cpp

def make_warm_method(function: Callable[..., Any], layout: object, /) -> Callable[..., Any]: ...

# op_steps.h and op_steps.cpp. A location is a slot of a table, and an offset from its address.

_Locations: TypeAlias = Sequence[tuple[int, int]]

class KernelArguments: ...

@final
class OpArguments(KernelArguments):
    def __init__(self, operands: _Locations, iterator: bytes, settings: bytes, /) -> None: ...

@final
class CollectiveArguments(KernelArguments):
    def __init__(self, arrays: _Locations, parameter: Parameter, launch: GpuLaunch, /) -> None: ...

@final
class LaunchOp(Step):
    def __init__(
        self,
        arguments: OpArguments,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        uses_pdl: bool,
        /,
    ) -> None: ...

class LaunchGraph(Step):
    launches: int
    _executable: int
    def _track(self, node: int, arguments: KernelArguments, table: Sequence[int], /) -> None: ...

# warm_ops.cpp

def register_quantized(kind: type, /) -> None: ...

@final
class WarmOps:
    def __init__(self, apply_cold: Callable[..., Any], /) -> None: ...
    def apply(self, op: _Op, operands: Sequence[Any], out: Any, /, *settings: Any) -> Any: ...
    def result(
        self, op: _Op, operands: tuple[Any, ...], out: Any, settings: tuple[Any, ...], /
    ) -> Any: ...
    def remember(
        self,
        op: _Op,
        operands: tuple[Any, ...],
        out: Any,
        settings: tuple[Any, ...],
        warm: _WarmOp,
        /,
    ) -> None: ...

# pytrees.h and warm_traces.cpp

def fill_result(
    tree: Any, placeholder: type, arguments: Sequence[Any], made: Sequence[Any], /
) -> Any: ...

@final
class Replay:
    @overload
    def __init__(self, graph: LaunchGraph, /) -> None: ...
    @overload
    def __init__(self, warm: WarmCalls, prepared: PreparedCall, /) -> None: ...

@final
class WarmTraces:
    def __init__(self, placeholder: type, seconds: float, /) -> None: ...
    def call(self, args: object, kwargs: object, state: object, /) -> tuple[Any] | None: ...
    def remember(self, args: object, kwargs: object, warm: _WarmTrace, /) -> None: ...
    def clear(self) -> None: ...
