"""Turns a call into plans, the first time that it is made. Later calls only look them up."""

import contextlib
import dataclasses
import functools
import logging
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from allreduce import arrays
from allreduce._native import Exchange
from allreduce.arrays import Array, ArrayInfo, Library, PlainMeta, TensorMeta
from allreduce.backends import rmsnorm
from allreduce.backends.base import Resources
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.backends.nccl import nccl_arithmetic
from allreduce.backends.plan import Plan
from allreduce.backends.select import BACKENDS, Tuning, backend_for, choose_path
from allreduce.comm import foreign, operands
from allreduce.comm.counts import ExchangeLayout, GivenCounts, cut, exchange_layout
from allreduce.comm.executor import PreparedCall
from allreduce.comm.options import Options, for_cpu
from allreduce.devices.layout import GPU_PACK_BYTES
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.errors import SetupError, in_one_line
from allreduce.fault.signatures import in_words

logger = logging.getLogger("allreduce")

_MAX_PLANS = 1024
_MAX_PLANNED_ARRAYS = 1 << 15  # In all the plans. Each takes about 1.6 kB.

# For each array, a `TensorMeta` or a plain tuple of its first fields; or else an `ArrayInfo`.
Metas = tuple[tuple[Any, ...] | ArrayInfo, ...]

_all_but_alignment = operator.itemgetter(slice(TensorMeta._fields.index("misalignment")))


class Binding(NamedTuple):
    """A call's plans, and what they are to run on."""

    prepared: PreparedCall
    addresses: Sequence[int]
    library: Library
    arrays: Sequence[ArrayInfo]  # Those of an exchange's plans have no length.
    exchange: Exchange | None


