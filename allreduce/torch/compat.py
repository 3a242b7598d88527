"""Everything that this package needs of PyTorch beyond its public API.

Each private name is looked up when this module is imported. A PyTorch that lacks one fails there,
with an error that names it, and not later with a wrong result or a hang. Names that warm calls use
are bound directly, so that they add no Python frame.
"""

import contextlib
import functools
import importlib.util
import inspect
import operator
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch

MIN_VERSION = "2.9.1"
MAX_CHECKED_VERSION = "2.14"  # Later ones are taken too, if they pass the checks below.

_C10D = "torch.distributed.distributed_c10d"
_MAX_FRAMES = 8  # From a probe up to the function of PyTorch's that it looks for.

Class = TypeVar("Class", bound=type)


# The checks.


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _require_version() -> None:
    if _numbers(torch.__version__) < _numbers(MIN_VERSION):
        raise ImportError(
            f"allreduce.torch needs PyTorch {MIN_VERSION} or later, but {torch.__version__} is "
            f"installed; run: pip install 'torch>={MIN_VERSION}'"
        )


def _unsupported(missing: str) -> str:
    return (
        f"allreduce.torch cannot work with PyTorch {torch.__version__}, which lacks {missing}. "
        f"Upgrade allreduce, or install a PyTorch from {MIN_VERSION} to {MAX_CHECKED_VERSION}: "
        f"pip install 'torch=={MAX_CHECKED_VERSION}.*'"
    )


def _require(path: str) -> Any:
    """Return the object at "module:attribute.attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise ImportError(_unsupported(f"`{path.replace(':', '.')}`")) from error


def _require_members(owner: str, *names: str) -> None:
    for name in names:
        _require(f"{owner}.{name}")


def _require_function(module: str, qualified_name: str, *variables: str) -> str:
    """Check that a module defines a function with these local variables. Return its frames' name.

    It reads the module's code, so it sees through decorators and a program's patches, and does not
    import the module.
    """
    path = f"{module}.{qualified_name}"
    code = _functions_of(module).get(qualified_name)
    if code is None:
        raise ImportError(_unsupported(f"the function `{path}`"))
    for variable in variables:
        if variable not in code.co_varnames + code.co_cellvars:
            raise ImportError(_unsupported(f"the local variable `{variable}` of `{path}`"))
    return code.co_name


@functools.cache
def _functions_of(module: str) -> dict[str, CodeType]:
    def nested_in(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from nested_in(constant)

    try:
        spec: Any = importlib.util.find_spec(module)
    except ModuleNotFoundError:  # Its package is gone too.
        return {}
    codes = nested_in(spec.loader.get_code(module)) if spec else ()
    return {code.co_qualname: code for code in codes}


_require_version()  # First, since an old PyTorch lacks much of what follows.


# The creation of groups.

_c10d = _require(_C10D)
_NEW_GROUP = "_new_process_group_helper"
_require(f"{_C10D}:BackendConfig.get_device_backend_map")
_require(f"{_C10D}:_world.pg_backend_config")


class GroupRequest(NamedTuple):
    """What a program asks of a new group, beyond what PyTorch passes to its backend."""

    backend: str  # Such as "nccl", or "cpu:gloo,cuda:nccl".
    device_id: torch.device | None


CreateGroup = Callable[[GroupRequest], torch.distributed.ProcessGroup]
_NEW_GROUP_SIGNATURE = inspect.signature(_require(f"{_C10D}:{_NEW_GROUP}"))
if _missing := set(GroupRequest._fields).difference(_NEW_GROUP_SIGNATURE.parameters):
    raise ImportError(_unsupported(f"the argument `{min(_missing)}` of `{_C10D}.{_NEW_GROUP}`"))


def wrap_new_group(
    wrapper: Callable[[CreateGroup, GroupRequest], torch.distributed.ProcessGroup],
) -> None:
    """Have each new group created by `wrapper`, which is given the function that did so before."""
    helper = getattr(_c10d, _NEW_GROUP)

    @functools.wraps(helper)
    def new_group(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        given = _NEW_GROUP_SIGNATURE.bind(*arguments, **keywords).arguments
        store = None

        def create(request: GroupRequest) -> torch.distributed.ProcessGroup:
            nonlocal store
            group, store = helper(**given | request._asdict())
            return group

        group = wrapper(create, GroupRequest(given["backend"], given.get("device_id")))
        return group, store

    setattr(_c10d, _NEW_GROUP, new_group)


def backends_in(backend: str) -> dict[str, str]:
    """Return the name of the backend for each type of device."""
    return dict(_c10d.BackendConfig(backend).get_device_backend_map())


def rename_backend(group: torch.distributed.ProcessGroup, backend: str) -> None:
    """Change what `get_backend` and `get_backend_config` say of a group."""
    _c10d._world.pg_map[group] = backend, store_of(group)
    _c10d._world.pg_backend_config[group] = str(_c10d.BackendConfig(backend))


# What PyTorch has no way to tell a group in Python, which must read it from its callers' frames.

_DESTROY_GROUP = _require_function(_C10D, "destroy_process_group", "group")
_BATCH = None  # Since 2.14 PyTorch tells of a batch.
if _numbers(torch.__version__) < [2, 14]:
    _BATCH = _require_function(_C10D, "batch_isend_irecv", "p2p_op_list", "reqs")


def finish_destroying() -> None:
    """Repeat the `destroy_process_group` in progress, if there is one.

    A `shutdown` that raises would otherwise leave the groups in PyTorch's tables.
    """
    if variables := _locals_of(_DESTROY_GROUP):
        torch.distributed.destroy_process_group(variables["group"])


def unsent_batch() -> Sequence[torch.distributed.P2POp] | None:
    """Return the list of the `batch_isend_irecv` in progress, if we must batch it, or else None.

    The list is empty once one of its calls has returned a work.
    """
    variables = _BATCH and _locals_of(_BATCH)
    if not variables:
        return None
    return [] if variables["reqs"] else list(variables["p2p_op_list"])


def _locals_of(function: str) -> dict[str, Any] | None:
    """Return the local variables of a function of PyTorch's, if it is among the nearest callers."""
    frame = sys._getframe()
    for _ in range(_MAX_FRAMES):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("torch."):
            return frame.f_locals
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None


