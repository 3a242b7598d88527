"""Pickles a call for the ranks, and their results and exceptions for the caller.

What a module defines travels by name, so the module's state lives on in a rank between calls.
Lambdas, closures and what `__main__` defines travel by value, through cloudpickle.
"""

import contextlib
import functools
import importlib.util
import io
import marshal
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple, Self

import cloudpickle

from allreduce.testing import asserts

# pytest's exceptions that claim to be built in, and so would be copied in place of being named.
_OUTCOMES = {"Skipped": "pytest:skip.Exception", "Failed": "pytest:fail.Exception"}
_LOST = object()


class _Location(NamedTuple):
    """Where the caller has a module."""

    file: str | None  # None for a package without code.
    submodule_folders: list[str] | None
    is_rewritten: bool  # By pytest, for its `assert`s.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no types.
    """A pickler that records the modules which its pickle may name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, CodeType):  # cloudpickle would drop its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, type) and item.__module__ == "builtins" and item.__name__ in _OUTCOMES:
            return pkgutil.resolve_name, (_OUTCOMES[item.__name__],)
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
        file, folders, is_rewritten = self.locations[name]
        if file is None:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = folders or []
            return spec
        loader = asserts.import_hook() if is_rewritten else None
        return importlib.util.spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders
        )


class PackedException(NamedTuple):
    """An exception or a warning, in a form that arrives even if pickle fails it."""

    name: str  # Of its class.
    text: str
    whole: bytes | None  # None, here and below, for what cannot be pickled.
    classes: list[bytes | None]  # Its own, and then its bases.
    attributes: dict[str, bytes | None]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        classes = [
            _try_pack(each) for each in type(error).__mro__ if issubclass(each, BaseException)
        ]
        attributes = {name: _try_pack(value) for name, value in vars(error).items()}
        return cls(type(error).__name__, _text_of(error), _try_pack(error), classes, attributes)

    def unpack(self) -> BaseException:
        """Return the exception, or else one with its name, its text and all that could travel."""
        whole = _try_unpack(self.whole)
        # Pickle calls the class with `args`, which not every `__init__` takes for what they are.
        if isinstance(whole, BaseException) and _text_of(whole) == self.text:
            return whole
        attributes = {name: _try_unpack(packed) for name, packed in self.attributes.items()}
        arrived = {name: value for name, value in attributes.items() if value is not _LOST}
        for kind in map(_try_unpack, self.classes):
            with contextlib.suppress(TypeError):  # It cannot be made, so a base must do.
                if kind is not _LOST:
                    return self._rebuild(kind, arrived)
        return self._rebuild(BaseException, arrived)

    def _rebuild(self, kind: type[BaseException], attributes: dict[str, Any]) -> BaseException:
        """Make an instance without `__init__`, of a subclass if it would not read the same."""
        members = {"__str__": lambda _: self.text, "__module__": kind.__module__}
        subclass: type[BaseException] = type(self.name, (kind,), members)
        for each in (kind, subclass):
            error = each.__new__(each)
            error.args = (self.text,)
            vars(error).update(attributes)
            if (each.__name__, _text_of(error)) == (self.name, self.text):
                break
        return error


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


def pack(item: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(item)
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)


def _try_pack(item: object) -> bytes | None:
    try:
        return pack(item)
    except Exception:
        return None


def _try_unpack(packed: bytes | None) -> Any:
    """Return what was packed, or `_LOST`."""
    # Importing MPI starts it, which an exception of MPI's must not do to the caller.
    if packed is None or (b"mpi4py.MPI" in packed and "mpi4py.MPI" not in sys.modules):
        return _LOST
    try:
        return unpack(packed)
    except Exception:
        return _LOST


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"  # As a traceback has it.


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
    loader = attributes.get("__loader__")
    is_rewritten = loader is not None and loader is asserts.import_hook()
    folders = None if folders is None else list(folders)
    return _Location(attributes.get("__file__"), folders, is_rewritten)


def _is_source(file: str | None) -> bool:
    return file is not None and file.endswith(".py") and Path(file).is_file()
