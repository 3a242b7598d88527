"""PyTorch's dispatcher, profiler and compiler."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from allreduce.torch.compat.checks import require, require_members

Class = TypeVar("Class", bound=type)

# Functional collectives.

_ALL_GATHER_OUT = "torch:ops._c10d_functional.all_gather_into_tensor_out.default"
# PyTorch's own kernel. Unlike `torch.library.get_kernel`'s, this call releases the GIL, which a
# thread of Gloo's may be waiting for while it holds Gloo's queue.
all_gather_out = functools.partial(
    require(f"{_ALL_GATHER_OUT}._op_dk"), require("torch:DispatchKey.CompositeExplicitAutograd")
)
register_work = require("torch:_C._distributed_c10d._register_work")  # For `wait_tensor` to find.


@functools.cache
def override_all_gather_out(kernel: Callable[..., torch.Tensor]) -> object:
    """Replace the kernel of `all_gather_into_tensor_out`. The cache keeps the library alive."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl(require(_ALL_GATHER_OUT), kernel, device)
    return library


# The dispatcher and the profiler.

is_profiling = require("torch:_C._autograd._profiler_enabled")
_count_modes = require("torch:_C._len_torch_dispatch_stack")
_is_tracing = require("torch:_C._is_tracing")  # For TorchScript.
WATCHERS = is_profiling, _count_modes, _is_tracing
work_from_future = require("torch:_C._distributed_c10d._create_work_from_future")
FakeWork = require("torch:_C._distributed_c10d.FakeWork")
overridden_operators = require("torch:_C._EnablePythonDispatcher")  # A context, for this thread.
_usual_operators = require("torch:_C._DisablePythonDispatcher")
_DispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode")
_PYTHON = require("torch:DispatchKey.Python")
_keys_of = require("torch:_C._dispatch_keys")
_is_transforming = require("torch:_C._are_functorch_transforms_active")
_operator_names = require("torch:_C._dispatch_get_all_op_names")
_begin_record = require("torch:_C._autograd._record_function_with_args_enter")
_end_record_with = require("torch:ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction")
_enable_records = require("torch:_C._autograd._enable_record_function")
require_members("torch:ops.c10d.allreduce_.default", "py_impl", "_schema", "_dispatch_cache")
_bypasses = collections.Counter[Any]()  # By operator, over all threads.
_bypass_lock = threading.Lock()


def is_intercepted(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a mode, a transform or a subclass would take an operator's call on these tensors."""
    subclassed = (each for each in tensors if type(each) is not torch.Tensor)
    return bool(_count_modes() or _is_tracing() or _is_transforming()) or any(
        _keys_of(each).has(_PYTHON) for each in subclassed
    )


def override_operators(
    kernel: Callable[
        [torch.distributed.ProcessGroup, Sequence[Any]], torch.distributed.Work | None
    ],
) -> None:
    """Offer `kernel` the group and operands of each collective within `overridden_operators`."""

    def call(op: Any, key: torch.DispatchKey, *arguments: Any) -> Any:
        if (position := _position_of_group(op)) is None:
            return op._op_dk(key, *arguments)
        group = torch.distributed.ProcessGroup.unbox(arguments[position])
        with _usual_operators():
            work = kernel(group, arguments[:position])
        if work is None:
            return op._op_dk(key, *arguments)
        return work.boxed() if len(op._schema.returns) == 1 else (arguments[0], work.boxed())

    keys = [getattr(torch.DispatchKey, key) for key in ("CPU", "CUDA", "SparseCPU", "SparseCUDA")]
    for name in _operator_names():
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            # Only those that return a work. A monitored barrier does not, and is Gloo's.
            if op._schema.returns:
                for key in keys:
                    op.py_impl(key)(functools.partial(call, op, key))


def naming_group(group: torch.distributed.ProcessGroup) -> AbstractContextManager[object]:
    """Return a context in which modes and subclasses see each collective as one of this group."""

    def call(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if (position := _position_of_group(op)) is None:
            return op(*arguments, **keywords)
        with _reaching_subclasses(op):
            return op(*arguments[:position], group.boxed(), *arguments[position + 1 :], **keywords)

    return Intercepting(call)


@contextlib.contextmanager
def _reaching_subclasses(op: Any) -> Iterator[None]:
    """Bypass the handler that PyTorch has within `overridden_operators`, which knows only modes."""
    with _bypass_lock:
        _bypasses[op] += 1
        op._dispatch_cache[_PYTHON] = _PYTHON
    try:
        yield
    finally:
        with _bypass_lock:
            _bypasses[op] -= 1
            if not _bypasses[op]:
                op._dispatch_cache.pop(_PYTHON, None)


def _position_of_group(op: Any) -> int | None:
    names = [argument.name for argument in op._schema.arguments]
    return names.index("process_group") if "process_group" in names else None


class Intercepting(_DispatchMode):  # type: ignore[misc, valid-type]
    """A mode that gives a function each operator, with its arguments and keywords."""

    def __init__(self, call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return self._call(op, arguments, keywords or {})


def begin_event(title: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Begin an event of the profile. Return what ends it, which any thread may call."""
    ending = torch.futures.Future()
    record = _begin_record(title, *tensors)
    with hidden_from_profiler():
        _end_record_with(record, ending)
    return functools.partial(ending.set_result, None)


@contextlib.contextmanager
def hidden_from_profiler() -> Iterator[None]:
    _enable_records(False)
    try:
        yield
    finally:
        _enable_records(True)


# The compiler.

_EVAL_FRAME = "torch:_C._dynamo.eval_frame"
_SKIP = require(f"{_EVAL_FRAME}._FrameAction.SKIP")
_NEVER_TRACE = require(f"{_EVAL_FRAME}._FrameExecStrategy")(_SKIP, _SKIP)
_set_strategy = require(f"{_EVAL_FRAME}.set_code_exec_strategy")


def untraced(kind: Class) -> Class:
    """Keep `torch.compile` out of a class's methods and all that they call, as if they were C++.

    Unlike `torch.compiler.disable`, this costs a call nothing, and does not load the compiler.
    """
    for member in vars(kind).values():
        if hasattr(member, "__code__"):
            never_trace(member)
    return kind


def never_trace(function: Callable[..., object]) -> None:
    _set_strategy(function.__code__, _NEVER_TRACE)
