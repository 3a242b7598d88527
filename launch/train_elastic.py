"""Trains a PyTorch model while ranks die and others join, with no checkpoint.

    allreduce run --elastic --respawn 5 -n 4 train_elastic.py

Kill any of the processes that it names, or stop one. The rest go on, and a replacement takes the
weights and the optimizer from them. Every step has the same batch, however many ranks share it.
"""

import argparse
import os
import zlib

import torch
from torch import nn

import allreduce

INPUTS, HIDDEN, CLASSES, BATCH = 32, 256, 10, 512


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=20_000, help="in all (20000)")
    parser.add_argument("--timeout", type=float, default=30, help="seconds to drop a rank (30)")
    return parser.parse_args()


def choose_device() -> torch.device:
    """The state must be on the GPU before the pipeline is created."""
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
        return torch.device("cpu")
    return torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")) % torch.cuda.device_count())


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return every tensor that a step changes. An optimizer makes its own at its first step."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return [*model.state_dict().values(), *moments]


def main() -> None:
    flags, device = read_flags(), choose_device()
    torch.manual_seed(0)  # The ranks that begin the job must begin alike.
    teacher = torch.randn(INPUTS, CLASSES)
    model = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES))
    optimizer = torch.optim.Adam(model.to(device).parameters())
    step = torch.tensor(0)
    state = [step, *state_of(model, optimizer)]

    where = "cpu" if device.type == "cpu" else device.index
    with allreduce.Pipeline(device=where, timeout=flags.timeout, elastic=True, state=state) as pipe:
        member = pipe.members[pipe.rank]
        print(f"member {member} is process {os.getpid()}, and begins at step {int(step)}\n", end="")
        while step < flags.steps:
            batch = torch.randn(BATCH, INPUTS, generator=torch.Generator().manual_seed(int(step)))
            inputs = batch[pipe.rank :: pipe.size]
            labels = (inputs @ teacher).argmax(1).to(device)
            outputs = model(inputs.to(device))
            loss = nn.functional.cross_entropy(outputs, labels, reduction="sum") / BATCH
            optimizer.zero_grad()
            loss.backward()
            pipe.allreduce_many([loss.detach(), *(each.grad for each in model.parameters())])

            if pipe.commit():
                optimizer.step()
                step += 1
                if pipe.rank == 0 and (step % 500 == 0 or step == flags.steps):
                    print(f"step {int(step):5}  loss {loss.item():.4f}  members {pipe.members}")

    digest = zlib.crc32(b"".join(each.cpu().numpy().tobytes() for each in state))
    print(f"member {member} ends at step {int(step)} with state {digest:08x}\n", end="")


if __name__ == "__main__":
    main()
