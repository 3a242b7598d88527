"""The ways to train a model on many ranks: DDP, FSDP2 and expert parallelism."""

import copy
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from allreduce.bench.torch.context import TorchContext
from allreduce.bench.torch.experts import Experts, MixtureOfExperts
from allreduce.bench.torch.models import Model, batch_of
from allreduce.bench.torch.shapes import Parallelism
from allreduce.torch import ddp_hook, use_symmetric_memory

Tensors = dict[str, torch.Tensor]  # By the names of a model's parameters.

# Over a gradient's largest element. A GPU adds in no fixed order, in the backward pass too.
_F32_ROUNDING = 1e-3
_BF16_ROUNDING = 2**-6


class Trainer:
    """One copy of a model with its optimizer, which trains in one process group.

    This one replicates it by DDP, and its subclasses divide it.
    """

    rounding = _F32_ROUNDING  # How far right gradients may differ.

    def __init__(
        self, context: TorchContext, model: Model, group: dist.ProcessGroup | None
    ) -> None:
        """Copy the model. Collective. With no `group` it does the same arithmetic alone."""
        self._context = context
        self._model = copy.deepcopy(model)
        self._forward = self._parallelize(group)
        self._optimizer = self._model.make_optimizer()
        self._batch = batch_of(context.rank, model, context.device)
        context.synchronize()

    def use_wire(self, wire: str) -> None:
        """Send the gradients of DDP in a lossy format."""
        state = {"group": self._forward.process_group, "wire": wire}
        self._forward.register_comm_hook(state, ddp_hook)

    def use_symmetric_memory(self) -> None:
        use_symmetric_memory(self._forward)

    def train(self, steps: int) -> float:
        """Take some steps, and return the milliseconds of one. The device is idle at the end."""
        autocasts = self._autocasts()
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            with torch.autocast(self._context.device.type, torch.bfloat16, enabled=autocasts):
                loss = self._forward(*self._batch)
            loss.backward()
            self._optimizer.step()
        self._context.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    def gradients(self) -> Tensors:
        """Return this rank's part of the gradients, without changing the weights. Collective."""
        self._backpropagate(self._forward, self._context.rank)
        return _gradients_of(self._model)

    def plain_gradients(self, model: Model, rank: int) -> Tensors:
        """Return the whole gradients of a rank's batch, from an undivided model."""
        self._backpropagate(model, rank)
        return _gradients_of(model)

    def own_part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """Return what this rank holds of a parameter, or of its gradient."""
        return whole

    def shared_weights(self) -> list[torch.Tensor]:
        """Return the weights that must be the same on all ranks. Collective."""
        return list(self._model.parameters())

    def _parallelize(self, group: dist.ProcessGroup | None) -> nn.Module:
        """Prepare the model for a group, and return the module that a step calls."""
        if group is None:
            return self._model
        return DistributedDataParallel(
            self._model, process_group=group, gradient_as_bucket_view=True
        )

    def _autocasts(self) -> bool:
        return self._context.on_gpu and self._model.autocasts

    def _backpropagate(self, module: nn.Module, rank: int) -> None:
        """Compute the gradients of a rank's batch for the check."""
        module.zero_grad()
        self._checked_loss(module, rank).backward()
        self._context.synchronize()

    def _checked_loss(self, module: nn.Module, rank: int) -> torch.Tensor:
        """Return the loss of a rank's batch, computed so that two runs agree closely."""
        # No autocast: two runs on a GPU would then differ by enough to hide a fault.
        return module(*batch_of(rank, self._model, self._context.device))


