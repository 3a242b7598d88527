"""A rank that makes verified steps until a file tells it to stop, and logs each commit.

Arguments: the folder for the logs, the device, the timeout, and the paths, joined by commas.
"""

import json
import os
import random
import sys
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np

import allreduce

folder, device, timeout, paths = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4]
log = os.open(folder / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
xp = import_module("numpy" if device == "cpu" else "cupy")
LARGE = 90_000  # Elements for each rank, which take the Simple protocol.


def note(**fields):
    os.write(log, f"{json.dumps(fields)}\n".encode())


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def call(pipe, step, kind, path, count):
    """Make a call. Return its result, and what that must be if the commit returns True."""
    rank, size, root = pipe.rank, pipe.size, step % pipe.size
    ramp = np.arange(size * count, dtype=np.float32) % 251
    rows = np.array([ramp + (member + step) % 97 for member in pipe.members])
    own, total = slice(rank * count, (rank + 1) * count), rows.sum(0)
    x, part = xp.array(rows[rank]), xp.zeros(count, np.float32)
    whole = xp.zeros_like(x)
    match kind:
        case "allreduce":
            return pipe.allreduce(x, path=path), total
        case "async":
            return pipe.allreduce_async(x, path=path).wait(), total
        case "many":
            return pipe.allreduce_many([x, part], path=path)[0], total
        case "broadcast":
            return pipe.broadcast(x, root, path=path), rows[root]
        case "allgather":
            return pipe.allgather(x[:count], whole, path=path), rows[:, :count].ravel()
        case "reduce_scatter":
            return pipe.reduce_scatter(x, part, path=path), total[own]
    path = path if path in ("nccl", "mpi") else "auto"
    match kind:
        case "reduce":
            return pipe.reduce(x, root=root, path=path), total if rank == root else rows[rank]
        case "alltoall":
            return pipe.alltoall(x, whole, path=path), rows[:, own].ravel()
        case "scatter":
            return pipe.scatter(x, part, root=root, path=path), rows[root, own]
        case "gather":
            pipe.gather(x[:count], whole, root=root, path=path)
            return whole, rows[:, :count].ravel() * (rank == root)
        case "scalar":
            return np.array(pipe.allreduce(float(rows[rank, 0]))), total[0]
        case "split":
            with pipe.split(rank % 2) as half:
                return half.allreduce(x), rows[rank % 2 :: 2].sum(0)
    pipe.barrier()
    return x, rows[rank]


KINDS = "allreduce async many broadcast allgather reduce_scatter reduce alltoall scatter gather"
KINDS = [*KINDS.split(), "scalar", "barrier"] * 8 + ["split"]

weights, counts = xp.zeros(300, np.float32), np.zeros(3, np.int64)
step, sum_of_steps, commits = (counts[index, ...] for index in range(3))
note(event="starts")
try:
    where = "cpu" if device == "cpu" else None
    pipe = allreduce.Pipeline(device=where, timeout=timeout, elastic=True, state=[weights, counts])
except allreduce.AllreduceError as error:
    note(event="fails", error=repr(error))
    raise SystemExit(3) from None
with pipe:
    member = pipe.members[pipe.rank]
    commits += commits > 0  # That at which it has joined.
    gradient = pipe.empty(weights.shape, np.float32)
    while True:
        draw = random.Random(int(step))
        choice = draw.choice(KINDS), draw.choice(paths.split(",")), draw.choice([5, 5, LARGE])
        result, wanted = call(pipe, int(step), *choice)
        gradient[...] = xp.asarray(
            np.random.default_rng([member, int(step)]).random(300, np.float32)
        )
        gradient[0] = float((folder / "stop").exists())
        pipe.allreduce(gradient)
        try:
            answer = pipe.commit()
        except allreduce.PeerLostError as error:
            note(event="fails", error=repr(error))
            raise SystemExit(3) from None
        commits += 1
        if answer:
            weights += gradient
            step += 1
            sum_of_steps += step
        note(
            event="commit",
            member=member,
            commit=int(commits),
            answer=answer,
            members=pipe.members,
            step=int(step),
            sum_of_steps=int(sum_of_steps),
            weights=zlib.crc32(on_host(weights).tobytes()),
            is_right=not answer or bool((on_host(result) == wanted).all()),
            call=choice,
        )
        if answer and weights[0] > 0:
            break
note(event="ends")
