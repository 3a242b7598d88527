"""Reads our environment variables, in any letter case. An empty one counts as unset."""

import logging
import math
import os
from collections.abc import Sequence
from typing import NoReturn

from allreduce.fault.reporting import add_log_handler

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
}

logger = logging.getLogger("allreduce")


def choice(name: str, choices: Sequence[str]) -> str | None:
    word = read(name).lower()
    if word and word not in choices:
        _refuse(name, f"one of {', '.join(choices)}")
    return word or None


def switch(name: str) -> bool | None:
    word = choice(name, _ON + _OFF)
    return word in _ON if word else None


def switch_or(name: str, word: str) -> bool | str | None:
    """Read a switch that has a third position."""
    return word if choice(name, (*_ON, *_OFF, word)) == word else switch(name)


def seconds(name: str) -> float | None:
    if not (text := read(name)):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        _refuse(name, "a positive number of seconds")
    return number


def count(name: str, most: int) -> int | None:
    if not (text := read(name)):
        return None
    if not text.isdecimal() or not 1 <= int(text) <= most:
        _refuse(name, f"from 1 to {most}")
    return int(text)


def file(name: str) -> str:
    """Read a path, and make it absolute, since the program may change its folder."""
    return os.path.realpath(text) if (text := read(name)) else ""


def set_up_log() -> None:
    """Log at the level of ALLREDUCE_LOG; to standard error, unless the program has a handler."""
    if level := choice("ALLREDUCE_LOG", tuple(_LEVELS)):
        logger.setLevel(_LEVELS[level])
    add_log_handler()


def read(name: str) -> str:
    spelling = next(
        (key for key in (name, *os.environ) if key.upper() == name and os.getenv(key)), name
    )
    return os.getenv(spelling, "").strip()


def _refuse(name: str, expected: str) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, not {read(name)!r}")
