"""The keys of a config.json or of a GGUF file's metadata, checked as they are taken."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allreduce.errors import ModelError

SMALLEST, LARGEST = 1e-30, 1e30  # Such a number and its inverse fit a float32.

_short = reprlib.Repr()
_short.maxstring, _short.maxlevel = 80, 1
quoted = _short.repr  # Keeps what a file says to one short line.


@dataclass(frozen=True)
class Settings:
    """A key that is absent or null has its default, and without a default it is an error."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # Of the keys, in messages.

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        value: int = self._take(key, default, "a positive integer", int)
        if not 0 < value < 1 << 31:
            raise self.error(key, "not a positive integer of 31 bits", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._take(key, default, "a number", int, float)
        if not SMALLEST <= value <= LARGEST:
            raise self.error(key, f"not a number from {SMALLEST} to {LARGEST}", value)
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self._take(key, False, "true or false", bool))

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value: str = self._take(key, default, "a string", str)
        if value not in supported:
            raise self.error(key, f"which is not supported (only {', '.join(supported)})", value)
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.path, self._take(key, {}, "an object", dict), f"{self.prefix}{key}.")

    def refuse(self, key: str, feature: str, *, unless: Any = None) -> None:
        """Raise if the key asks for a feature, without which the results would be wrong."""
        if key in self and self.values[key] != unless:
            raise self.error(key, f"but there is no support for {feature}", self.values[key])

    def error(self, key: str, complaint: str, value: Any) -> ModelError:
        return ModelError(f"{self.path}: {self.prefix}{key} is {quoted(value)}, {complaint}")

    def _take(self, key: str, default: Any, description: str, *types: type) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            raise ModelError(f"{self.path}: {self.prefix}{key} is missing")
        if type(value) not in types:  # Not `isinstance`, for which True is an integer.
            raise self.error(key, f"not {description}", value)
        return value
