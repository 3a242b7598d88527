"""A pipeline's options, checked before anything is sent."""

import math
import numbers
import os
from dataclasses import dataclass

from allreduce.paths.select import PATHS, TRANSPORTS, require_order
from allreduce.transport.geometry import DEFAULT_MAX_BLOCKS, MOST_BLOCKS


@dataclass(frozen=True)
class Options:
    device: int | str | None
    path: str
    transport: str
    timeout: float
    reproducible: bool
    check: bool
    max_blocks: int

    def __post_init__(self) -> None:
        if isinstance(self.device, numbers.Integral) and not isinstance(self.device, bool):
            if self.device < 0:
                raise ValueError(f"device must not be negative, but is {self.device}")
        elif self.device is not None and self.device != "cpu":
            kind = ValueError if isinstance(self.device, str) else TypeError
            raise kind(f"device must be a GPU index or 'cpu', not {self.device!r}")
        require_choice("path", self.path, PATHS)
        require_choice("transport", self.transport, TRANSPORTS)
        if not isinstance(self.timeout, numbers.Real) or isinstance(self.timeout, bool):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be positive and finite, not {self.timeout!r}")
        for name in ("reproducible", "check"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        require_order(self.path, self.reproducible)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def max_blocks_from_environment() -> int:
    text = os.environ.get("ALLREDUCE_MAX_BLOCKS") or str(DEFAULT_MAX_BLOCKS)
    if not text.isdecimal() or not 1 <= int(text) <= MOST_BLOCKS:
        raise ValueError(f"ALLREDUCE_MAX_BLOCKS must be from 1 to {MOST_BLOCKS}, not {text!r}")
    return int(text)
