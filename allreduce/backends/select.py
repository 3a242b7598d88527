"""Chooses a call's path: a pure function of call and topology, so all ranks choose alike."""

from dataclasses import dataclass

from allreduce.backends.task import REDUCTIONS, Coding
from allreduce.backends.tuning import Algorithm, Tuning, ranking_for
from allreduce.bootstrap.topology import Topology
from allreduce.devices.layout import GPU_PACK_BYTES, MAX_RANKS
from allreduce.dtypes import FLOATS, ITEMSIZES
from allreduce.errors import SetupError, name_ranks

OUR_PATHS = ("oneshot", "twoshot", "ring")
PATHS = ("auto", *OUR_PATHS, "nccl", "mpi")
GPU_TRANSPORTS = ("peer", "pinned")  # In the order of the fallback.
TRANSPORTS = ("auto", *GPU_TRANSPORTS, "shared")

# One-shot wins while a rank sends no more than this to all its peers together.
GPU_ONESHOT_BYTES = 512 << 10
PCIE_ONESHOT_BYTES = 128 << 10
CPU_ONESHOT_BYTES = 512
# Above this, NCCL is trusted to drive the links between GPUs better: ours are not measured there.
NCCL_FLOAT32_BYTES = 4 << 20
# Above this, writes between all pairs of GPUs overload PCIe's host bridges. A ring's do not.
PCIE_MESH_BYTES = 512 << 10
# Where the copy engines are wanted, they carry the pinned transport from here on.
COPY_ENGINE_BYTES = 4 << 20


@dataclass(frozen=True)
class Request:
    count: int  # For allgather and reduce_scatter, of one rank's part.
    dtype: str
    on_gpu: bool
    op: str = "sum"
    path: str = "auto"
    transport: str = "auto"
    reproducible: bool = False
    collective: str = "allreduce"
    wire: str = "exact"
    wants_copy_engines: bool = False

    @property
    def nbytes(self) -> int:
        """On the wire."""
        coding = Coding.of(self.dtype, self.wire, GPU_PACK_BYTES)
        return self.count * coding.nbytes // coding.elements

    @property
    def is_allreduce(self) -> bool:
        return self.collective in ("allreduce", "allreduce_many")


@dataclass(frozen=True)
class Choice:
    """The way a call takes. `transport` is None for `nccl` and `mpi`, which bring their own."""

    path: str
    transport: str | None
    reason: str
    copy_engines: bool = False  # Whether they move the bytes of the pinned transport, or a kernel.


def choose_path(request: Request, topology: Topology, tuning: Tuning | None = None) -> Choice:
    """Return the fastest path that keeps the call's promises, and the reason."""
    if request.on_gpu and (lacking := topology.ranks_without_gpu):
        raise SetupError(f"the array is on a GPU, but {name_ranks(lacking)} has none", lacking)
    if request.path == "nccl":
        if not request.on_gpu:
            raise ValueError("path 'nccl' takes GPU arrays only; use 'mpi' or 'auto' on the CPU")
        if topology.nccl_problem:
            raise SetupError(f"path 'nccl' cannot run: {topology.nccl_problem}")
    if request.path in ("nccl", "mpi"):
        return Choice(request.path, None, "it was asked for")

    transport, obstacles = _choose_transport(request, topology)
    if transport is None:
        return _fall_back(request, topology, ", and ".join(obstacles))
    require_order(request.path, request.reproducible and request.collective in REDUCTIONS)
    way, reason = _choose_way(request, topology, transport, tuning or {})
    if obstacles:
        reason += f"; through pinned memory, since {obstacles[0]}"
    return Choice(way.path, transport if way.path in OUR_PATHS else None, reason, way.copy_engines)


def require_order(path: str, reproducible: bool) -> None:
    """Refuse a path that cannot add in rank order, if that is required."""
    if reproducible and path == "ring":
        raise ValueError("path 'ring' adds in ring order, which reproducible=True forbids")


def transport_obstacle(topology: Topology, transport: str) -> str | None:
    """Say why our kernels cannot run over a transport, if they cannot."""
    if topology.node_count > 1:
        return f"the job spans {topology.node_count} nodes"
    if topology.size > MAX_RANKS:
        return f"the node has {topology.size} ranks, and our kernels take at most {MAX_RANKS}"
    if transport == "peer" and (apart := topology.pairs_joined_by("host")):
        return f"the GPUs of {name_ranks(apart[0])} have no peer access"
    return {"peer": topology.peer_problem, "pinned": topology.pinned_problem}.get(transport)


def reason_to_avoid_peer(topology: Topology) -> str | None:
    """Say why `auto` should open `pinned` although `peer` would work, if it should."""
    if topology.is_pcie_mesh and topology.crosses_sockets and not _has_nccl(topology):
        return "peer writes are slow between sockets, and NCCL cannot take the large messages"
    return None


def nccl_arithmetic(request: Request) -> str:
    """Say how the nccl path must add to keep the call's promises."""
    if request.dtype not in FLOATS or request.collective not in REDUCTIONS:
        return "native"
    # NCCL's min and max drop NaN.
    if request.reproducible or request.op in ("min", "max") or request.wire != "exact":
        return "ordered"
    if ITEMSIZES[request.dtype] > 2 or (request.path == "nccl" and request.op == "sum"):
        return "native"
    return "widened" if request.is_allreduce else "ordered"


