"""The tuning file, in which calibration and `allreduce tune` keep a table for each topology."""

import contextlib
import fcntl
import itertools
import json
import logging
import math
import os
import platform
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from allreduce.backends.base import Resources
from allreduce.backends.call import Choice
from allreduce.backends.select import (
    OUR_PATHS,
    Algorithm,
    Band,
    Tuning,
    choose_for_small_call,
    tuned_transport,
)
from allreduce.bootstrap.topology import Topology
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm import environment
from allreduce.devices.files import cache_folder, read_at_most, replace_whole, try_lock
from allreduce.errors import SetupError
from allreduce.transport.table import GPU_TRANSPORTS

logger = logging.getLogger("allreduce")

FORMAT = "allreduce-tuning"
VERSIONS = (1, 2)  # The second adds `groups`, and the hierarchical path.
VARIABLE = "ALLREDUCE_TUNING_FILE"
TUNED_DTYPES = ("float32", "bfloat16")

_MAX_MEBIBYTES = 4  # An entry takes a few KiB.
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_LOCK_SECONDS = 2.0  # A writer holds the lock for milliseconds.

_PUSHED, _PULLED = Algorithm("twoshot"), Algorithm("twoshot", pulls=True)
_KERNELS = [Algorithm(path) for path in OUR_PATHS]
_TWO_LEVELS = Algorithm("hierarchical")
# What `auto` can take in place of a transport's kernels. The mpi path cannot be captured.
ALGORITHMS = {
    "peer": [*_KERNELS, _PULLED, _TWO_LEVELS, Algorithm("nccl")],
    "pinned": [
        *_KERNELS,
        *(Algorithm(path, copy_engines=True) for path in OUR_PATHS),
        _TWO_LEVELS,
        Algorithm("nccl"),
    ],
    "shared": [*_KERNELS, _TWO_LEVELS, Algorithm("mpi")],
}


class Key(NamedTuple):
    """All that a table's crossovers depend on."""

    ranks: int
    transport: str
    device: str  # The model of rank 0's GPU, or of its CPU.
    links: str  # How many pairs of ranks each kind of link joins.
    ranks_per_gpu: int
    mode: str  # "threads", "processes" or "mps".
    blocks: int
    groups: str = ""  # How many nodes or islands have each number of ranks, if there are several.


Table = Mapping[str, Sequence[Band]]  # For each of TUNED_DTYPES.

_calibrated: dict[Key, Table] = {}  # By this process, whether or not the file could take them.


class TuningFileError(SetupError):
    """The tuning file cannot be read or written."""


class DamagedFileError(TuningFileError):
    """The file could be read, but its content is not a tuning file of any release."""


def tuning_path() -> Path:
    chosen = environment.read(VARIABLE)
    try:
        return Path(chosen).expanduser() if chosen else cache_folder() / "tuning.json"
    except RuntimeError as error:  # There is no home folder.
        raise TuningFileError(f"the tuning file has no place ({error}); set {VARIABLE}") from None


def name_of(algorithm: Algorithm) -> str:
    return algorithm.path + "+ce" * algorithm.copy_engines + "+pull" * algorithm.pulls


def processor_name() -> str:
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(models, platform.machine())


def ranking_first(algorithm: Algorithm, transport: str) -> Tuning:
    """Return a table that makes `auto` take an algorithm, if it may.

    By its name, nccl would not widen 16-bit floats as it does under `auto`.
    """
    bands = [Band(0, (algorithm, *ALGORITHMS[transport]))]
    return {(transport, dtype): bands for dtype in TUNED_DTYPES}


def algorithm_of(choice: Choice, transport: str) -> Algorithm:
    taken = Algorithm(choice.path, choice.copy_engines, choice.pulls)
    return taken if taken in ALGORITHMS[transport] else taken._replace(pulls=False)


def allowed_algorithms(transport: str, topology: Topology) -> list[Algorithm]:
    """Return those that `auto` may take for a plain sum."""

    def is_allowed(algorithm: Algorithm) -> bool:
        on_gpu, tuning = transport in GPU_TRANSPORTS, ranking_first(algorithm, transport)
        choice = choose_for_small_call(on_gpu, "auto", "auto", topology, tuning)
        return algorithm_of(choice, transport) == algorithm

    return list(filter(is_allowed, ALGORITHMS[transport]))


def tuned_transports(topology: Topology) -> list[str]:
    """Return the transports that may have a table: the GPU's if there is one, then the CPU's."""
    devices = (False,) if topology.ranks_without_gpu else (True, False)
    transports = (tuned_transport(on_gpu, topology) for on_gpu in devices if topology.size > 1)
    return list(filter(None, transports))


