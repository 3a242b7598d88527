"""Chooses a call's path: a pure function of call and topology, so all ranks choose alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from allreduce.arrays import ArrayInfo
from allreduce.backends.base import Backend
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.backends.copy_engine import COPY_ENGINE_BYTES, CopyEngineBackend
from allreduce.backends.exchange import ExchangeBackend
from allreduce.backends.hierarchical import HierarchicalBackend
from allreduce.backends.kernels import KernelBackend
from allreduce.backends.mpi import MpiBackend
from allreduce.backends.nccl import NcclBackend, nccl_arithmetic
from allreduce.backends.solo import SoloBackend
from allreduce.bootstrap.topology import Topology
from allreduce.dtypes import DTYPES
from allreduce.errors import SetupError, name_ranks
from allreduce.transport.base import Transport
from allreduce.transport.table import TRANSPORTS

BACKENDS: Sequence[type[Backend]] = (
    SoloBackend,
    HierarchicalBackend,
    KernelBackend,
    ExchangeBackend,
    CopyEngineBackend,
    NcclBackend,
    MpiBackend,
)
OUR_PATHS = ("oneshot", "twoshot", "ring")
PATHS = ("auto", *OUR_PATHS, "hierarchical", "nccl", "mpi")

# Above this, NCCL is trusted to drive the links between GPUs better: ours are not measured there.
NCCL_FLOAT32_BYTES = 4 << 20
# Above this, writes between all pairs of GPUs overload PCIe's host bridges. A ring's do not.
PCIE_MESH_BYTES = 512 << 10
# Two ranks send as much for an allreduce in one shot as in two.
PAIR_ONESHOT_BYTES = 2 << 20
# A one-shot reduce sends no more than a two-shot one, so it stays quicker for this much longer.
REDUCE_ONESHOT_FACTOR = 6
# A chain gives the root of a reduce less to do, which repays its hops in a call this large.
REDUCE_RING_BYTES, REDUCE_RING_RANKS = 32 << 20, 5
# A gateway sends a message to every other group. Beyond this many, NCCL's trees send far fewer.
MAX_GROUPS_FOR_GPUS = 16


class Algorithm(NamedTuple):
    """A path, and what moves its bytes. A tuning table ranks these."""

    path: str
    copy_engines: bool = False
    pulls: bool = False


class Band(NamedTuple):
    """The sizes from one crossover to the next."""

    from_bytes: int
    ranking: tuple[Algorithm, ...]  # The quickest first: a call may not be allowed to take it.


# What was measured: bands by rising size, for each transport and for two dtypes.
# "bfloat16" stands for those that ring and nccl widen, and "float32" for all others.
Tuning = Mapping[tuple[str, str], Sequence[Band]]


def choose_path(call: CollectiveCall, topology: Topology, tuning: Tuning | None = None) -> Choice:
    """Return the fastest path that keeps the call's promises, and the reason."""
    if call.on_gpu and (lacking := topology.ranks_without_gpu):
        raise SetupError(f"the array is on a GPU, but {name_ranks(lacking)} has none", lacking)
    if call.path == "nccl":
        if not call.on_gpu:
            raise ValueError("path 'nccl' takes GPU arrays only; use 'mpi' or 'auto' on the CPU")
        if topology.nccl_problem:
            raise SetupError(f"path 'nccl' cannot run: {topology.nccl_problem}")
    if call.path in ("nccl", "mpi"):
        return Choice(call.path, None, "it was asked for", uses_host=call.path == "mpi")
    if call.path == "hierarchical":
        if not call.row.has_two_levels:
            raise ValueError(f"{call.collective} cannot take path 'hierarchical'; use 'auto'")
        if len(topology.groups(call.on_gpu)) > 1:
            return _choose_in_groups(call, topology, "it was asked for")

    transport, obstacles = _choose_transport(call, topology)
    if transport is None:
        return _choose_without_transport(call, topology, tuning or {}, ", and ".join(obstacles))
    require_order(call.path, call.keeps_rank_order)
    ranking = _tuned_ranking(call, transport, tuning or {})
    tuned = next((each for each in ranking if _is_allowed(each.path, call, topology)), None)
    pulls = _pulls(call, topology, transport, ranking)
    if call.path and call.path != "auto":
        path, reason = call.path, "it was asked for"
    elif tuned and call.row.is_allreduce:
        path, reason = tuned.path, "the tuning table found it quickest"
    else:
        path, reason = _choose_by_size(call, topology, transport, pulls)
    if obstacles:
        reason += f"; through {transport.name} memory, since {obstacles[0]}"
    if path == "hierarchical":
        is_one_group = len(topology.groups(call.on_gpu)) == 1
        alone = Choice(path, transport.name, f"{reason}, and all ranks are one group", pulls=pulls)
        return alone if is_one_group else _choose_in_groups(call, topology, reason)
    if path not in OUR_PATHS:
        return Choice(path, None, reason, uses_host=path == "mpi")
    is_wanted = call.wants_copy_engines and call.wire_bytes >= COPY_ENGINE_BYTES
    by_engines = Choice(
        path, transport.name, reason, is_wanted or bool(tuned and tuned.copy_engines)
    )
    has_engines = CopyEngineBackend.supports(call._replace(choice=by_engines), topology)
    return by_engines if has_engines else Choice(path, transport.name, reason, pulls=pulls)


