"""The arrays that a new member takes from an old one, and what else members must have alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from allreduce import arrays
from allreduce.arrays import Array
from allreduce.backends.call import CollectiveCall
from allreduce.comm import operands
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import Options
from allreduce.devices import discovery, layout


def checked_state(given: Any) -> list[Array]:
    if isinstance(given, Mapping):
        raise TypeError("state must be a list of arrays, not a mapping; pass its `values()`")
    state = list(operands.listed([] if given is None else given, "state"))
    for index, array in enumerate(state):
        if not arrays.has_library(type(array)):
            raise TypeError(
                f"state[{index}] must be a NumPy, CuPy or PyTorch array, which can be filled in "
                f"place, not {type(array).__name__}; keep a number as `numpy.array(0)`"
            )
        try:
            _describe(array)
        except (TypeError, ValueError) as error:
            raise type(error)(f"state[{index}]: {error}") from None
    return state


def with_device_of(state: Sequence[Array], options: Options) -> Options:
    """Return options whose device is the state's GPU, if it is on one."""
    gpus = sorted({gpu for _, gpu in map(arrays.locate, state) if gpu is not None})
    if gpus[1:]:
        raise ValueError(f"state must be on one GPU, but is on GPUs {gpus[0]} and {gpus[1]}")
    if gpus and options.device not in (None, gpus[0]):
        raise ValueError(f"state is on GPU {gpus[0]}, but device is {options.device!r}")
    return dataclasses.replace(options, device=gpus[0]) if gpus else options


def form_of(state: Sequence[Array], options: Options) -> list[str]:
    """Return all in which members must be alike, in words."""
    on_cpu = (
        options.device == "cpu" or not discovery.visible_gpus() or discovery.missing_gpu_package()
    )
    return [
        f"build {layout.build_id()} of allreduce",
        "no GPU" if on_cpu else "a GPU",
        *(f"{name}={getattr(options, name)!r}" for name in ("path", "transport", "reproducible")),
        f"a state of length {len(state)}",
        *(f"{_describe(array)} as state[{index}]" for index, array in enumerate(state)),
    ]


def hand_over(comm: Communicator, state: Sequence[Array], newcomers: Sequence[int]) -> None:
    """Collective. Fill the state of these ranks from that of rank 0, which is no newcomer.

    A broadcast would write the other members' arrays too, and a fault in it spoil them.
    """
    if newcomers and comm.gpu:
        comm.gpu.synchronize()  # The program's last update may be on any stream.
    call = CollectiveCall("scatter", is_bookkeeping=True).key
    for newcomer in newcomers:
        counts = [int(rank == newcomer) for rank in range(comm.size)]
        for array in state:
            entry = array[None]
            out = entry[: counts[comm.rank]]
            given = (out, entry) if comm.rank == 0 else (out, None)
            comm.call(comm.collective, call, given, None, (counts,))


def _describe(array: Array) -> str:
    _, meta = arrays.library_of(array).inspect(array)
    info = arrays.describe(meta, only_moves=True)
    device = "CPU" if info.gpu is None else "GPU"
    return f"{info.opaque or info.dtype}{list(array.shape)} on the {device}"