def key_for(comm: Resources, transport: str) -> Key:
    """Return the key of one of the `tuned_transports`."""
    topology, transports = comm.topology, comm.transports
    gpu = comm.gpu if transport in GPU_TRANSPORTS else None
    workspace = transports.workspaces.get(transport) or transports.group_workspaces[transport]
    mode = "threads" if topology.in_one_process else "mps" if gpu and gpu.under_mps else "processes"
    groups = topology.groups(on_gpu=gpu is not None)
    sizes = sorted(Counter(groups.sizes).items(), reverse=True) if len(groups) > 1 else []
    return Key(
        ranks=topology.size,
        transport=transport,
        device=gpu.name if gpu else processor_name(),
        links=_count_links(topology, on_gpu=gpu is not None),
        ranks_per_gpu=topology.ranks_per_gpu if gpu else 0,
        mode=mode,
        blocks=workspace.geometry.blocks,
        groups=", ".join(f"{count} x {size}" for size, count in sizes),
    )


def find_uncalibrated(topology: Topology, tuning: Tuning) -> str | None:
    """Return the transport of a pipeline's own device, if it has rivals and no table of them."""
    transport = tuned_transport(not topology.ranks_without_gpu, topology)
    if topology.size == 1 or transport is None or (transport, "float32") in tuning:
        return None
    return transport if len(allowed_algorithms(transport, topology)) > 1 else None


def agree_on_tuning(comm: Resources) -> Tuning:
    """Collective. Return rank 0's tables: ranks that read different files would choose apart."""
    if not comm.transports.all_workspaces:
        return {}
    records = comm.bootstrap.gather(_own_records(comm) if comm.bootstrap.rank == 0 else None)[0]
    return {
        (key.transport, dtype): bands
        for key, table in map(_parse_entry, records)
        for dtype, bands in table.items()
    }


def remember(key: Key, table: Table) -> None:
    """Have this process's later pipelines use a table, unless the file has one."""
    _calibrated[key] = table


def has_calibrated() -> bool:
    return bool(_calibrated)


