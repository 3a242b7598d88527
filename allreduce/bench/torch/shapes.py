"""The shapes of the models that the DDP benchmark trains, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TransformerShape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int  # The tokens of a sequence.
    batch: int  # The sequences of a rank.


@dataclass(frozen=True)
class PerceptronShape:
    layers: int
    width: int
    batch: int


@dataclass(frozen=True)
class RecommenderShape:
    tables: int
    rows: int
    width: int
    batch: int


DdpShape = TransformerShape | PerceptronShape | RecommenderShape

MODELS: dict[str, DdpShape] = {
    "gpt2": TransformerShape(
        layers=12, width=768, heads=12, vocabulary=50_257, length=1024, batch=4
    ),
    "wide": PerceptronShape(layers=6, width=4096, batch=32),
    "tables": RecommenderShape(tables=4, rows=1 << 19, width=128, batch=1024),
    "tiny": TransformerShape(layers=2, width=64, heads=2, vocabulary=256, length=16, batch=4),
}