# Process groups, their stores and their backends.

AllgatherOptions = _require("torch:_C._distributed_c10d.AllgatherOptions")
BackendOptions = _require("torch:_C._distributed_c10d._DistributedBackendOptions")
default_group = _require(f"{_C10D}:_get_default_group")
group_named = _require(f"{_C10D}:_resolve_process_group")
store_of = _require(f"{_C10D}:_get_process_group_store")
rendezvous_handlers = _require("torch.distributed.rendezvous:_rendezvous_handlers")
_require(f"{_C10D}:_world.pg_map")
_require("torch.distributed:PrefixStore._underlying_non_prefix_store")
_require("torch.distributed:Work._source_rank")  # Our works override it.
_require_members(
    "torch.distributed:ProcessGroup",
    "_device_types",
    "_get_backend",
    "_register_backend",
    "_set_default_backend",
)

# The methods of groups that take one tensor for all ranks.
ALLGATHER_BASE, REDUCE_SCATTER_BASE = "_allgather_base", "_reduce_scatter_base"
_require_members("torch.distributed:ProcessGroup", ALLGATHER_BASE, REDUCE_SCATTER_BASE)

# `bootstrap/gloo.py` uses these itself, since it lies below this package.
_require_members("torch.distributed:ProcessGroupGloo._Options", "_devices", "_timeout")

if torch.distributed.is_nccl_available():
    _require_members(
        "torch.distributed:ProcessGroupNCCL",
        "Options._timeout",
        "_start_coalescing",
        "_end_coalescing",
    )

start_coalescing = operator.methodcaller("_start_coalescing")
end_coalescing = operator.methodcaller("_end_coalescing")


def premul_factor(reduce_op: torch.distributed.ReduceOp) -> float | torch.Tensor:
    """Return the factor of a `PREMUL_SUM`. Older versions tell it only to `pickle`."""
    return reduce_op.__getstate__()[1]


def is_destroyed(group: torch.distributed.ProcessGroup) -> bool:
    return group not in torch.distributed.distributed_c10d._world.pg_map


def devices_of(group: torch.distributed.ProcessGroup) -> Sequence[torch.device]:
    """Return the types of device for which a group has a backend."""
    return list(group._device_types)


def timeout_of(group: torch.distributed.ProcessGroup) -> timedelta | None:
    """Return the timeout of a group's first backend, or None if that has no options."""
    backend = group._get_backend(group._device_types[0])
    return backend.options._timeout if hasattr(backend, "options") else None