def choose_for_small_call(
    on_gpu: bool, path: str, transport: str, topology: Topology, tuning: Tuning | None = None
) -> Choice:
    """Return the way of the smallest allreduce, which shows whether the options can be met."""
    return choose_path(_small_call(on_gpu, path, transport), topology, tuning)


def tuned_transport(on_gpu: bool, topology: Topology) -> str | None:
    """Return the transport under which a device's tuning table stands, if any of ours works."""
    call = _small_call(on_gpu, "auto", "auto")
    transport = _choose_transport(call, topology)[0]
    if transport is None and _may_take_groups(call, topology):
        transport = _choose_transport(call, topology, in_groups=True)[0]
    return transport.name if transport else None


def backend_for(call: CollectiveCall, topology: Topology) -> type[Backend]:
    """Return the first backend that supports a call whose path has been chosen."""
    for backend in BACKENDS:
        if backend.supports(call, topology):
            return backend
    raise ValueError(f"{call.collective} cannot take path '{call.choice.path}'")


def require_order(path: str | None, reproducible: bool) -> None:
    """Refuse a path that cannot add in rank order, if that is required."""
    if reproducible and path == "ring":
        raise ValueError("path 'ring' adds in ring order, which reproducible=True forbids")


def _small_call(on_gpu: bool, path: str, transport: str) -> CollectiveCall:
    empty = ArrayInfo(0 if on_gpu else None, "float32", 0, ((0, 4),), 0)
    return CollectiveCall("allreduce", path=path, arrays=(empty,), transport=transport)


def _choose_transport(
    call: CollectiveCall, topology: Topology, in_groups: bool = False
) -> tuple[Transport | None, list[str]]:
    """Return the first transport that works, if any does, and why those before it do not."""
    candidates = [
        transport
        for name, transport in TRANSPORTS.items()
        if transport.on_gpu == call.on_gpu and call.transport in ("auto", name)
    ]
    if not candidates:
        device = "GPU" if call.on_gpu else "CPU"
        raise ValueError(f"transport '{call.transport}' cannot carry an array on the {device}")
    obstacles: list[str] = []
    for transport in candidates:
        obstacle = (
            transport.obstacle_in_groups(topology) if in_groups else transport.obstacle(topology)
        )
        if obstacle is None:
            return transport, obstacles
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return None, obstacles


def _choose_without_transport(
    call: CollectiveCall, topology: Topology, tuning: Tuning, obstacle: str
) -> Choice:
    """Choose among two levels and the libraries, since no kernel of ours reaches all ranks."""
    if call.path != "auto":
        raise SetupError(f"path '{call.path}' cannot run: {obstacle}")
    if _may_take_groups(call, topology):
        in_groups = _choose_in_groups(call, topology, obstacle)
        ranking = _tuned_ranking(call, TRANSPORTS[in_groups.transport or ""], tuning)
        paths = (each.path for each in ranking if each.path not in OUR_PATHS)
        tuned = next((path for path in paths if _is_allowed(path, call, topology)), None)
        # Only two levels keep a lossy wire to the slow hop, and no table has timed one.
        if tuned and call.row.is_allreduce and call.is_exact:
            reason = "the tuning table found it quickest"
            library = Choice(tuned, None, reason, uses_host=tuned == "mpi")
            return replace(in_groups, reason=reason) if tuned == "hierarchical" else library
        is_large_job = len(topology.groups(call.on_gpu)) > MAX_GROUPS_FOR_GPUS
        if not (is_large_job and _nccl_may_replace_ours(call, topology)):
            return in_groups
    if call.transport != "auto":
        raise SetupError(f"transport '{call.transport}' cannot run: {obstacle}")
    if not call.on_gpu:
        return Choice("mpi", None, obstacle, uses_host=True)
    if topology.nccl_problem:
        return Choice("mpi", None, f"{obstacle}, and {topology.nccl_problem}", uses_host=True)
    return Choice("nccl", None, obstacle)


def _choose_in_groups(call: CollectiveCall, topology: Topology, reason: str) -> Choice:
    transport, obstacles = _choose_transport(call, topology, in_groups=True)
    if transport is None:
        raise SetupError(f"path 'hierarchical' cannot run: {', and '.join(obstacles)}")
    if call.on_gpu and topology.nccl_problem:
        reason += f"; through the host, since {topology.nccl_problem}"
    # Where no link lies between a group's ranks, or all are as far, a result is written once.
    pulls = not call.on_gpu or topology.is_one_gpu if call.wants_pull is None else call.wants_pull
    uses_host = not call.on_gpu or topology.nccl_problem is not None
    return Choice(
        "hierarchical",
        transport.name,
        reason,
        pulls=pulls or transport.is_pinned,
        uses_host=uses_host,
    )


