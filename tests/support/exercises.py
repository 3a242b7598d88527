"""Calls of any collective, described as data, that make their own inputs and check their results.

The arrays have no guards: each ends where its allocation does, so that memcheck sees an overrun.
"""

import types
from typing import NamedTuple
from unittest import mock

import numpy as np

from allreduce import LocalPipeline, testing
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator
from allreduce.comm.operands import without_absent
from support import kernels, pinned, reference, wires
from support.ranks import assign, download, force_direction, upload
from support.seeds import next_seed

ROOT = 1
# How far into its allocation an array begins, and its stride, in elements.
_LAYOUTS = {"dense": (0, 1), "symmetric": (0, 1), "misaligned": (1, 1), "strided": (0, 2)}


class Exercise(NamedTuple):
    """One call: its collective, path and size, and how its arrays lie in memory."""

    collective: str
    path: str
    count: int
    dtype: str = "float32"
    memory: str = "dense"
    wire: str | None = None
    has_counts: bool = False  # For allgather and reduce_scatter. They are equal all the same.

    def inputs(self, ranks):
        """Each rank's arrays, fresh. Their sums are exact in every dtype, and so in any order."""
        generator = np.random.default_rng(next_seed())
        counts = {
            "allreduce_many": [self.count, 1, self.count + 2],
            "allgather": [self.count, ranks * self.count],
            "reduce_scatter": [ranks * self.count, self.count],
            "gather": [self.count, ranks * self.count],
            "scatter": [ranks * self.count, self.count],
            "alltoall": [ranks * self.count] * 2,
        }.get(self.collective, [self.count])
        dtype = reference.numpy_dtype(self.dtype)
        return [
            [generator.integers(256 // ranks, size=count).astype(dtype) for count in counts]
            for _ in range(ranks)
        ]

    def results(self, inputs, rank):
        firsts, own = [arrays[0] for arrays in inputs], inputs[rank][0]
        match self.collective:
            case "broadcast":
                return [firsts[ROOT]]
            case "reduce":
                return [self._sum(firsts) if rank == ROOT else own]
            case "gather":
                return [own, np.concatenate(firsts) if rank == ROOT else inputs[rank][1]]
            case "scatter":
                return [own, np.split(firsts[ROOT], len(inputs))[rank]]
            case "alltoall":
                return [own, np.concatenate([np.split(x, len(inputs))[rank] for x in firsts])]
            case "allgather":
                return [own, np.concatenate(firsts)]
            case "reduce_scatter":
                return [own, np.split(self._sum(firsts), len(inputs))[rank]]
        return [self._sum(across_ranks) for across_ranks in zip(*inputs, strict=True)]

    def _sum(self, arrays):
        if self.wire:
            return wires.reduce(self.wire, arrays)
        return reference.reduce_in_order(arrays, "sum")


class _Operand:
    """One array of a call, within its allocation."""

    def __init__(self, device, values, memory, allocation=None):
        first, stride = _LAYOUTS[memory]
        self._elements = slice(first, None, stride)
        padded = np.zeros(max(0, first + (values.size - 1) * stride + 1), values.dtype)
        padded[self._elements] = values
        if allocation is None:
            allocation = upload(types.SimpleNamespace(device=device), padded)
        else:
            assign(allocation, padded)
        self._allocation = allocation
        self.array = allocation[self._elements]

    def holds(self, expected):
        return reference.same_bits(download(self._allocation)[self._elements], expected).all()


def comes_out_right(pipe, exercise):
    """Make the call, on a `Pipeline` or a `LocalPipeline`."""
    is_local = isinstance(pipe, LocalPipeline)
    devices = dict(enumerate(pipe.devices)) if is_local else {pipe.rank: pipe.device}
    inputs = exercise.inputs(pipe.size)
    operands = {rank: [] for rank in devices}
    for index, values in enumerate(inputs[0]):
        allocations = [None] * len(devices)
        if exercise.memory == "symmetric":
            made = pipe.empty(values.size, exercise.dtype)
            allocations = made if is_local else [made]
        for (rank, device), allocation in zip(devices.items(), allocations, strict=True):
            operands[rank].append(
                _Operand(device, inputs[rank][index], exercise.memory, allocation)
            )
    by_rank = [_arguments(exercise, each) for each in operands.values()]
    arguments = zip(*by_rank, strict=True) if is_local else by_rank[0]
    counts = {"counts": [exercise.count] * pipe.size} if exercise.has_counts else {}
    getattr(pipe, exercise.collective)(*arguments, **_keywords(exercise), **counts)
    pipe.synchronize()
    return all(
        operand.holds(expected)
        for rank in devices
        for operand, expected in zip(operands[rank], exercise.results(inputs, rank), strict=True)
    )


def compile_ahead(local_pipe, exercises):
    """Compile on all cores what the calls would compile one kernel at a time."""
    comm = Communicator.all_of(local_pipe)[0]
    with mock.patch.object(comm.gpu, "load", return_value=0) as load:
        for exercise in exercises:
            _plan(comm, exercise)
    comm.planner.cache.clear()  # Those plans have no kernels.
    specs = {call.args[0] for call in load.call_args_list}
    kernels.compile_all(specs, comm.gpu.architecture)


def _plan(comm, exercise):
    operands = [
        _Operand(comm.device, each, exercise.memory) for each in exercise.inputs(comm.size)[0]
    ]
    if exercise.collective.endswith("scatter"):
        operands.reverse()  # The planner takes the part first.
    call = CollectiveCall(exercise.collective + "v" * exercise.has_counts, **_keywords(exercise))
    comm.planner.bind(
        call, without_absent(call, [operand.array for operand in operands], comm.rank)
    )


def _arguments(exercise, operands):
    arrays = [operand.array for operand in operands]
    return [arrays] if exercise.collective == "allreduce_many" else arrays


def _keywords(exercise):
    keywords = {"path": exercise.path}
    if exercise.wire:
        keywords["wire"] = exercise.wire
    if exercise.collective in ("broadcast", "reduce", "gather", "scatter"):
        keywords["root"] = ROOT
    return keywords


# Sizes for the LL and the Simple protocol, on both transports. Each ends in a short pack.
SMALL, LARGE = 1_001, 600_001
LARGE_AND_WHOLE = 600_004  # It ends in a whole one.

ON_BOTH_TRANSPORTS = [
    Exercise("allreduce", "oneshot", SMALL),
    Exercise("allreduce", "oneshot", LARGE),
    Exercise("allreduce", "twoshot", SMALL, "float16", "strided"),
    Exercise("allreduce", "twoshot", LARGE),
    Exercise("allreduce", "ring", LARGE, "bfloat16"),
    Exercise("broadcast", "oneshot", SMALL, "uint8"),
    Exercise("allgather", "oneshot", LARGE),
    Exercise("reduce_scatter", "oneshot", SMALL, memory="strided"),
    Exercise("reduce", "oneshot", SMALL),
    Exercise("alltoall", "oneshot", SMALL),
    Exercise("alltoall", "oneshot", LARGE),
]
PUSHED_OR_PULLED = [
    Exercise("allreduce", "twoshot", LARGE),
    Exercise("allreduce", "twoshot", LARGE, memory="symmetric"),
    *(
        Exercise(collective, "oneshot", LARGE_AND_WHOLE, memory=memory)
        for collective in ("broadcast", "allgather", "reduce_scatter")
        for memory in ("dense", "symmetric")
    ),
]
EXERCISES = {
    "gpu": [
        *ON_BOTH_TRANSPORTS,
        Exercise("allreduce", "oneshot", 0),
        Exercise("allgather", "oneshot", SMALL - 1),
        Exercise("broadcast", "ring", LARGE, memory="symmetric"),
        Exercise("allreduce", "ring", SMALL, memory="misaligned"),
        Exercise("allreduce", "oneshot", SMALL, wire="bf16"),
        Exercise("allreduce", "twoshot", SMALL, wire="q8_0"),
        Exercise("allreduce", "twoshot", LARGE, wire="q4"),
        Exercise("allreduce_many", "twoshot", SMALL),
        Exercise("broadcast", "ring", LARGE),
        Exercise("allgather", "ring", SMALL),
        Exercise("reduce_scatter", "ring", SMALL, "float16"),
        Exercise("reduce", "twoshot", LARGE),
        Exercise("reduce", "ring", SMALL, "float16"),
        Exercise("gather", "oneshot", LARGE_AND_WHOLE),
        Exercise("scatter", "oneshot", SMALL, memory="strided"),
        Exercise("allgather", "oneshot", SMALL, has_counts=True),
        Exercise("reduce_scatter", "oneshot", SMALL, has_counts=True),
        Exercise("alltoall", "mpi", SMALL),
        Exercise("allreduce", "mpi", LARGE),
        Exercise("allreduce", "mpi", SMALL, memory="strided", wire="q8_0"),
        Exercise("broadcast", "mpi", SMALL, memory="misaligned"),
        Exercise("allgather", "mpi", SMALL),
        Exercise("reduce_scatter", "mpi", SMALL),
    ],
    "gpu-push": PUSHED_OR_PULLED,
    "gpu-pull": PUSHED_OR_PULLED,
    "gpu-mapped": ON_BOTH_TRANSPORTS,
    "gpu-engines": [Exercise("allreduce", path, LARGE) for path in ("twoshot", "ring")],
}


def fill_the_kernel_cache(ranks):
    for kind, exercises in EXERCISES.items():
        transport = "pinned" if kind in pinned.KINDS else "auto"
        with LocalPipeline(testing.devices(ranks), transport=transport) as pipe:
            pinned.force_copy_engines(Communicator.all_of(pipe)[0].planner, kind == "gpu-engines")
            force_direction(pipe, kind)
            compile_ahead(pipe, exercises)