def set_timeout(options: "torch.distributed.ProcessGroupNCCL.Options", timeout: timedelta) -> None:
    options._timeout = timeout


def options_with(timeout: timedelta) -> object:
    options = torch.distributed.ProcessGroupGloo._Options()
    options._timeout = timeout
    return options


def register_backends(
    group: torch.distributed.ProcessGroup,
    gloo: "torch.distributed.ProcessGroupGloo",
    nccl: "torch.distributed.ProcessGroupNCCL | None",
) -> None:
    """Give a group the backends to which PyTorch dispatches the calls that it does not override."""
    kinds = torch.distributed.ProcessGroup.BackendType
    group._set_default_backend(kinds.GLOO)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    if nccl:
        group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)


def root_store(store: torch.distributed.PrefixStore) -> torch.distributed.Store:
    """Return the store beneath all prefixes."""
    return store._underlying_non_prefix_store


# Futures, the backward pass, and tensors.

set_unwrap_func = _require("torch.futures:Future._set_unwrap_func")
current_graph_task_id = _require("torch:_C._current_graph_task_id")  # Negative outside a backward.
call_after_backward = _require("torch.autograd:Variable._execution_engine.queue_callback")
neg_view = _require("torch:_neg_view")

if torch.backends.cuda.is_built():
    _require("torch:_C._cuda_getCurrentRawStream")  # For `arrays.py`, which lies below too.


# The current GPU and stream. `torch.accelerator` wraps these, which doubles their cost.

current_gpu = _require("torch:_C._accelerator_getDeviceIndex")
current_stream = _require("torch:_C._accelerator_getStream")
select_stream = _require("torch:_C._accelerator_setStream")  # It selects the stream's GPU too.
# Unlike the other ways to select a GPU, this creates no context there.
restore_gpu = _require("torch:_C._accelerator_maybeExchangeDevice")


# Functional collectives.

_ALL_GATHER_OUT = "torch:ops._c10d_functional.all_gather_into_tensor_out.default"
# PyTorch's own kernel. Unlike `torch.library.get_kernel`'s, this call releases the GIL, which a
# thread of Gloo's may be waiting for while it holds Gloo's queue.
all_gather_out = functools.partial(
    _require(f"{_ALL_GATHER_OUT}._op_dk"), _require("torch:DispatchKey.CompositeExplicitAutograd")
)
register_work = _require("torch:_C._distributed_c10d._register_work")  # For `wait_tensor` to find.


@functools.cache
def override_all_gather_out(kernel: Callable[..., torch.Tensor]) -> object:
    """Replace the kernel of `all_gather_into_tensor_out`. The cache keeps the library alive."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl(_require(_ALL_GATHER_OUT), kernel, device)
    return library


# The dispatcher and the profiler.

is_profiling = _require("torch:_C._autograd._profiler_enabled")
count_modes = _require("torch:_C._len_torch_dispatch_stack")
overridden_operators = _require("torch:_C._EnablePythonDispatcher")  # A context, for this thread.
_usual_operators = _require("torch:_C._DisablePythonDispatcher")
_DispatchMode = _require("torch.utils._python_dispatch:TorchDispatchMode")
_keys_of = _require("torch:_C._dispatch_keys")
_is_transforming = _require("torch:_C._are_functorch_transforms_active")
_operator_names = _require("torch:_C._dispatch_get_all_op_names")
_begin_record = _require("torch:_C._autograd._record_function_with_args_enter")
_end_record_with = _require("torch:ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction")
_enable_records = _require("torch:_C._autograd._enable_record_function")
_require_members("torch:ops.c10d.allreduce_.default", "py_impl", "_schema")


def is_intercepted(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a mode, a transform or a subclass would take an operator's call on these tensors."""
    subclassed = (each for each in tensors if type(each) is not torch.Tensor)
    return bool(count_modes() or _is_transforming()) or any(
        _keys_of(each).has(torch.DispatchKey.Python) for each in subclassed
    )


@functools.cache
def override_operators(
    kernel: Callable[
        [torch.distributed.ProcessGroup, Sequence[Any]], torch.distributed.Work | None
    ],
) -> None:
    """Offer `kernel` the group and operands of each collective within `overridden_operators`."""

    def call(op: Any, key: torch.DispatchKey, position: int, *arguments: Any) -> Any:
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
            if (position := _position_of_group(op)) is not None:
                for key in keys:
                    op.py_impl(key)(functools.partial(call, op, key, position))


