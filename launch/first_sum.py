"""Sum an array over all ranks: `mpirun -n 2 python first_sum.py`."""

from importlib import import_module

from mpi4py import MPI

import allreduce

with allreduce.Pipeline(MPI.COMM_WORLD) as pipe:
    xp = import_module("numpy" if pipe.device == "cpu" else "cupy")
    if pipe.device != "cpu":
        xp.cuda.Device(pipe.device).use()

    x = xp.full(4, pipe.rank + 1, dtype=xp.float32)
    pipe.allreduce(x)
    pipe.synchronize()  # On a GPU the call was only queued; this also raises any fault.

    choice = pipe.explain(x)
    print(f"rank {pipe.rank} of {pipe.size}: {x} by {choice.path} over {choice.transport}")
