"""`ops.compile`, the function that it returns, and what that keeps between calls."""

import functools
import inspect
import sys
import threading
import time
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from allreduce._native import WarmTraces
from allreduce.arrays import Array, Stream
from allreduce.comm.communicator import Communicator
from allreduce.compiler.actions import Table
from allreduce.compiler.executable import Executable, TemporaryArena
from allreduce.compiler.program import CompileOptions, Program
from allreduce.compiler.pytree import PyTree, signature
from allreduce.compiler.trace import Returned, Sharing, Trace
from allreduce.compiler.warm import WarmTrace, tell_peers
from allreduce.ops.dispatch import Operand
from allreduce.ops.settings import flag
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import refuse_while_tracing, thread, untraced_call

Value = TypeVar("Value")

_new = tuple.__new__  # Three times as quick as a named tuple's own constructor.

MAX_PROGRAMS = 32
IDLE_SECONDS = 60.0
# The caches see no warm call. So this often one is declined, which tells them what is in use.
_WARM_SECONDS = IDLE_SECONDS / 4
_MAX_REMEMBERED_ADDRESSES = 16
_MAX_KEPT_TRACES = 256  # A method has one for each layer of a model, and they share a program.


class _LruCache(Generic[Value]):
    """A map that forgets what has gone unused for longest, and whatever is idle."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Value, float]] = OrderedDict()

    def __iter__(self) -> Iterator[Value]:
        return (value for value, _ in self._entries.values())

    def get(self, key: Hashable) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self.put(key, entry[0])
        return entry[0]

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[key] = value, time.monotonic()
        self._entries.move_to_end(key)

    def evict(self) -> bool:
        """Drop what is idle or beyond the capacity, and return whether there was any."""
        entries, count, oldest = self._entries, len(self._entries), time.monotonic() - IDLE_SECONDS
        while len(entries) > self._capacity or (
            entries and next(iter(entries.values()))[1] < oldest
        ):
            entries.popitem(last=False)
        return len(entries) < count


class _ExecutableCache:
    """The executables of one function, and the arena that they share on each stream."""

    def __init__(self, options: CompileOptions) -> None:
        self._options = options
        self._arenas: dict[object, TemporaryArena] = {}
        self.executables = _LruCache[Executable](MAX_PROGRAMS)
        self.warm = WarmTraces(Returned, _WARM_SECONDS)

    def find(self, trace: Trace, sharing: Sharing, stream: Stream) -> Executable:
        """Return the executable of a trace, which is made now if there is none."""
        key = trace.symbolic, sharing, stream
        executable = self.executables.get(key)
        is_new = executable is None or not executable.is_reusable
        if executable is None or is_new:
            program = Program(trace.symbolic, sharing, trace.lines, self._options.fuse)
            library, device = program.graph.library, program.graph.device
            arena = self._arenas.get((library, device, stream)) or TemporaryArena(library, device)
            executable = Executable(trace.symbolic, program, arena, self._options)
            self._arenas[library, device, stream] = arena
            self.executables.put(key, executable)
        # If it comes again, it is found without being compared.
        trace.symbolic = executable.symbolic
        if self.executables.evict() or is_new:
            self._fit_arenas()
        return executable

    def _fit_arenas(self) -> None:
        self.warm.clear()  # Its tables point into them.
        for key, arena in list(self._arenas.items()):
            if needs := [each.arena_bytes for each in self.executables if each.arena is arena]:
                arena.fit(max(needs))
            else:
                del self._arenas[key]


class _BoundTrace(NamedTuple):
    """A trace, with the arrays and numbers of one call."""

    trace: Trace
    given: list[Operand]
    addresses: list[int]
    sharing: Sharing
    kept: "_KeptTrace | None"


class _KeptTrace:
    """A trace that stands for later calls too, with `retrace=False`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._warm: WarmTrace | None = None  # Native code holds it only weakly.
        trace.given[: trace.arguments] = [None] * trace.arguments
        # A tensor's `data` can be replaced, as `Module.to` does. Its old memory is held, so that
        # the new lies elsewhere.
        self._tensors = [(each, each.detach()) for each in trace.given if hasattr(each, "data_ptr")]
        self._comms = list(map(Communicator.of, trace.pipes))
        self._sharing = functools.lru_cache(_MAX_REMEMBERED_ADDRESSES)(
            lambda addresses: trace.sharing([*addresses, *trace.addresses[trace.arguments :]])
        )

    def bind(self, arrays: list[Array], addresses: list[int]) -> _BoundTrace | None:
        """Return the trace with a call's arguments, or None if the function must be traced again.

        That is so if a pipeline has regrouped, if a tensor has moved, or if written memory is
        shared: only a trace checks that.
        """
        trace, sharing = self._trace, self._sharing(tuple(addresses))
        if self._comms != list(map(Communicator.of, trace.pipes)):
            return None
        if sharing or any(now.data_ptr() != then.data_ptr() for now, then in self._tensors):
            return None
        others = slice(trace.arguments, None)
        fields = trace, arrays + trace.given[others], addresses + trace.addresses[others], sharing
        return _new(_BoundTrace, (*fields, self))

    def warmed(self, executable: Executable, table: Table, stream: Stream) -> WarmTrace:
        """Return what stands for the call that has just run, for as long as this trace is kept."""
        tensors = [(now, then.data_ptr()) for now, then in self._tensors]
        self._warm = WarmTrace.of(self._trace, tensors, executable, table, stream)
        return self._warm