def read_entries(path: Path) -> dict[Key, Table]:
    """Return a file's tables, or none if it is missing. Raises TuningFileError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe could block for ever.
            raise TuningFileError(f"the tuning file {path} is a folder or a device, not a file")
        document = json.loads(read_at_most(path, _MAX_MEBIBYTES))
        if _field(document, "format", str) != FORMAT:
            raise ValueError(f"'format' is not '{FORMAT}'")
        if (version := _field(document, "version", int)) not in VERSIONS:
            raise TuningFileError(
                f"the tuning file {path} has format version {version}; "
                f"this release reads up to {max(VERSIONS)}"
            )
        return dict(map(_parse_entry, _field(document, "entries", list)))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise TuningFileError(f"cannot read the tuning file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"the tuning file {path} is damaged: {error}") from None


def require_writable(path: Path) -> None:
    """Raise TuningFileError now, if `save_entry` would after the work."""
    _entries_to_keep(path)
    folder = next(parent for parent in path.resolve().parents if os.access(parent, os.F_OK))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise TuningFileError(f"cannot write the tuning file {path}; set {VARIABLE} to another")


def save_entry(path: Path, key: Key, table: Table, *, replaces: bool = True) -> Path | None:
    """Add a table. Return where a damaged file was moved, if it was one.

    Only with `replaces` does it replace a table, or a file that is write-protected.
    """
    _entries_to_keep(path)  # No lock is made beside what is no file of ours.
    try:
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        if not replaces and mode is not None and not mode & _WRITE_BITS:  # Renaming would work.
            raise TuningFileError(f"the tuning file {path} is write-protected")
        with _locked(path.resolve()):
            entries, backup = _entries_to_keep(path), None
            path = path.resolve()  # A link to a shared file stays one.
            if entries is None:
                names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
                entries, backup = {}, path.rename(next(each for each in names if not each.exists()))
            if replaces or key not in entries:
                replace_whole(path, _document(entries | {key: table}))
                if mode and mode != stat.S_IMODE(path.stat().st_mode):
                    path.chmod(mode)
    except OSError as error:
        raise TuningFileError(f"cannot write the tuning file {path}: {error.strerror}") from None
    return backup


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other writers out, whose entries would else be lost. Readers need no lock."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, lock)
            if not becomes_true(lambda: try_lock(lock, fcntl.LOCK_EX), _LOCK_SECONDS):
                raise TuningFileError(f"another process keeps the tuning file {path} locked")
        except OSError as error:  # At worst, a lost entry is measured again.
            logger.debug("writing the tuning file without a lock: %s", error)
        yield


def _document(entries: Mapping[Key, Table]) -> bytes:
    """The version is the lowest that holds the entries, since older releases may share the file."""
    version = 2 if any(key.groups for key in entries) else 1
    records = list(itertools.starmap(_record, entries.items()))
    document = {"format": FORMAT, "version": version, "entries": records}
    return json.dumps(document, indent=1).encode() + b"\n"


def _entries_to_keep(path: Path) -> dict[Key, Table] | None:
    """Return the tables that the file has, or None if it is damaged."""
    try:
        return read_entries(path)
    except DamagedFileError:
        return None
    except TuningFileError as error:
        raise TuningFileError(f"{error}. Move it away, or set {VARIABLE} to another") from None


def _count_links(topology: Topology, on_gpu: bool) -> str:
    """Only the pairs within a node are looked at: a large job has too many others."""
    nodes = topology.nodes
    pairs = (pair for ranks in nodes for pair in itertools.combinations(ranks, 2))
    counts = Counter[str](itertools.starmap(topology.link, pairs) if on_gpu else ())
    if len(nodes) > 1:
        is_simulated = len({member.machine for member in topology.members}) == 1
        within = sum(math.comb(len(ranks), 2) for ranks in nodes)
        counts["loopback" if is_simulated else "network"] = math.comb(topology.size, 2) - within
    return ", ".join(f"{counts[link]} {link}" for link in sorted(counts))


def _own_records(comm: Resources) -> list[dict[str, Any]]:
    try:
        entries = read_entries(tuning_path())
    except TuningFileError as error:
        logger.warning("%s. It is ignored; `allreduce doctor` says what to do.", error)
        entries = {}
    entries = _calibrated | entries
    keys = [key_for(comm, transport) for transport in tuned_transports(comm.topology) if entries]
    # An entry of version 1 knows of no groups, and still serves the machine that it was made on.
    found = {key: entries.get(key) or entries.get(key._replace(groups="")) for key in keys}
    return [_record(key, table) for key, table in found.items() if table]


def _record(key: Key, table: Table) -> dict[str, Any]:
    record = {name: value for name, value in key._asdict().items() if value or name != "groups"}
    return record | {dtype: list(map(_band_record, table[dtype])) for dtype in TUNED_DTYPES}


def _band_record(band: Band) -> dict[str, Any]:
    """The direction has a field of its own, which releases that know of none can skip."""
    names = dict.fromkeys(name_of(each._replace(pulls=False)) for each in band.ranking)
    record: dict[str, Any] = {"from_bytes": band.from_bytes, "ranking": list(names)}
    if _PULLED in band.ranking:
        record["pulls"] = next(each.pulls for each in band.ranking if each.path == _PULLED.path)
    return record


def _parse_entry(record: Any) -> tuple[Key, Table]:
    if isinstance(record, dict):
        record = Key._field_defaults | record
    key = Key(*(_field(record, name, kind) for name, kind in Key.__annotations__.items()))
    if key.transport not in ALGORITHMS:
        raise ValueError(f"there is no transport {key.transport!r}")
    return key, {
        dtype: _parse_bands(_field(record, dtype, list), key.transport) for dtype in TUNED_DTYPES
    }


def _parse_bands(records: list[Any], transport: str) -> list[Band]:
    algorithms = {name_of(algorithm): algorithm for algorithm in ALGORITHMS[transport]}
    bands: list[Band] = []
    for record in records:
        start, names = _field(record, "from_bytes", int), _field(record, "ranking", list)
        if start <= (bands[-1].from_bytes if bands else -1):
            raise ValueError("the bands' sizes do not rise from 0")
        for name in names:
            if not isinstance(name, str) or name not in algorithms:
                raise ValueError(f"the {transport} transport has no path {name!r}")
        ranking = [algorithms[name] for name in names]
        if "pulls" in record and _PUSHED in ranking:
            ranking.insert(ranking.index(_PUSHED) + (not _field(record, "pulls", bool)), _PULLED)
        bands.append(Band(start, tuple(ranking)))
    return bands


def _field(record: Any, name: str, kind: type) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise ValueError(f"'{name}' is {'missing' if value is None else f'no {kind.__name__}'}")
    if isinstance(value, int) and not 0 <= value < 2**63:
        raise ValueError(f"'{name}' is negative or too large")
    return value