class _DividingTrainer(Trainer):
    """A trainer whose ranks hold shards of weights. It sends BF16, and so is checked in BF16."""

    rounding = _BF16_ROUNDING

    def _checked_loss(self, module: nn.Module, rank: int) -> torch.Tensor:
        # Fused attention adds in no fixed order, and BF16 would magnify the differences.
        with sdpa_kernel(SDPBackend.MATH):
            return super()._checked_loss(module, rank)

    def _own_shard(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's rows, as `fully_shard` divides them."""
        rows = -(-len(whole) // self._context.size)
        return whole[self._context.rank * rows :][:rows]


class FsdpTrainer(_DividingTrainer):
    """Shards each block, and the rest of the model, by FSDP2."""

    def gradients(self) -> Tensors:
        return {name: gradient.to_local() for name, gradient in super().gradients().items()}

    def plain_gradients(self, model: Model, rank: int) -> Tensors:
        return super().plain_gradients(model.bfloat16(), rank)

    def own_part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        return self._own_shard(whole)

    def shared_weights(self) -> list[torch.Tensor]:
        for module in self._sharded_modules():
            module.unshard()
        return super().shared_weights()

    def _parallelize(self, group: dist.ProcessGroup | None) -> nn.Module:
        mesh = DeviceMesh.from_group(group or dist.group.WORLD, self._context.device.type)
        _shard(self._model, mesh)
        if group is None:
            for module in self._sharded_modules():
                module.set_custom_all_gather(_LocalAllGather())
                module.set_custom_reduce_scatter(_LocalReduceScatter())
        return self._model

    def _autocasts(self) -> bool:
        return False  # FSDP2 casts the weights.

    def _sharded_modules(self) -> list[FSDPModule]:
        return [module for module in self._model.modules() if isinstance(module, FSDPModule)]


def _shard(model: Model, mesh: DeviceMesh) -> None:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


class _LocalCollective:
    """Stands in for a collective of FSDP2. It fills the output, since garbage could hold NaNs."""

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _LocalAllGather(_LocalCollective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: object
    ) -> None:
        for shard in output_tensor.split(len(input_tensor)):
            shard.copy_(input_tensor)


class _LocalReduceScatter(_LocalCollective):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        **_: object,
    ) -> None:
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


class ExpertTrainer(_DividingTrainer):
    """Divides the experts among the ranks, and replicates the other weights by DDP."""

    def own_part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        return self._own_shard(whole) if name in self._expert_names() else whole

    def shared_weights(self) -> list[torch.Tensor]:
        experts = self._expert_names()
        return [weights for name, weights in self._model.named_parameters() if name not in experts]

    def _parallelize(self, group: dist.ProcessGroup | None) -> nn.Module:
        size = self._context.size
        for layer in _mixtures_in(self._model):
            layer.group = group
            for name, whole in list(layer.experts.named_parameters()):
                own = nn.Parameter(self._own_shard(whole).detach().clone())
                # An expert gets the sum of all ranks' gradients, where DDP takes their average.
                own.register_hook(lambda gradient: gradient / size)
                layer.experts.register_parameter(name, own)
        # DDP has no public way to leave parameters out.
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            self._model, self._expert_names()
        )
        return super()._parallelize(group)

    def _autocasts(self) -> bool:
        return True

    def _checked_loss(self, module: nn.Module, rank: int) -> torch.Tensor:
        # A last bit could change a router's choice, and with it two experts' gradients.
        generator = torch.Generator().manual_seed(rank)
        for layer in _mixtures_in(module):
            layer.random_routing = generator
        with torch.autocast(self._context.device.type, torch.bfloat16):
            loss = super()._checked_loss(module, rank)
        for layer in _mixtures_in(module):
            layer.random_routing = None
        return loss

    def _expert_names(self) -> list[str]:
        return [
            name
            for prefix, module in self._model.named_modules()
            if isinstance(module, Experts)
            for name, _ in module.named_parameters(prefix)
        ]


def _mixtures_in(model: nn.Module) -> list[MixtureOfExperts]:
    return [module for module in model.modules() if isinstance(module, MixtureOfExperts)]


def _gradients_of(model: Model) -> Tensors:
    return {name: weights.grad for name, weights in model.named_parameters()}


TRAINERS: dict[Parallelism, type[Trainer]] = {
    Parallelism.DDP: Trainer,
    Parallelism.FSDP: FsdpTrainer,
    Parallelism.EXPERT: ExpertTrainer,
}
