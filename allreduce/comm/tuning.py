"""The file in which `allreduce tune` keeps its tables, one for each hardware and rank count."""

import itertools
import json
import logging
import os
import platform
import stat
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from allreduce.backends.base import Resources
from allreduce.backends.select import OUR_PATHS, Algorithm, Band, Tuning
from allreduce.comm import environment
from allreduce.devices.files import cache_folder, read_at_most, replace_whole
from allreduce.errors import SetupError
from allreduce.transport.table import GPU_TRANSPORTS

logger = logging.getLogger("allreduce")

FORMAT = "allreduce-tuning"
VERSION = 1
VARIABLE = "ALLREDUCE_TUNING_FILE"
TUNED_DTYPES = ("float32", "bfloat16")

_MAX_MEBIBYTES = 4  # An entry takes a few KiB.

_PUSHED, _PULLED = Algorithm("twoshot"), Algorithm("twoshot", pulls=True)
_KERNELS = [Algorithm(path) for path in OUR_PATHS]
# What `auto` can take in place of a transport's kernels. The mpi path cannot be captured.
ALGORITHMS = {
    "peer": [*_KERNELS, _PULLED, Algorithm("nccl")],
    "pinned": [
        *_KERNELS,
        *(Algorithm(path, copy_engines=True) for path in OUR_PATHS),
        Algorithm("nccl"),
    ],
    "shared": [*_KERNELS, Algorithm("mpi")],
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


Table = Mapping[str, Sequence[Band]]  # For each of TUNED_DTYPES.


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


def key_for(comm: Resources, transport: str) -> Key:
    """Return the key of a transport that is open."""
    topology, blocks = comm.topology, comm.transports.workspaces[transport].geometry.blocks
    mode = "threads" if comm.bootstrap.in_one_process else "processes"
    if comm.gpu is None or transport not in GPU_TRANSPORTS:
        return Key(topology.size, transport, processor_name(), "", 0, mode, blocks)
    pairs = itertools.combinations(range(topology.size), 2)
    counts = Counter(itertools.starmap(topology.link, pairs))
    links = ", ".join(f"{counts[link]} {link}" for link in sorted(counts))
    mode = "mps" if mode == "processes" and comm.gpu.under_mps else mode
    return Key(topology.size, transport, comm.gpu.name, links, topology.ranks_per_gpu, mode, blocks)


def agree_on_tuning(comm: Resources) -> Tuning:
    """Collective. Return rank 0's tables: ranks that read different files would choose apart."""
    if not comm.transports.workspaces:
        return {}
    records = comm.bootstrap.gather(_own_records(comm) if comm.bootstrap.rank == 0 else None)[0]
    return {
        (key.transport, dtype): bands
        for key, table in map(_parse_entry, records)
        for dtype, bands in table.items()
    }


def read_entries(path: Path) -> dict[Key, Table]:
    """Return a file's tables, or none if it is missing. Raises TuningFileError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe could block for ever.
            raise TuningFileError(f"the tuning file {path} is a folder or a device, not a file")
        document = json.loads(read_at_most(path, _MAX_MEBIBYTES))
        if _field(document, "format", str) != FORMAT:
            raise ValueError(f"'format' is not '{FORMAT}'")
        if (version := _field(document, "version", int)) != VERSION:
            raise TuningFileError(
                f"the tuning file {path} has format version {version}; this release reads {VERSION}"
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


def save_entry(path: Path, key: Key, table: Table) -> Path | None:
    """Add or replace a table. Return where a damaged file was moved, if it was one."""
    entries, backup = _entries_to_keep(path), None
    records = itertools.starmap(_record, {**(entries or {}), key: table}.items())
    document = {"format": FORMAT, "version": VERSION, "entries": list(records)}
    path = path.resolve()  # A link to a shared file stays one.
    try:
        if entries is None:
            names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
            backup = path.rename(next(name for name in names if not name.exists()))
        replace_whole(path, json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise TuningFileError(f"cannot write the tuning file {path}: {error.strerror}") from None
    return backup


def _entries_to_keep(path: Path) -> dict[Key, Table] | None:
    """Return the tables that the file has, or None if it is damaged."""
    try:
        return read_entries(path)
    except DamagedFileError:
        return None
    except TuningFileError as error:
        raise TuningFileError(f"{error}. Move it away, or set {VARIABLE} to another") from None


def _own_records(comm: Resources) -> list[dict[str, Any]]:
    try:
        entries = read_entries(tuning_path())
    except TuningFileError as error:
        logger.warning("%s. It is ignored; `allreduce doctor` says what to do.", error)
        return []
    keys = [key_for(comm, transport) for transport in comm.transports.workspaces if entries]
    return [_record(key, entries[key]) for key in keys if key in entries]


def _record(key: Key, table: Table) -> dict[str, Any]:
    return key._asdict() | {dtype: list(map(_band_record, table[dtype])) for dtype in TUNED_DTYPES}


def _band_record(band: Band) -> dict[str, Any]:
    """The direction has a field of its own, which releases that know of none can skip."""
    names = dict.fromkeys(name_of(each._replace(pulls=False)) for each in band.ranking)
    record: dict[str, Any] = {"from_bytes": band.from_bytes, "ranking": list(names)}
    if _PULLED in band.ranking:
        record["pulls"] = next(each.pulls for each in band.ranking if each.path == _PULLED.path)
    return record


def _parse_entry(record: Any) -> tuple[Key, Table]:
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
