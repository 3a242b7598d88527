"""The models that the training benchmark times, and how each is parallelised, as plain data."""

import enum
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


@dataclass(frozen=True)
class RouterShape:
    experts: int  # Of a layer, on all ranks together.
    top_k: int


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    heads: int
    inner_width: int  # Of the feed-forward network, or of each expert.
    length: int
    batch: int
    router: RouterShape | None = None  # For a mixture of experts.


Shape = TransformerShape | PerceptronShape | RecommenderShape | DecoderShape


class Parallelism(enum.Enum):
    DDP = "DDP"
    FSDP = "FSDP2"
    EXPERT = "expert parallelism"


@dataclass(frozen=True)
class Workload:
    """A model, and the way in which the ranks share its training."""

    parallelism: Parallelism
    shape: Shape

    def problem(self, ranks: int, wire: str | None) -> str | None:
        """Return why it cannot be trained on so many ranks with this wire, if it cannot."""
        if wire and self.parallelism is not Parallelism.DDP:
            return f"--wire is only for DDP, and it uses {self.parallelism.value}"
        router = self.shape.router if isinstance(self.shape, DecoderShape) else None
        if router and router.experts % ranks:
            return f"its {router.experts} experts cannot be divided evenly among {ranks} ranks"
        return None


_GPT2 = TransformerShape(layers=12, width=768, heads=12, vocabulary=50_257, length=1024, batch=4)
_TINY = TransformerShape(layers=2, width=64, heads=2, vocabulary=256, length=16, batch=4)
_LLAMA = DecoderShape(layers=3, width=4096, heads=32, inner_width=11_008, length=512, batch=1)
_MOE = DecoderShape(
    layers=3,
    width=2048,
    heads=16,
    inner_width=768,
    length=1024,
    batch=4,
    router=RouterShape(experts=32, top_k=8),
)
_TINY_MOE = DecoderShape(
    layers=2,
    width=64,
    heads=2,
    inner_width=32,
    length=16,
    batch=4,
    router=RouterShape(experts=12, top_k=2),
)

MODELS = {
    "gpt2": Workload(Parallelism.DDP, _GPT2),
    "wide": Workload(Parallelism.DDP, PerceptronShape(layers=6, width=4096, batch=32)),
    "tables": Workload(
        Parallelism.DDP, RecommenderShape(tables=4, rows=1 << 19, width=128, batch=1024)
    ),
    "tiny": Workload(Parallelism.DDP, _TINY),
    "fsdp-gpt2": Workload(Parallelism.FSDP, _GPT2),
    "fsdp-llama": Workload(Parallelism.FSDP, _LLAMA),
    "fsdp-tiny": Workload(Parallelism.FSDP, _TINY),
    "moe": Workload(Parallelism.EXPERT, _MOE),
    "moe-tiny": Workload(Parallelism.EXPERT, _TINY_MOE),
}
