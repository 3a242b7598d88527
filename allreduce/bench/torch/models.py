"""The training benchmark's models. Each makes its own data and optimizer, and returns its loss."""

import torch
from torch import nn
from torch.nn import functional

from allreduce.bench.torch.experts import MixtureOfExperts
from allreduce.bench.torch.shapes import (
    DecoderShape,
    PerceptronShape,
    RecommenderShape,
    Shape,
    TransformerShape,
)

Batch = tuple[torch.Tensor, torch.Tensor]  # Inputs and targets.

_LEARNING_RATE = 1e-4
_EMBEDDING_DEVIATION = 0.02  # GPT-2's. With PyTorch's 1, tied logits would saturate the softmax.
_ROPE_BASE = 10_000.0


class Transformer(nn.Module):  # type: ignore[misc]
    """A decoder like GPT-2, whose token embeddings are also its output layer."""

    autocasts = True

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.empty(shape.length, shape.width))
        self.blocks = nn.Sequential(*(_Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        for embeddings in (self.tokens.weight, self.positions):
            nn.init.normal_(embeddings, std=_EMBEDDING_DEVIATION)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.blocks(self.tokens(inputs) + self.positions))
        logits = functional.linear(hidden, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def draw_batch(self, generator: torch.Generator) -> Batch:
        shape = self.shape
        text = torch.randint(shape.vocabulary, (shape.batch, shape.length + 1), generator=generator)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), _LEARNING_RATE, fused=self.positions.is_cuda)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.attention_in(hidden).chunk(3, dim=-1)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Perceptron(nn.Module):  # type: ignore[misc]
    """A stack of wide linear layers: many weights, and little arithmetic."""

    autocasts = False

    def __init__(self, shape: PerceptronShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.Sequential()
        for _ in range(shape.layers):
            self.layers.extend([nn.Linear(shape.width, shape.width), nn.Tanh()])

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(self.layers(inputs), targets)

    def draw_batch(self, generator: torch.Generator) -> Batch:
        inputs, targets = torch.randn(2, self.shape.batch, self.shape.width, generator=generator)
        return inputs, targets

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), _LEARNING_RATE)


class Recommender(nn.Module):  # type: ignore[misc]
    """Tables of embeddings. A step reads few of their rows, but sends the gradients of all."""

    autocasts = False

    def __init__(self, shape: RecommenderShape) -> None:
        super().__init__()
        self.shape = shape
        self.tables = nn.ModuleList(
            nn.Embedding(shape.rows, shape.width) for _ in range(shape.tables)
        )
        self.head = nn.Linear(shape.tables * shape.width, 1)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        found = [table(rows) for table, rows in zip(self.tables, inputs, strict=True)]
        return functional.mse_loss(self.head(torch.cat(found, 1)), targets)

    def draw_batch(self, generator: torch.Generator) -> Batch:
        shape = self.shape
        inputs = torch.randint(shape.rows, (shape.tables, shape.batch), generator=generator)
        return inputs, torch.randn(shape.batch, 1, generator=generator)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), _LEARNING_RATE)


class Decoder(nn.Module):  # type: ignore[misc]
    """Some blocks of a decoder like Llama, whose feed-forward networks may be mixtures of experts.

    It maps hidden states to hidden states: beside so few blocks, a vocabulary would weigh too much.
    """

    autocasts = True

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.shape = shape
        self.blocks = nn.ModuleList(_DecoderBlock(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = inputs.to(self.norm.weight.dtype)
        rotations = _rope_rotations(self.shape, hidden.device)
        for block in self.blocks:
            hidden = block(hidden, rotations)
        return functional.mse_loss(self.norm(hidden).float(), targets.float())

    def draw_batch(self, generator: torch.Generator) -> Batch:
        size = 2, self.shape.batch, self.shape.length, self.shape.width
        inputs, targets = torch.randn(size, generator=generator).bfloat16()
        return inputs, targets

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), _LEARNING_RATE, fused=self.norm.weight.is_cuda)


class _DecoderBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.attention_in = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False)
        )
        self.attention_out = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(width),
            MixtureOfExperts(width, shape.inner_width, shape.router)
            if shape.router
            else _SwiGlu(width, shape.inner_width),
        )

    def forward(self, hidden: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, self.heads, -1)).unbind(2)
        parts = _rope(query, rotations), _rope(key, rotations), value
        attended = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts), is_causal=True
        )
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class _SwiGlu(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_and_up = nn.Linear(width, 2 * inner_width, bias=False)
        self.down = nn.Linear(inner_width, width, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_and_up(hidden).chunk(2, dim=-1)
        return self.down(functional.silu(gate) * up)


def _rope_rotations(shape: DecoderShape, device: torch.device) -> torch.Tensor:
    """Return a complex factor for each position, and for each pair of a head's elements."""
    pairs = shape.width // shape.heads // 2
    frequencies = _ROPE_BASE ** (torch.arange(pairs, device=device) / -pairs)
    angles = torch.arange(shape.length, device=device).view(-1, 1, 1) * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def _rope(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(heads.dtype)


Model = Transformer | Perceptron | Recommender | Decoder
_MODELS: dict[type, type[Model]] = {
    TransformerShape: Transformer,
    PerceptronShape: Perceptron,
    RecommenderShape: Recommender,
    DecoderShape: Decoder,
}


def build_model(shape: Shape, device: torch.device) -> Model:
    """Return a model with the same weights on every rank."""
    torch.manual_seed(0)
    # On the CPU, since GPUs of different models draw different numbers.
    model = _MODELS[type(shape)](shape)  # type: ignore[arg-type]
    model.to(device)
    return model


def batch_of(rank: int, model: Model, device: torch.device) -> Batch:
    """Return a rank's batch. Any rank can make any other's."""
    inputs, targets = model.draw_batch(torch.Generator().manual_seed(1 + rank))
    return inputs.to(device), targets.to(device)
