"""Chooses a call's path: a pure function of call and topology, so all ranks choose alike."""

from dataclasses import dataclass

from allreduce.arrays import DTYPES, FLOATS
from allreduce.devices.layout import MAX_RANKS
from allreduce.errors import SetupError, name_ranks
from allreduce.group.topology import Topology

OUR_PATHS = ("oneshot", "twoshot", "ring")
PATHS = ("auto", *OUR_PATHS, "nccl", "mpi")
TRANSPORTS = ("auto", "peer", "shared")
OPS = ("sum", "avg", "min", "max")

# One-shot wins while a rank sends no more than this to all its peers together.
GPU_ONESHOT_BYTES = 512 << 10
CPU_ONESHOT_BYTES = 512
# Above this, NCCL is trusted to drive the links between GPUs better: ours are not measured there.
NCCL_FLOAT32_BYTES = 4 << 20


@dataclass(frozen=True)
class Request:
    count: int
    dtype: str
    on_gpu: bool
    op: str = "sum"
    path: str = "auto"
    transport: str = "auto"
    reproducible: bool = False

    @property
    def nbytes(self) -> int:
        return self.count * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Choice:
    """The way a call takes. `transport` is None for `nccl` and `mpi`, which bring their own."""

    path: str
    transport: str | None
    reason: str


def choose_path(request: Request, topology: Topology) -> Choice:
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

    transport = "peer" if request.on_gpu else "shared"
    if request.transport not in ("auto", transport):
        device = "GPU" if request.on_gpu else "CPU"
        raise ValueError(f"transport '{request.transport}' cannot carry an array on the {device}")
    if obstacle := kernel_obstacle(topology, request.on_gpu):
        if request.path != "auto" or request.transport != "auto":
            named = (
                f"path '{request.path}'" if request.path != "auto" else f"transport '{transport}'"
            )
            raise SetupError(f"{named} cannot run: {obstacle}")
        return _fall_back(request, topology, obstacle)
    if request.path == "auto":
        return _choose_by_size(request, topology, transport)
    require_order(request.path, request.reproducible)
    return Choice(request.path, transport, "it was asked for")


def require_order(path: str, reproducible: bool) -> None:
    """Refuse a path that cannot add in rank order, if that is required."""
    if reproducible and path == "ring":
        raise ValueError("path 'ring' adds in ring order, which reproducible=True forbids")


def kernel_obstacle(topology: Topology, on_gpu: bool) -> str | None:
    """Say why our kernels cannot run, if they cannot."""
    if topology.node_count > 1:
        return f"the job spans {topology.node_count} nodes"
    if topology.size > MAX_RANKS:
        return f"the node has {topology.size} ranks, and our kernels take at most {MAX_RANKS}"
    return topology.peer_problem if on_gpu else None


def nccl_arithmetic(request: Request) -> str:
    """Say how the nccl path must add to keep the call's promises."""
    if request.dtype not in FLOATS:
        return "native"
    if request.reproducible or request.op in ("min", "max"):  # NCCL's min and max drop NaN.
        return "ordered"
    is_narrow = DTYPES[request.dtype].itemsize == 2
    return "widened" if is_narrow and (request.path == "auto" or request.op == "avg") else "native"


def _fall_back(request: Request, topology: Topology, obstacle: str) -> Choice:
    if not request.on_gpu:
        return Choice("mpi", None, obstacle)
    if topology.nccl_problem:
        return Choice("mpi", None, f"{obstacle}, and {topology.nccl_problem}")
    return Choice("nccl", None, obstacle)


def _choose_by_size(request: Request, topology: Topology, transport: str) -> Choice:
    if (
        request.on_gpu
        and request.transport == "auto"
        and request.dtype == "float32"
        and request.nbytes > NCCL_FLOAT32_BYTES
        and topology.size > 1
        and topology.ranks_per_gpu == 1
        and topology.nccl_problem is None
        and nccl_arithmetic(request) == "native"
    ):
        return Choice("nccl", None, "large float32 between distinct GPUs, where NCCL is proven")
    limit = GPU_ONESHOT_BYTES if request.on_gpu else CPU_ONESHOT_BYTES
    if request.nbytes * (topology.size - 1) <= limit:
        return Choice("oneshot", transport, "a small message, for which one step is quickest")
    return Choice("twoshot", transport, "a large message, for which fewer bytes are quickest")
