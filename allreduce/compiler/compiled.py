"""`ops.compile`, and the function that it returns."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from allreduce.comm.communicator import Communicator
from allreduce.compiler.cache import Cache, Recent
from allreduce.compiler.program import Program, Switches
from allreduce.compiler.pytree import signature
from allreduce.compiler.trace import Sharing, Trace
from allreduce.ops.settings import flag
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import refuse_while_tracing, thread

_MAX_REMEMBERED_ADDRESSES = 16
_MAX_KEPT_TRACES = 256  # A method has one for each layer of a model, and they share a program.


class _Bound(NamedTuple):
    """A trace, with the arrays and numbers of one call."""

    trace: Trace
    given: list[Any]
    addresses: list[int]
    sharing: Sharing


class _Kept:
    """A trace that stands for later calls too."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        trace.given[: trace.arguments] = [None] * trace.arguments
        # A tensor's `data` can be replaced, as `Module.to` does. Its old memory is held, so that
        # the new lies elsewhere.
        self._tensors = [(each, each.detach()) for each in trace.given if hasattr(each, "data_ptr")]
        self._sharing = functools.lru_cache(_MAX_REMEMBERED_ADDRESSES)(
            lambda addresses: trace.sharing([*addresses, *trace.addresses[trace.arguments :]])
        )

    def bind(self, arrays: list[Any], addresses: list[int]) -> _Bound | None:
        """Return None if written memory is shared, for which only a trace checks the ops."""
        trace, sharing = self._trace, self._sharing(tuple(addresses))
        if sharing or any(now.data_ptr() != then.data_ptr() for now, then in self._tensors):
            return None
        others = slice(trace.arguments, None)
        return _Bound(
            trace, arrays + trace.given[others], addresses + trace.addresses[others], sharing
        )


class _ThreadState(threading.local):
    def __init__(self, switches: Switches) -> None:
        self.cache = Cache(switches)
        self.kept = Recent[_Kept](_MAX_KEPT_TRACES)
        self.pipes: Iterable[Pipeline] = ()  # Those of the last call.
        self.has_traced = False


class Compiled:
    """A function of ops, which gives what it would give uncompiled, in less time."""

    def __init__(self, function: Callable[..., Any], switches: Switches) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._switches = switches
        self.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.tracer:  # It is a part of another compiled function.
            return self._function(*args, **kwargs)
        state = self._state
        try:
            trace, given, addresses, sharing = self._bind(state, args, kwargs)
            state.pipes = trace.pipes
            if (first := trace.script.first) is None:
                return trace.result(given, ())
            stream = 0 if first.gpu is None else first.library.current_stream(first.gpu)
            executable = state.cache.find(trace, sharing, stream)
        except Exception as error:
            _tell_peers(map(Communicator.of, state.pipes), error)
            raise
        try:
            return trace.result(given, executable.run(addresses, stream))
        except Exception as error:
            _tell_peers(executable.unreached(), error)
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # It has taken its function's place in the module.
        return Compiled, (self._function, self._switches)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the steps of a call on these arguments, with what each fuses. No op is run."""
        refuse_while_tracing()
        name, trace = getattr(self, "__name__", type(self._function).__name__), Trace()
        trace.run(self._function, args, kwargs)
        if not trace.script.calls:
            return f"{name}: no ops"
        sharing = trace.sharing(trace.addresses)
        return Program(trace.script, sharing, trace.lines, self._switches.fuse).describe(name)

    def clear(self) -> None:
        """Forget every trace and graph, and free their memory."""
        self._state = _ThreadState(self._switches)

    def _bind(self, state: _ThreadState, args: Any, kwargs: Any) -> _Bound:
        if self._switches.retrace:
            return self._trace(state, args, kwargs, is_first=not state.has_traced)
        arrays: list[Any] = []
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
        bound = bound._replace(given=list(bound.given))
        state.kept.put(key, _Kept(bound.trace))
        return bound

    def _trace(self, state: _ThreadState, args: Any, kwargs: Any, is_first: bool) -> _Bound:
        trace = Trace(waits_for_gpu=is_first)
        try:
            trace.run(self._function, args, kwargs)
        except Exception:
            state.pipes = dict.fromkeys([*state.pipes, *trace.pipes])
            raise
        state.has_traced = True
        return _Bound(trace, trace.given, trace.addresses, trace.sharing(trace.addresses))


def _tell_peers(communicators: Iterable[Communicator], error: Exception) -> None:
    """Or they would sum this step with our next."""
    for comm in communicators:
        if comm.is_open and not comm.monitor.fault():
            comm.call(comm.note_argument_error, error)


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
        dependent_launch: From Hopper on, let each kernel start before the last has ended.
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
    return Compiled(function, Switches(**given))