class Planner:
    """Checks a rank's calls, chooses their paths, has backends plan them, and caches the result."""

    def __init__(self, resources: Resources, options: Options, tuning: Tuning) -> None:
        self.tuning = tuning
        # Warm calls refer to these weakly, so a plan that leaves here is not run again.
        self.cache: dict[tuple[CollectiveCall, Metas], PreparedCall] = {}
        self.backends = {backend: backend(resources) for backend in BACKENDS}
        self._resources, self.options = resources, options
        self._rank = resources.bootstrap.rank

    def bind(
        self, call: CollectiveCall, given: Sequence[Array], counts: GivenCounts = ()
    ) -> Binding:
        """Check a call on some arrays, and return its plans with their arguments."""
        row, library = call.row, arrays.library_of(given[0])
        is_one_type = len(given) == 1 or len(set(map(type, given))) == 1
        inspect = library.inspect if is_one_type else _inspect
        if row.is_list:
            found = map(inspect, given)
        else:
            found = map(inspect, given, row.written[self._rank == call.root])
        # Python 3.11 leaks a call's keywords if its `*` meets an error, so the list comes first.
        addresses, metas = zip(*list(found), strict=True)
        assert len(metas) == len(given), "the collective takes fewer arrays"
        if row.is_exchange:
            described, exchange = self._cut(call, metas, counts)
            prepared = self.prepare(call, tuple(map(_of_any_length, described)))
        else:
            prepared = self.prepare(call, _key_of(metas, row.is_list))
            described, exchange = prepared.arrays, None
        if exchange or (len(metas) > 1 and addresses != prepared.checked_addresses):
            if prepared.gpu is not None:
                libraries = {library} if is_one_type else set(map(arrays.library_of, given))
                if {arrays.CUPY, arrays.PYTORCH} <= libraries:
                    raise TypeError("CuPy and PyTorch arrays have different streams; pass one kind")
                for each in libraries:
                    arrays.require_aligned(each, described, addresses)
            operands.require_apart(call, described, addresses, self._own_start(described, exchange))
            prepared.checked_addresses = addresses
        return Binding(prepared, addresses, library, described, exchange)

    def prepare(self, call: CollectiveCall, metas: Metas) -> PreparedCall:
        """Return the plans of a call on arrays like these, from the cache if they are there."""
        try:
            return self.cache[call, metas]
        except (KeyError, TypeError):  # Also for an op or path that cannot be hashed.
            pass
        prepared = self._prepare(call, metas)
        if prepared.is_provisional:
            return prepared
        planned = len(metas) + sum(len(each.arrays) for each in list(self.cache.values()))
        while self.cache and (len(self.cache) >= _MAX_PLANS or planned > _MAX_PLANNED_ARRAYS):
            planned -= len(self.cache.pop(next(iter(self.cache))).arrays)
        self.cache[call, metas] = prepared
        return prepared

    def load_kernels(self, call: CollectiveCall, metas: Metas) -> None:
        """Plan a call only for its kernels, and keep no plan. Threads may do this at once."""
        self._prepare(call, metas)

    def explain(self, call: CollectiveCall, x: Array) -> Choice:
        call = call._replace(op=operands.op_name(call.op))
        x = foreign.readable(x, self._resources.gpu)
        array = arrays.describe(arrays.library_of(x).inspect(x, False)[1], False)
        operands.require_valid(call, [array])
        return self._with_choice(call, (array,)).choice

    def retune(self, tuning: Tuning) -> None:
        """Choose by another table from now on. All ranks must, between the same two calls."""
        self.tuning = tuning
        self.cache.clear()

    def give_up_nccl(self, error: SetupError) -> None:
        """Have `auto` choose as on a machine without NCCL. All ranks do so in the same call."""
        resources, problem = self._resources, in_one_line(error)
        if resources.topology.nccl_problem is None:
            resources.topology = dataclasses.replace(resources.topology, nccl_problem=problem)
            if self._rank == 0:
                logger.warning("%s; falling back", problem)

    def require_device(self, gpu: int | None) -> None:
        """Check that this pipeline takes arrays on a GPU, or with None on the CPU."""
        own = self._resources.gpu
        if gpu is not None and (own is None or own.index != gpu):
            device = f"GPU {own.index}" if own else "the CPU"
            raise ValueError(
                f"the array is on GPU {gpu}, but the pipeline is on {device}; "
                "create arrays on `pipe.device`"
            )

    def _prepare(self, given: CollectiveCall, metas: Metas) -> PreparedCall:
        call, described = self._checked(given, metas)
        batches = _batches(call, described)
        launches = [self._with_choice(call, tuple(described[i] for i in each)) for each in batches]
        if call.row.is_list:
            digest = _digest(described, launches)
            launches = [launch._replace(list_digest=digest) for launch in launches]
        # NCCL's launches come first, so that no array has been touched if it cannot connect.
        ordered = sorted(zip(launches, batches, strict=True), key=lambda x: not _may_connect(x[0]))
        with self._own_shortage():
            plans = [
                plan for launch, batch in ordered for plan in self._plan(launch, batch, len(metas))
            ]
        is_written = [call.row.writes(i, self._rank == call.root) for i in range(len(described))]
        label, layout = in_words(launches[0].header()), None
        if call.row.is_exchange:
            layout = self._exchange_layout(launches[0])
        prepared = PreparedCall(plans, described, is_written, label, layout)
        if launches[0].path == "auto" and not all(
            each.is_connected for each in prepared.connections
        ):
            prepared.replan_without_nccl = functools.partial(self._replan, given, metas)
        return prepared

    def _checked(
        self, call: CollectiveCall, metas: Metas
    ) -> tuple[CollectiveCall, list[ArrayInfo]]:
        """Return the call with its norm's columns, and its arrays in the package's own terms."""
        is_root = self._rank == call.root
        described = [
            meta
            if isinstance(meta, ArrayInfo)
            else arrays.describe(
                TensorMeta(*meta), call.row.writes(index, is_root), not call.row.reduces
            )
            for index, meta in enumerate(metas)
        ]
        operands.require_valid(call, described)
        shapes = (TensorMeta(*meta).shape for meta in metas if isinstance(meta, tuple))
        if call.has_feedback:
            operands.require_feedback(call, described, list(shapes))
        if call.row.has_norm:
            call = call._replace(norm_columns=operands.norm_columns(call, described, list(shapes)))
        return call, described

    def _cut(
        self, call: CollectiveCall, metas: Sequence[PlainMeta], counts: GivenCounts
    ) -> tuple[Sequence[ArrayInfo], Exchange]:
        """Return an exchange's arrays in the package's own terms, and their segments."""
        call = call._replace(arrays=tuple(self._checked(call, tuple(metas))[1]))
        given = [TensorMeta(*meta) for meta in metas]
        shapes, itemsize = [each.shape for each in given], given[0].dtype.itemsize
        return call.arrays, cut(call, self._exchange_layout(call), shapes, itemsize, counts)

    def _exchange_layout(self, call: CollectiveCall) -> ExchangeLayout:
        return exchange_layout(call, self._rank, self._resources.topology.size)

    def _own_start(self, described: Sequence[ArrayInfo], exchange: Exchange | None) -> int:
        """Return the element of a whole at which this rank's part begins."""
        if exchange is None:
            return self._rank * described[0].count
        start = max(exchange.sent_starts[self._rank], exchange.received_starts[self._rank])
        return start // described[0].itemsize

    def _with_choice(self, call: CollectiveCall, batch: tuple[ArrayInfo, ...]) -> CollectiveCall:
        """Fill in a call for one launch: its arrays, the pipeline's options, and its path."""
        options, topology = self.options, self._resources.topology
        call = call._replace(arrays=batch)
        path = call.path or (options.path if call.on_gpu else options.cpu_path)
        transport = options.transport if call.on_gpu else options.cpu_transport
        if path == "hierarchical" and not (call.path or call.row.has_two_levels):
            path = "auto"  # As a pipeline's, that path is for the collectives that have two levels.
        if call.is_bookkeeping:
            path, transport = for_cpu(path), for_cpu(transport)
        call = call._replace(
            part_count=call.row.part_count([array.count for array in call.sent], topology.size),
            path=path,
            transport=transport,
            reproducible=options.reproducible,
            wants_copy_engines=options.copy_engines,
            wants_pull=options.pull,
        )
        self.require_device(batch[0].gpu)
        return call._replace(choice=choose_path(call, topology, self.tuning))

    def _plan(self, call: CollectiveCall, batch: list[int], total: int) -> Iterator[Plan]:
        """Yield the plans of one launch, whose arrays are this batch of the call's `total`."""
        if logger.isEnabledFor(logging.DEBUG):
            what, way = in_words(call.header()), call.choice.in_words()
            logger.debug("rank %d: %s; it takes %s", self._rank, what, way)
        plan = self.backends[backend_for(call, self._resources.topology)].plan(call)
        takes_all = plan.has_epilogue or call.has_feedback
        taken = plan.operands or range(len(batch if takes_all else call.sent))
        indices = [batch[index] for index in taken]
        yield dataclasses.replace(plan, operands=None if indices == [*range(total)] else indices)
        if call.row.has_norm and call.part_count and not plan.has_epilogue:
            yield rmsnorm.plan_epilogue(call, self._resources)

    def _replan(self, call: CollectiveCall, metas: Metas, error: SetupError) -> PreparedCall:
        self.give_up_nccl(error)
        return self.prepare(call, metas)

    @contextlib.contextmanager
    def _own_shortage(self) -> Iterator[None]:
        """Name this rank in a SetupError: a want of memory, or of a compiler, is its own."""
        try:
            yield
        except SetupError as error:
            raise SetupError(str(error), [self._rank]) from None


