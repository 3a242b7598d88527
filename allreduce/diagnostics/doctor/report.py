"""The file of `allreduce doctor --report`, which names no host, user, path, address or GPU.

Most fields are built only from what is safe to tell. The texts of errors come from anywhere, so
those pass through `anonymous`.
"""

import contextlib
import dataclasses
import json
import os
import pwd
import re
import socket
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allreduce.backends.select import PATHS
from allreduce.bootstrap.topology import Topology
from allreduce.comm import environment
from allreduce.errors import SetupError
from allreduce.transport.table import TRANSPORT_CHOICES

FORMAT, VERSION = "allreduce-doctor", 1

_MAX_LINKED_RANKS = 64  # The matrix of links grows with their square.
_NAMING_VARIABLES = ("ALLREDUCE_NODE_NAME", "NCCL_HOSTID", "MASTER_ADDR", "USER", "LOGNAME")
_PATH_VARIABLES = (
    "HOME",
    "XDG_CACHE_HOME",
    "ALLREDUCE_CACHE_DIR",
    "ALLREDUCE_TUNING_FILE",
    "ALLREDUCE_TRACE",
)
_HARMLESS_WORDS = (*PATHS, *TRANSPORT_CHOICES, "true", "false", "yes", "no", "on", "off", "force")
_PATTERNS = {
    "<uuid>": r"\b(?:GPU|MIG)-[0-9a-f-]+\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "<path>": r"(?<![\w/])(?:~[\w.-]*|\.{1,2})?/[^\s'\"]*[^\s'\",:;.)]",
    # IPv4; then IPv6, and the addresses of Ethernet and PCI.
    "<address>": r"\b\d{1,3}(?:\.\d{1,3}){3}\b|(?<![\w:])(?:[0-9a-f]{0,8}:){2,}[0-9a-f][\w.%]*",
    # Where our own errors name one; then what looks like a domain's name, or has a user or a port.
    "<host>": r"(?<=\(on )[^)]+|(?:(?<=\d on )|(?<=: on ))[\w.-]+(?: of [\w.-]+)?"
    r"|[\w.-]+@[\w.-]+|\b[\w-]+(?:\.[\w-]+)+\.[a-z]{2,}\b|\b[a-z][\w.-]*(?=:\d{4,5}\b)",
}


@dataclass
class Report:
    """What the doctor has learnt so far. But for `names`, its fields are those of the file."""

    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    topology: dict[str, Any] | None = None
    verified: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    baseline: str | None = None
    timings: list[dict[str, Any]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # Of hosts and users, which are to be left out.

    def save(self, file: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        names = document.pop("names") | set(own_names())
        for key in ("notes", "failures"):
            document[key] = list(dict.fromkeys(anonymous(text, names) for text in document[key]))
        try:
            file.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise SetupError(f"cannot write {file}: {error.strerror}") from None

    def adopt(self, file: Path) -> None:
        """Add what was saved by the ranks that this process started."""
        theirs = json.loads(file.read_bytes())
        self.versions |= theirs["versions"]
        self.topology, self.verified = theirs["topology"], theirs["verified"]
        self.baseline, self.timings = theirs["baseline"], theirs["timings"]
        self.notes += theirs["notes"]
        self.failures += theirs["failures"]


def own_names() -> list[str]:
    """Return what this process's host and user are called, and the paths that it was given."""
    names = [socket.gethostname(), *map(environment.read, _NAMING_VARIABLES)]
    names += [str(Path(path)) for path in map(environment.read, _PATH_VARIABLES) if path]
    with contextlib.suppress(KeyError):  # A container's user may have no entry.
        user = pwd.getpwuid(os.getuid())
        names += [user.pw_name, user.pw_dir]
    return names


def anonymous(text: str, names: Collection[str]) -> str:
    """Replace these names in a text, and all that looks like a host, path, address or UUID."""
    for path in sorted((name for name in names if "/" in name[1:]), key=len, reverse=True):
        text = text.replace(path, "/path")  # The pattern would miss a relative one, or a space.
    for mask, pattern in _PATTERNS.items():
        text = re.sub(pattern, mask, text, flags=re.IGNORECASE)
    words = {word for name in names for word in (name, name.partition(".")[0])}
    # A number could as well be a rank's.
    for word in sorted(filter(re.compile(r"[^\W\d]").search, words), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]|<){re.escape(word)}(?![^\W_])", "<name>", text)
    return text


def harmless_variables() -> dict[str, str]:
    """Return our variables and NCCL's. A value is told only if it is a number or a word of ours."""

    def told(name: str, value: str) -> str:
        is_harmless = value.isdecimal() or value.lower() in _HARMLESS_WORDS
        return value if is_harmless and name.upper() not in _NAMING_VARIABLES else "<set>"

    names = (name for name in os.environ if name.upper().startswith(("ALLREDUCE_", "NCCL_")))
    return {name: told(name, os.environ[name]) for name in sorted(names)}


def describe_topology(topology: Topology, hardware: str, models: Iterable[str]) -> dict[str, Any]:
    """Return a topology with numbers in place of its names. `models` has each rank's device."""
    numbers: dict[str, dict[Hashable, int]] = {"node": {}, "gpu": {}, "bridge": {}}

    def number(kind: str, name: Hashable) -> int:
        return numbers[kind].setdefault(name, len(numbers[kind]))

    ranks = [
        {
            "node": number("node", member.node),
            "gpu": member.gpu and number("gpu", member.gpu),
            "device": model,
            "socket": member.socket,
            "bridges": [number("bridge", (member.machine, each)) for each in member.pci_path],
        }
        for member, model in zip(topology.members, models, strict=True)
    ]
    linked = range(min(topology.size, _MAX_LINKED_RANKS))
    links = [" ".join("-" if i == j else topology.link(i, j) for j in linked) for i in linked]
    return {"hardware": hardware, "ranks": ranks, "links": links}
