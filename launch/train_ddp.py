"""Trains a small transformer on Python's own language reference, a byte at a time.

    torchrun --nproc-per-node 2 --max-restarts 3 train_ddp.py
    mpirun -n 2 python train_ddp.py

It runs on GPUs or the CPU, and goes on from its checkpoint if there is one.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import allreduce.torch  # Registers the backend.

BYTES, CONTEXT, WIDTH, HEADS, LAYERS = 256, 64, 128, 4, 2


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.bytes(text) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=300, help="in all (300)")
    parser.add_argument("--batch", type=positive, default=16, help="passages a rank and step (16)")
    parser.add_argument("--every", type=positive, default=25, help="steps between saves (25)")
    parser.add_argument("--checkpoint", type=Path, default="train_ddp.pt", help="(train_ddp.pt)")
    parser.add_argument("--wire", choices=("bf16", "q8_0", "q4"), help="compress, with feedback")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def draw_passages(text: torch.Tensor, count: int, step: int) -> torch.Tensor:
    """They depend on the step alone, so a resumed run reads what the first would have."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (dist.get_world_size(), count), generator=generator)
    return text[starts[dist.get_rank(), :, None] + torch.arange(CONTEXT + 1)]


def load(file: Path) -> Any:
    """Only rank 0 needs to see the file."""
    is_there = dist.get_rank() == 0 and file.exists()
    found = [torch.load(file, map_location="cpu") if is_there else None]
    dist.broadcast_object_list(found)
    return found[0]


def gather_feedback(network: nn.Module) -> list[Any]:
    """Each rank has its own."""
    feedback = [None] * dist.get_world_size()
    dist.all_gather_object(feedback, allreduce.torch.feedback_state_dict(network))
    return feedback


def save(state: dict[str, Any], file: Path) -> None:
    dist.barrier()  # It raises a fault of the GPU's queued calls, so no spoilt weights are saved.
    if dist.get_rank() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f"{file.name}.partial")
        torch.save(state, partial)
        partial.replace(file)


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(flags: argparse.Namespace, device: torch.device) -> None:
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    torch.manual_seed(0)
    network = Transformer().to(device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    done = 0
    if state := load(flags.checkpoint):
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        if feedback := state.get("feedback"):
            own = feedback[dist.get_rank() % len(feedback)]  # The job may have grown.
            allreduce.torch.load_feedback_state_dict(network, own)
        done = state["step"]
        show(f"resuming from {flags.checkpoint}, after step {done} of {flags.steps}")
    model = DistributedDataParallel(network)
    if flags.wire:
        model.register_comm_hook({"wire": flags.wire, "feedback": True}, allreduce.torch.ddp_hook)

    for step in range(done + 1, flags.steps + 1):
        passages = draw_passages(text, flags.batch, step).to(device)
        guesses = model(passages[:, :-1])
        loss = nn.functional.cross_entropy(guesses.flatten(0, 1), passages[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step in (1, flags.steps) or step % flags.every == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            if flags.wire:
                state["feedback"] = gather_feedback(network)
            save(state | {"step": step}, flags.checkpoint)
            show(f"step {step:4}  loss {mean.item():.4f}")


def main() -> None:
    flags = read_flags()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # As torchrun does, since the ranks share the cores.

    dist.init_process_group("allreduce")
    show(f"training with {dist.get_world_size()} ranks on {device.type}")
    train(flags, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