def naming_group(group: torch.distributed.ProcessGroup) -> AbstractContextManager[object]:
    """Return a context in which modes and subclasses see each collective as one of this group."""

    def call(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        position = _position_of_group(op)
        named = (group.boxed() if at == position else each for at, each in enumerate(arguments))
        return op(*named, **keywords)

    return _Intercepting(call)


def _position_of_group(op: Any) -> int | None:
    names = [argument.name for argument in op._schema.arguments]
    return names.index("process_group") if "process_group" in names else None


class _Intercepting(_DispatchMode):  # type: ignore[misc, valid-type]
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


# DDP and its buckets.

_JOIN = _require("torch.distributed.algorithms.join:Join")
_require("torch.distributed.algorithms.join:Join.notify_join_context")
_require("torch.distributed:Reducer._rebuild_buckets")
_require("torch.nn.parallel:DistributedDataParallel._build_parameters_for_reducer")
_count_users = _require("torch:_C._storage_Use_Count")

# It takes a count, a dtype and a device. It returns None to leave a tensor to PyTorch.
Allocate = Callable[[int, torch.dtype, torch.device], torch.Tensor | None]
_bucket_allocators = weakref.WeakKeyDictionary[Any, Allocate]()  # By reducer.


def keep_counts_of_joiners() -> None:
    """Keep alive the work by which `join` counts the ranks that still train.

    DDP holds only its C++ half, whose `wait` alone would never return.
    """
    notify, works = _JOIN.notify_join_context, weakref.WeakKeyDictionary[Any, Any]()

    @functools.wraps(notify)
    def notify_and_keep(joinable: Any) -> torch.distributed.Work | None:
        if (work := notify(joinable)) is not None:
            works[joinable.join_process_group] = work
        return work

    _JOIN.notify_join_context = staticmethod(notify_and_keep)


def has_no_tensor(storage: torch.UntypedStorage) -> bool:
    return bool(_count_users(storage._cdata) == 1)


def bucketed_parameters(model: torch.nn.parallel.DistributedDataParallel) -> list[torch.Tensor]:
    parameters, are_sparse = model._build_parameters_for_reducer()
    return [each for each, is_sparse in zip(parameters, are_sparse, strict=True) if not is_sparse]


def will_rebuild_buckets(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP has yet to allocate its buckets anew, as it does after the first step."""
    rebuilds = model.static_graph or not model.find_unused_parameters
    return bool(rebuilds and not model._has_rebuilt_buckets)


def rebuild_buckets_with(
    model: torch.nn.parallel.DistributedDataParallel, allocate: Allocate
) -> None:
    _wrap_rebuild_buckets()
    _bucket_allocators[model.reducer] = allocate


@functools.cache
def _wrap_rebuild_buckets() -> None:
    rebuild = torch.distributed.Reducer._rebuild_buckets

    def rebuild_buckets(reducer: Any) -> bool:
        if (allocate := _bucket_allocators.get(reducer)) is None:
            return bool(rebuild(reducer))

        def call(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
            tensor = None
            if op is torch.ops.aten.empty.memory_format and len(arguments[0]) == 1:
                tensor = allocate(arguments[0][0], keywords.get("dtype"), keywords.get("device"))
            return op(*arguments, **keywords) if tensor is None else tensor

        with _Intercepting(call):
            has_rebuilt = bool(rebuild(reducer))
        if has_rebuilt:
            del _bucket_allocators[reducer]
        return has_rebuilt

    torch.distributed.Reducer._rebuild_buckets = rebuild_buckets


# The compiler.

_EVAL_FRAME = "torch:_C._dynamo.eval_frame"
_SKIP = _require(f"{_EVAL_FRAME}._FrameAction.SKIP")
_NEVER_TRACE = _require(f"{_EVAL_FRAME}._FrameExecStrategy")(_SKIP, _SKIP)
_set_strategy = _require(f"{_EVAL_FRAME}.set_code_exec_strategy")


def untraced(kind: Class) -> Class:
    """Keep `torch.compile` out of a class's methods and all that they call, as if they were C++.

    Unlike `torch.compiler.disable`, this costs a call nothing, and does not load the compiler.
    """
    for member in vars(kind).values():
        if code := getattr(member, "__code__", None):
            _set_strategy(code, _NEVER_TRACE)
    return kind


_functions_of.cache_clear()