class _ThreadCaches(threading.local):
    """What a compiled function keeps between calls. Each thread has its own, so none is locked."""

    def __init__(self, options: CompileOptions) -> None:
        self.cache = _ExecutableCache(options)
        self.kept = _LruCache[_KeptTrace](_MAX_KEPT_TRACES)
        self.pipes: Iterable[Pipeline] = ()  # Those of the last call.
        self.has_traced = False


class Compiled:
    """A function of ops, which gives what it would give uncompiled, in less time."""

    def __init__(self, function: Callable[..., Any], options: CompileOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.tracer:  # It is a part of another compiled function.
            return self._function(*args, **kwargs)
        state = self._state
        if not self._options.retrace and (answer := state.cache.warm.call(args, kwargs, state)):
            return answer[0]
        return untraced_call(self._call_cold, state, args, kwargs)

    def _call_cold(
        self, state: _ThreadCaches, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            trace, given, addresses, sharing, kept = self._bind(state, args, kwargs)
            state.pipes = trace.pipes
            if (first := trace.symbolic.first) is None:
                return trace.result(given, ())
            stream = 0 if first.gpu is None else first.library.current_stream(first.gpu)
            executable = state.cache.find(trace, sharing, stream)
        except Exception as error:
            tell_peers(map(Communicator.of, state.pipes), error)
            raise
        try:
            made, table = executable.run(addresses, stream)
        except Exception as error:
            tell_peers(executable.unreached(), error)
            raise
        if kept and table and not sharing:
            state.cache.warm.remember(args, kwargs, kept.warmed(executable, table, stream))
        return trace.result(given, made)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # It has taken its function's place in the module.
        return Compiled, (self._function, self._options)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the steps of a call on these arguments, with what each fuses. No op is run."""
        refuse_while_tracing()
        name, trace = getattr(self, "__name__", type(self._function).__name__), Trace()
        trace.run(self._function, args, kwargs)
        if not trace.symbolic.calls:
            return f"{name}: no ops"
        sharing = trace.sharing(trace.addresses)
        return Program(trace.symbolic, sharing, trace.lines, self._options.fuse).describe(name)

    def clear(self) -> None:
        """Forget every trace and graph, and free their memory."""
        self._state = _ThreadCaches(self._options)

    def _bind(self, state: _ThreadCaches, args: PyTree, kwargs: PyTree) -> _BoundTrace:
        if self._options.retrace:
            return self._trace(state, args, kwargs, is_first=not state.has_traced)
        arrays: list[Array] = []
        addresses: list[int] = []
        key = signature((args, kwargs) if kwargs else args, arrays, addresses), bool(kwargs)
        try:
            kept = state.kept.get(key)
        except TypeError as error:
            raise TypeError(
                f"with retrace=False, arguments must be arrays or hashable: {error}"
            ) from None
        state.kept.evict()
        if bound := kept and kept.bind(arrays, addresses):
            return bound
        bound = self._trace(state, args, kwargs, is_first=kept is None)
        given, kept = list(bound.given), _KeptTrace(bound.trace)
        state.kept.put(key, kept)
        return bound._replace(given=given, kept=kept)

    def _trace(
        self, state: _ThreadCaches, args: PyTree, kwargs: PyTree, is_first: bool
    ) -> _BoundTrace:
        trace = Trace(waits_for_gpu=is_first)
        try:
            trace.run(self._function, args, kwargs)
        except Exception:
            state.pipes = dict.fromkeys([*state.pipes, *trace.pipes])
            raise
        state.has_traced = True
        sharing = trace.sharing(trace.addresses)
        return _new(_BoundTrace, (trace, trace.given, trace.addresses, sharing, None))


def compile(  # noqa: A001
    function: Callable[..., Any] | None = None,
    *,
    fuse: bool = True,
    graphs: bool = True,
    dependent_launch: bool = True,
    reuse_results: bool = False,
    retrace: bool = True,
) -> Any:
    """Return a function of ops that does the same in fewer kernels, and on a GPU in one graph.

    It is a decorator, with or without arguments.

    Args:
        fuse: Join ops into one kernel where nothing else needs the values between them.
        graphs: On a GPU, replay a CUDA graph in place of launching each kernel.
        dependent_launch: From Hopper on, let each kernel start before the last has ended (PDL).
        reuse_results: Let a call overwrite the results of earlier ones, unless it takes them.
        retrace: Run the Python code on every call, so that any change is seen. If False, it runs
            once for each kind of arguments, and all else that it read is taken to stay as it was.
    """
    given = {
        "fuse": fuse,
        "graphs": graphs,
        "dependent_launch": dependent_launch,
        "reuse_results": reuse_results,
        "retrace": retrace,
    }
    for name, value in given.items():
        try:
            flag(value)
        except TypeError as error:
            raise TypeError(f"compile: {name} {error}") from None
    if function is None:
        return lambda function: compile(function, **given)
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_lazy(function) for is_lazy in lazy):
        raise TypeError("compile takes a plain function: a generator or coroutine cannot be traced")
    return Compiled(function, CompileOptions(**given))
