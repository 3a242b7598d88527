"""Adds the lines that ranks run to the caller's coverage, whether pytest-cov or coverage.py's.

They travel with each answer. Data files would not do: ranks outlive the report, or are killed.
All that is private to coverage.py is in this file.
"""

import sys
from typing import Any, NamedTuple

Measured = dict[str, list[Any]]  # By file: line numbers, or pairs of them if branches count.


class Settings(NamedTuple):
    """What the caller measures, as arguments of `Coverage`. Its paths are absolute."""

    source: list[str]
    source_pkgs: list[str]
    include: list[str]
    omit: list[str]
    branch: bool
    cover_pylib: bool


def current_settings() -> Settings | None:
    """Return the caller's settings, or None if it measures nothing now."""
    if (coverage := _running()) is None:
        return None
    # Its own options are relative to a working directory that the test may have left.
    chosen = coverage._inorout
    folders = chosen.source_match.paths if chosen.source_match else []
    return Settings(
        source=folders,
        source_pkgs=chosen.source_pkgs,
        include=[] if folders or chosen.source_pkgs else chosen.include,
        omit=chosen.omit,
        branch=coverage.get_option("run:branch"),
        cover_pylib=coverage.get_option("run:cover_pylib"),
    )


def add(measured: Measured) -> None:
    """Add what a rank has run to the caller's data, in the current context."""
    if measured and (coverage := _running()):
        data = coverage._data  # `get_data` would warn of sources that are not imported yet.
        by_file = {coverage._file_mapper(file): items for file, items in measured.items()}
        (data.add_arcs if coverage.get_option("run:branch") else data.add_lines)(by_file)


class Meter:
    """Measures a rank. It runs on between calls, as the threads that a function starts may."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._coverage: Any = None

    def adopt(self, settings: Settings | None) -> None:
        if settings == self._settings:
            return
        if self._coverage:
            self._coverage.stop()
        self._settings, self._coverage = settings, None
        if settings:
            from coverage import Coverage

            self._coverage = Coverage(data_file=None, config_file=False, **settings._asdict())
            self._coverage.start()

    def take(self) -> Measured:
        """Return what has run since this was last called."""
        # `get_data` would search all the sources for files that have not run.
        if not self._coverage or not self._coverage._collector.flush_data():
            return {}
        data = self._coverage._data
        read = data.arcs if data.has_arcs() else data.lines
        measured = {file: items for file in data.measured_files() if (items := read(file))}
        data.erase()
        return measured


def _running() -> Any:
    # A program may have a module of its own by that name.
    control = sys.modules.get("coverage.control")
    return control.Coverage.current() if control else None
