"""The keys under "tokenizer." in a GGUF file's metadata, each checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allreduce.errors import ModelError


@dataclass(frozen=True)
class Fields:
    source: str
    metadata: Mapping[str, Any]

    def one(self, key: str, kind: type, default: Any = None) -> Any:
        """Without a default, the key is required."""
        value = self.metadata.get(f"tokenizer.{key}", default)
        if type(value) is not kind:
            raise self.error(
                key, "is missing" if value is None else f"must be of type {kind.__name__}"
            )
        return value

    def many(self, key: str, *kinds: type, count: int | None = None) -> list[Any]:
        values: list[Any] = self.one(key, list)
        if not set(map(type, values)) <= set(kinds):
            raise self.error(key, f"must be a list of {kinds[0].__name__}")
        if count not in (None, len(values)):
            raise self.error(key, f"has {len(values)} values for {count} tokens")
        return values

    def has(self, key: str) -> bool:
        return f"tokenizer.{key}" in self.metadata

    def error(self, key: str, fault: str) -> ModelError:
        return ModelError(f"{self.source}: tokenizer.{key} {fault}")
