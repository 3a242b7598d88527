"""A pipeline's options, from its arguments and the environment, checked before anything is sent."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from allreduce.backends.call import Choice
from allreduce.backends.select import PATHS, choose_for_small_call, require_order
from allreduce.bootstrap.topology import Topology
from allreduce.comm import environment
from allreduce.errors import SetupError
from allreduce.transport.geometry import MAX_BLOCKS
from allreduce.transport.table import GPU_TRANSPORTS, TRANSPORT_CHOICES

DEFAULT_TIMEOUT = 600.0


class _Default:
    def __repr__(self) -> str:
        return "<default>"


# Stands for an argument that was not given, and so comes from the environment if it is set there.
DEFAULT: Any = _Default()


@dataclass(frozen=True)
class Options:
    """The settings of one rank."""

    device: int | str | None
    path: str
    transport: str
    timeout: float
    reproducible: bool
    check: bool
    max_blocks: int | None
    copy_engines: bool
    pull: bool | None
    # What CPU arrays get. A GPU's setting in the environment leaves a GPU pipeline's CPU calls be.
    cpu_path: str
    cpu_transport: str
    node_name: str = ""  # Ranks whose names differ count as different nodes.
    has_entry_barriers: bool = False  # See `entry_barrier` in kernels.h. Alike on all ranks.
    calibrate: bool | str = True  # As `ALLREDUCE_CALIBRATE` has it: on, off or "force".
    trace: str = ""  # The file for the job's timeline, if one is wanted.
    is_scratch: bool = False  # Whether the pipeline is calibration's own. Alike on all ranks.
    generation: int | None = None  # Of an elastic pipeline, and of those that are split from it.

    def __post_init__(self) -> None:
        if isinstance(self.device, numbers.Integral) and not isinstance(self.device, bool):
            if self.device < 0:
                raise ValueError(f"device must not be negative, but is {self.device}")
        elif self.device is not None and self.device != "cpu":
            kind = ValueError if isinstance(self.device, str) else TypeError
            raise kind(f"device must be a GPU index or 'cpu', not {self.device!r}")
        require_choice("path", self.path, PATHS)
        require_choice("transport", self.transport, TRANSPORT_CHOICES)
        if not isinstance(self.timeout, numbers.Real) or isinstance(self.timeout, bool):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be positive and finite, not {self.timeout!r}")
        for name in ("reproducible", "check"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        require_order(self.path, self.reproducible)

    def allows_calibration(self, topology: Topology) -> bool:
        """Whether to measure a topology. The built-in rule is known to suit one GPU or CPU."""
        if self.is_scratch or not self.calibrate or (self.path, self.transport) != ("auto", "auto"):
            return False
        has_links = not topology.ranks_without_gpu and not topology.is_one_gpu
        return has_links or topology.node_count > 1 or self.calibrate == "force"

    def require_feasible(self, topology: Topology, rank: int) -> Choice:
        """Raise now, and not at the first call, if the path or the transport cannot run.

        Returns the way that a small call takes.
        """
        path, transport = self.path, self.transport
        needs_gpu = path == "nccl" or transport in GPU_TRANSPORTS
        if needs_gpu and rank in topology.ranks_without_gpu:
            named = "path 'nccl'" if path == "nccl" else f"transport '{transport}'"
            is_given = (path, transport) == (self.cpu_path, self.cpu_transport)
            variable = "ALLREDUCE_PATH" if path == "nccl" else "ALLREDUCE_TRANSPORT"
            source = "" if is_given else f" ({variable} asks for it)"
            raise SetupError(f"{named} needs a GPU, and this pipeline is on the CPU{source}")
        on_gpu = needs_gpu or (transport == "auto" and not topology.ranks_without_gpu)
        return choose_for_small_call(on_gpu, path, transport, topology)


def make_options(
    device: int | str | None = None,
    path: str = DEFAULT,
    transport: str = DEFAULT,
    timeout: float = DEFAULT,
    reproducible: bool = DEFAULT,
    check: bool = True,
) -> Options:
    cpu_path, cpu_transport = path, transport
    if path is DEFAULT:
        path = environment.choice("ALLREDUCE_PATH", PATHS) or "auto"
        cpu_path = for_cpu(path)
    if transport is DEFAULT:
        transport = environment.choice("ALLREDUCE_TRANSPORT", TRANSPORT_CHOICES) or "auto"
        cpu_transport = for_cpu(transport)
    if timeout is DEFAULT:
        timeout = environment.seconds("ALLREDUCE_TIMEOUT") or DEFAULT_TIMEOUT
    if reproducible is DEFAULT:
        reproducible = bool(environment.switch("ALLREDUCE_REPRODUCIBLE"))
    max_blocks = environment.count("ALLREDUCE_MAX_BLOCKS", MAX_BLOCKS)
    copy_engines = bool(environment.switch("ALLREDUCE_COPY_ENGINES"))
    pull = environment.switch("ALLREDUCE_PULL")
    calibrate = environment.switch_or("ALLREDUCE_CALIBRATE", "force")
    environment.set_up_log()
    return Options(
        device,
        path,
        transport,
        timeout,
        reproducible,
        check,
        max_blocks,
        copy_engines,
        pull,
        cpu_path,
        cpu_transport,
        node_name=environment.read("ALLREDUCE_NODE_NAME"),
        trace=environment.file("ALLREDUCE_TRACE"),
        calibrate=True if calibrate is None else calibrate,
    )


def for_cpu(name: str) -> str:
    """Return a path or transport, or "auto" for one that takes GPU arrays only."""
    return "auto" if name in ("nccl", *GPU_TRANSPORTS) else name


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