def _inspect(array: Array, writes: bool = True) -> tuple[int, PlainMeta]:
    return arrays.library_of(array).inspect(array, writes)


def _may_connect(call: CollectiveCall) -> bool:
    return call.choice.path in ("nccl", "hierarchical")


def _batches(call: CollectiveCall, described: Sequence[ArrayInfo]) -> list[list[int]]:
    """Return the indices of each launch's arrays. All ranks cut a list alike."""
    if not call.row.is_list:
        return [list(range(len(described)))]
    by_dtype: dict[str, list[int]] = {}
    for index, array in enumerate(described):
        by_dtype.setdefault(array.dtype, []).append(index)
    return [
        indices[start : start + MAX_LISTED_ARRAYS]
        for indices in by_dtype.values()
        for start in range(0, len(indices), MAX_LISTED_ARRAYS)
    ]


def _digest(described: Sequence[ArrayInfo], launches: Sequence[CollectiveCall]) -> int:
    """Return a checksum of all that ranks must agree on in a list."""
    sizes = [(array.dtype, array.count) for array in described]
    algorithms = [
        (
            call.wire_format.name,
            call.choice.path,
            call.choice.copy_engines,
            call.choice.pulls,
            call.choice.path == "nccl" and nccl_arithmetic(call),
        )
        for call in launches
    ]
    return zlib.crc32(repr((sizes, algorithms)).encode())


def _of_any_length(array: ArrayInfo) -> ArrayInfo:
    """Leave out all that an exchange's counts may change. No kernel reads the slowest extent."""
    *faster, (_, stride) = array.axes
    return dataclasses.replace(array, count=0, axes=(*faster, (0, stride)), misalignment=0)


def _key_of(metas: Sequence[PlainMeta], is_list: bool) -> Metas:
    """Keep of the arrays' alignments only what their plans may depend on."""
    if len(metas) == 1:
        return tuple(metas)
    if is_list:  # Its kernels look at the addresses as they run, so one plan serves any mix.
        return tuple(map(_all_but_alignment, metas))
    # Only whether all have the alignment of the quicker kernels. If not, half of it stands for any.
    is_off = any(meta[-1] % GPU_PACK_BYTES for meta in metas)
    return tuple((*meta[:-1], GPU_PACK_BYTES // 2 if is_off else 0) for meta in metas)
