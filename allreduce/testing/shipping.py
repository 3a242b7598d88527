"""Pickles a call for the ranks, and their results for the caller.

What a module defines travels by name, so the module's state lives on in a rank between calls.
Lambdas, closures and what `__main__` defines travel by value, through cloudpickle.
"""

import functools
import importlib.util
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle


class _Location(NamedTuple):
    """Where the caller has a module."""

    file: str | None  # None for a package without code.
    submodule_folders: list[str] | None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no types.
    """A pickler that records the modules which its pickle may name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, CodeType):  # cloudpickle would drop its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, ModuleType):
            self.modules.add(item.__name__)
        elif callable(item) and isinstance(name := getattr(item, "__module__", None), str):
            self.modules.add(name)
        return super().reducer_override(item)


class _CallersModules:
    """Finds modules where the caller has them: pytest may load tests from outside `sys.path`."""

    def __init__(self) -> None:
        self.locations: dict[str, _Location] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.locations:
            return None
        file, folders = self.locations[name]
        if file is None:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = folders or []
            return spec
        return importlib.util.spec_from_file_location(
            name, file, submodule_search_locations=folders
        )


def search_path() -> list[str]:
    """Return `sys.path` in a form that means the same in any working directory."""
    return [str(Path(entry).absolute()) for entry in sys.path]


def pack_call(function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> bytes:
    """Pickle a call, with the working directory and the imports that it needs."""
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((function, arguments, keywords))
    except Exception as error:
        raise TypeError(
            f"cannot send the function, its arguments or what it refers to: {error}"
        ) from error
    return pickle.dumps((Path.cwd(), search_path(), _locate(pickler.modules), file.getvalue()))


def unpack_call(call: bytes) -> Callable[[], object]:
    """Take on the caller's working directory and imports, and return the call, ready to make."""
    directory, entries, locations, pickled = pickle.loads(call)
    os.chdir(directory)
    sys.path[:0] = [entry for entry in entries if entry not in sys.path]
    _installed_finder().locations.update(locations)
    function, arguments, keywords = pickle.loads(pickled)
    return functools.partial(function, *arguments, **keywords)


def pack_result(result: object) -> bytes:
    return bytes(cloudpickle.dumps(result))


def unpack_result(answer: bytes) -> Any:
    return pickle.loads(answer)


@functools.cache
def _installed_finder() -> _CallersModules:
    finder = _CallersModules()
    # First, because a test module's name may be another's too, such as `test.test_queue`.
    sys.meta_path.insert(0, finder)
    return finder


def _locate(modules: set[str]) -> dict[str, _Location]:
    """Return where these modules and the packages above them are, if they are plain source."""
    locations = {}
    for name in modules - {"__main__"}:
        if not _is_source(_location_of(name).file):
            continue
        while name:
            location = _location_of(name)
            if location.file is None or _is_source(location.file):
                locations[name] = location
            name = name.rpartition(".")[0]
    return locations


def _location_of(name: str) -> _Location:
    # Not getattr, which lazy modules answer by importing.
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    folders = attributes.get("__path__")
    return _Location(attributes.get("__file__"), None if folders is None else list(folders))


def _is_source(file: str | None) -> bool:
    return file is not None and file.endswith(".py") and Path(file).is_file()