def _tuned_ranking(
    call: CollectiveCall, transport: Transport, tuning: Tuning
) -> Sequence[Algorithm]:
    """Return the algorithms for the call's size, the quickest first. It is empty unless tuned."""
    dtype = "bfloat16" if DTYPES[call.dtype].is_widened else "float32"
    bands = reversed(tuning.get((transport.name, dtype), ()))
    return next((band.ranking for band in bands if band.from_bytes <= call.wire_bytes), ())


def _pulls(
    call: CollectiveCall, topology: Topology, transport: Transport, ranking: Sequence[Algorithm]
) -> bool:
    """Links between GPUs carry writes better than reads, unless they were measured not to."""
    if transport.name == "pinned" or call.row.is_exchange:  # They have no choice.
        return False
    if call.wants_pull is not None:
        return call.wants_pull
    if not call.on_gpu:
        return True
    directions = [each.pulls for each in ranking if each.path == "twoshot"]
    return directions[0] if any(directions) else topology.is_one_gpu


def _is_allowed(path: str, call: CollectiveCall, topology: Topology) -> bool:
    if call.path != "auto":
        return path == call.path
    if path == "hierarchical":
        return _may_take_groups(call, topology)
    if path == "nccl":
        return _nccl_may_replace_ours(call, topology)
    if path == "mpi":  # It cannot be captured.
        return call.transport == "auto" and not call.on_gpu
    return path != "ring" or _may_take_ring(call)


def _may_take_groups(call: CollectiveCall, topology: Topology) -> bool:
    has_groups = len(topology.groups(call.on_gpu)) > 1 and call.row.has_two_levels
    return has_groups and _choose_transport(call, topology, in_groups=True)[0] is not None


def _may_take_ring(call: CollectiveCall) -> bool:
    # A ring would round a lossy wire at every hop.
    return "ring" in call.row.algorithms and not call.keeps_rank_order and call.is_exact


def _nccl_may_replace_ours(call: CollectiveCall, topology: Topology) -> bool:
    return _may_take_nccl(call, topology) and nccl_arithmetic(call) != "ordered"


def _may_take_nccl(call: CollectiveCall, topology: Topology) -> bool:
    return call.on_gpu and call.transport == "auto" and topology.can_choose_nccl


def _choose_by_size(
    call: CollectiveCall, topology: Topology, transport: Transport, pulls: bool
) -> tuple[str, str]:
    is_peer = transport.name == "peer"
    if (
        is_peer
        and (call.dtype == "float32" or not call.row.reduces)
        and call.wire_bytes > NCCL_FLOAT32_BYTES
        and topology.ranks_per_gpu == 1
        and _nccl_may_replace_ours(call, topology)
    ):
        return "nccl", "a large message between distinct GPUs, where NCCL is proven"
    if is_peer and (around := _choose_on_pcie_mesh(call, topology)):
        return around
    max_small = transport.oneshot_bytes(topology)
    if call.collective == "reduce":
        max_small *= REDUCE_ONESHOT_FACTOR
    is_small = call.wire_bytes * (topology.size - 1) <= max_small
    is_sent_once = pulls and topology.is_one_gpu
    if call.collective == "broadcast" and is_peer and not is_small and not is_sent_once:
        return "ring", "a large broadcast, which the root then sends only once"
    is_huge = call.wire_bytes >= REDUCE_RING_BYTES and topology.size >= REDUCE_RING_RANKS
    is_chainable = is_peer and _may_take_ring(call) and not DTYPES[call.dtype].is_widened
    if call.collective == "reduce" and is_huge and is_chainable:
        return "ring", "a large reduce, which the root then receives only once"
    if call.row.algorithms["twoshot"] != "twoshot" or (call.row.has_root and topology.size == 2):
        return "oneshot", "one step moves no more bytes than several"
    if is_small or (is_peer and topology.size == 2 and call.wire_bytes <= PAIR_ONESHOT_BYTES):
        return "oneshot", "a small message, for which one step is quickest"
    return "twoshot", "a large message, for which fewer bytes are quickest"


def _choose_on_pcie_mesh(call: CollectiveCall, topology: Topology) -> tuple[str, str] | None:
    """Keep a large message from going between all pairs of GPUs, as far as its promises allow."""
    parts = topology.size if call.row.has_whole else 1
    if call.wire_bytes * parts <= PCIE_MESH_BYTES or not topology.is_pcie_mesh:
        return None
    has_ring = _may_take_ring(call)
    if _may_take_nccl(call, topology) and (topology.crosses_sockets or not has_ring):
        return "nccl", "a large message over PCIe, where NCCL avoids the slow peer writes"
    if has_ring:
        return "ring", "a large message over PCIe, where each GPU then writes to one neighbour"
    return None
