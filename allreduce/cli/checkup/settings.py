"""Checks the environment's variables and the tuning file."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from allreduce.cli.checkup.report import Report
from allreduce.comm import tuning_file
from allreduce.comm.options import make_options
from allreduce.comm.tuning_file import DamagedFileError, TuningFileError

_PREFIX = "ALLREDUCE_"
_NAMES = ("PATH", "TRANSPORT", "TIMEOUT", "REPRODUCIBLE", "MAX_BLOCKS", "LOG", "CACHE_DIR")
_KNOWN = (*(_PREFIX + name for name in _NAMES), tuning_file.VARIABLE)
_NO_FILE = f"{os.devnull}/none"


@contextlib.contextmanager
def sound_settings(report: Report) -> Iterator[None]:
    """Inside, the bad settings are left out, so that they spoil no other check."""
    sound: dict[str, str] = {}
    for name, value in _our_variables().items():
        if problem := _problem_with(sound | {name: value}):
            report.fail(f"{name}={value}: {problem}", f"change or unset {name}")
            continue
        sound[name] = value
        if name.upper() in _KNOWN:
            report.ok(f"{name}={value}")
        else:
            report.note(f"{name} means nothing to this release", f"use {', '.join(_KNOWN)}")
    if not _check_tuning_file(report):
        sound[tuning_file.VARIABLE] = _NO_FILE
    with _only(sound):
        yield


def _check_tuning_file(report: Report) -> bool:
    try:
        path = tuning_file.tuning_path()
        count = len(tuning_file.read_entries(path))
        report.ok(f"tuning file {path}: {count} {'entry' if count == 1 else 'entries'}")
    except DamagedFileError as error:
        report.note(f"{error}; it is ignored", "run `allreduce tune`, which keeps a copy of it")
    except TuningFileError as error:
        report.note(f"{error}; it is ignored", f"move it away, or set {tuning_file.VARIABLE}")
    else:
        return True
    return False


def _problem_with(variables: Mapping[str, str]) -> str | None:
    with _only(variables):
        try:
            make_options()
        except ValueError as error:
            return str(error)
    return None


def _our_variables() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.upper().startswith(_PREFIX))
    return {name: os.environ[name] for name in names}


@contextlib.contextmanager
def _only(variables: Mapping[str, str]) -> Iterator[None]:
    before = _our_variables()
    _replace_ours(variables)
    try:
        yield
    finally:
        _replace_ours(before)


def _replace_ours(variables: Mapping[str, str]) -> None:
    for name in _our_variables():
        del os.environ[name]
    os.environ.update(variables)