def _choose_transport(request: Request, topology: Topology) -> tuple[str | None, list[str]]:
    """Return the first transport that works, if any does, and why those before it do not."""
    candidates = GPU_TRANSPORTS if request.on_gpu else ("shared",)
    if request.transport not in ("auto", *candidates):
        device = "GPU" if request.on_gpu else "CPU"
        raise ValueError(f"transport '{request.transport}' cannot carry an array on the {device}")
    obstacles: list[str] = []
    for transport in candidates if request.transport == "auto" else [request.transport]:
        obstacle = transport_obstacle(topology, transport)
        if obstacle is None:
            return transport, obstacles
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return None, obstacles


def _fall_back(request: Request, topology: Topology, obstacle: str) -> Choice:
    if request.path != "auto":
        raise SetupError(f"path '{request.path}' cannot run: {obstacle}")
    if request.transport != "auto":
        raise SetupError(f"transport '{request.transport}' cannot run: {obstacle}")
    if not request.on_gpu:
        return Choice("mpi", None, obstacle)
    if topology.nccl_problem:
        return Choice("mpi", None, f"{obstacle}, and {topology.nccl_problem}")
    return Choice("nccl", None, obstacle)


def _choose_way(
    request: Request, topology: Topology, transport: str, tuning: Tuning
) -> tuple[Algorithm, str]:
    ranking = ranking_for(tuning, transport, ITEMSIZES[request.dtype], request.nbytes)
    tuned = next((way for way in ranking if _is_allowed(way, request, topology)), None)
    if request.path != "auto":
        path, reason = request.path, "it was asked for"
    elif tuned and request.is_allreduce:
        path, reason = tuned.path, "the tuning table found it quickest"
    else:
        path, reason = _choose_by_size(request, topology, transport)
    # Untuned, a kernel is quicker at every size.
    is_wanted = request.wants_copy_engines and request.nbytes >= COPY_ENGINE_BYTES
    has_route = path in OUR_PATHS and (request.is_allreduce or path != "ring")
    by_engines = is_wanted or bool(tuned and tuned.copy_engines)
    return Algorithm(path, transport == "pinned" and has_route and by_engines), reason


def _is_allowed(way: Algorithm, request: Request, topology: Topology) -> bool:
    if request.path != "auto":
        return way.path == request.path
    if way.path == "nccl":
        return _nccl_may_replace_ours(request, topology)
    if way.path == "mpi":  # It cannot be captured.
        return request.transport == "auto" and not request.on_gpu
    return way.path != "ring" or _may_take_ring(request)


def _may_take_ring(request: Request) -> bool:
    # A ring would round a lossy wire at every hop.
    keeps_rank_order = request.reproducible and request.collective in REDUCTIONS
    return not keeps_rank_order and request.wire == "exact"


def _has_nccl(topology: Topology) -> bool:
    # NCCL warns that capturing several of its ranks in one process may deadlock.
    return topology.nccl_problem is None and topology.size > 1 and not topology.in_one_process


def _nccl_may_replace_ours(request: Request, topology: Topology) -> bool:
    return _may_take_nccl(request, topology) and nccl_arithmetic(request) != "ordered"


def _may_take_nccl(request: Request, topology: Topology) -> bool:
    return request.on_gpu and request.transport == "auto" and _has_nccl(topology)


def _choose_by_size(request: Request, topology: Topology, transport: str) -> tuple[str, str]:
    if (
        transport == "peer"
        and (request.dtype == "float32" or request.collective not in REDUCTIONS)
        and request.nbytes > NCCL_FLOAT32_BYTES
        and topology.ranks_per_gpu == 1
        and _nccl_may_replace_ours(request, topology)
    ):
        return "nccl", "a large message between distinct GPUs, where NCCL is proven"
    if transport == "peer" and (around := _choose_on_pcie_mesh(request, topology)):
        return around
    is_small = request.nbytes * (topology.size - 1) <= _oneshot_bytes(topology, transport)
    if request.collective == "broadcast" and transport == "peer" and not is_small:
        return "ring", "a large broadcast, which the root then sends only once"
    if not request.is_allreduce:
        return "oneshot", "one step moves no more bytes than several"
    if is_small:
        return "oneshot", "a small message, for which one step is quickest"
    return "twoshot", "a large message, for which fewer bytes are quickest"


def _choose_on_pcie_mesh(request: Request, topology: Topology) -> tuple[str, str] | None:
    """Keep a large message from going between all pairs of GPUs, as far as its promises allow."""
    parts = topology.size if request.collective in ("allgather", "reduce_scatter") else 1
    if request.nbytes * parts <= PCIE_MESH_BYTES or not topology.is_pcie_mesh:
        return None
    has_ring = _may_take_ring(request)
    if _may_take_nccl(request, topology) and (topology.crosses_sockets or not has_ring):
        return "nccl", "a large message over PCIe, where NCCL avoids the slow peer writes"
    if has_ring:
        return "ring", "a large message over PCIe, where each GPU then writes to one neighbour"
    return None


def _oneshot_bytes(topology: Topology, transport: str) -> int:
    if transport == "shared":
        return CPU_ONESHOT_BYTES
    crosses_pcie = transport == "pinned" or topology.pairs_joined_by("pcie")
    return PCIE_ONESHOT_BYTES if crosses_pcie else GPU_ONESHOT_BYTES
