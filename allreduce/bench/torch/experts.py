"""A mixture-of-experts layer whose experts can be divided among ranks, as in Megatron."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from allreduce.bench.torch.shapes import RouterShape


class MixtureOfExperts(nn.Module):  # type: ignore[misc]
    """Sends each token to its top k of many SwiGLU experts, and drops none. It computes in BF16."""

    def __init__(self, width: int, inner_width: int, shape: RouterShape) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Linear(width, shape.experts, bias=False)
        self.experts = Experts(shape.experts, width, inner_width)
        # With no group, a rank's own experts stand in for those of every other rank.
        self.group: dist.ProcessGroup | None = None
        self.random_routing: torch.Generator | None = None  # If set, it chooses the experts.

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1).bfloat16()
        gates, choices = self._route(tokens)
        experts, order = choices.flatten().sort(stable=True)
        counts = experts.new_zeros(self.router.out_features)
        counts.index_add_(0, experts, torch.ones_like(experts))  # `bincount` would synchronise.
        rows = _Permute.apply(tokens.repeat_interleave(self.top_k, 0), order)
        rows = _Permute.apply(self._visit_experts(rows, counts), order.argsort())
        weighted = rows.unflatten(0, gates.shape) * gates.unsqueeze(-1)
        return weighted.sum(1, dtype=rows.dtype).view_as(hidden)

    def _route(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weights and the indices of each token's experts."""
        ranking = logits = self.router(tokens).float()
        if self.random_routing is not None:
            ranking = torch.rand(logits.shape, generator=self.random_routing).to(logits.device)
        choices = ranking.topk(self.top_k).indices
        return logits.gather(1, choices).softmax(1).to(tokens.dtype), choices

    def _visit_experts(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Dispatch rows that are sorted by expert, `counts` for each, and return their results."""
        sent = counts.view(-1, len(self.experts.down))  # By rank, and by its expert.
        received = self._all_to_all(sent)
        sends, receives = torch.stack([sent, received]).sum(2).tolist()  # The host waits here.
        rows = self._all_to_all(rows, sends, receives)
        return self._all_to_all(self.experts(rows, received), receives, sends)

    def _all_to_all(
        self, rows: torch.Tensor, sends: list[int] | None = None, receives: list[int] | None = None
    ) -> torch.Tensor:
        return rows if self.group is None else _AllToAll.apply(rows, sends, receives, self.group)


class Experts(nn.Module):  # type: ignore[misc]
    """The experts that one rank holds. Their weights are stacked, for grouped matmuls."""

    def __init__(self, count: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_and_up = _stacked_weights(count, 2 * inner_width, width)
        self.down = _stacked_weights(count, width, inner_width)

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Return the results of rows that come by rank and then by expert, as `counts` has them."""
        ranks, experts = counts.shape
        labels = torch.arange(experts, device=rows.device).repeat(ranks)
        labels = labels.repeat_interleave(counts.flatten(), output_size=len(rows))
        order = labels.argsort(stable=True)
        ends = counts.sum(0).cumsum(0).int()
        gate, up = _grouped_linear(_Permute.apply(rows, order), self.gate_and_up, ends).chunk(2, 1)
        results = _grouped_linear(functional.silu(gate) * up, self.down, ends)
        return _Permute.apply(results, order.argsort())


def _stacked_weights(count: int, outputs: int, inputs: int) -> nn.Parameter:
    bound = inputs**-0.5  # That of `nn.Linear`.
    return nn.Parameter(torch.empty(count, outputs, inputs).uniform_(-bound, bound))


def _grouped_linear(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    # It has a public name from PyTorch 2.10 on.
    grouped_mm = getattr(functional, "grouped_mm", None) or torch._grouped_mm
    return grouped_mm(rows, weights.to(rows.dtype).mT, offs=ends)


class _Permute(torch.autograd.Function):  # type: ignore[misc]
    """`rows[order]` for a permutation, whose gradient needs none of indexing's atomic adds."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        ctx.order = order
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(0, ctx.order.argsort()), None


class _AllToAll(torch.autograd.Function):  # type: ignore[misc]
    """`all_to_all_single`, whose gradient goes back the way that the rows came."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        sends: list[int] | None,
        receives: list[int] | None,
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        ctx.way_back = receives, sends, group
        output = rows.new_empty(sum(receives) if receives else len(rows), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), receives, sends, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
