"""Data-parallel training in CuPy or NumPy: `mpirun -n 2 python train_data_parallel.py`.

A small network learns to imitate a random function. Each rank computes gradients on its own
batches, and one allreduce a step averages them.
"""

from importlib import import_module
from typing import Any

import numpy as np
from mpi4py import MPI

import allreduce

INPUTS, HIDDEN, BATCH, STEPS, RATE = 16, 64, 128, 300, 0.2


def layers(flat: Any) -> tuple[Any, Any]:
    """View one flat array as both layers, so that all gradients travel in one call."""
    return flat[HIDDEN:].reshape(INPUTS, HIDDEN), flat[:HIDDEN]


with allreduce.Pipeline(MPI.COMM_WORLD) as pipe:
    xp = import_module("numpy" if pipe.device == "cpu" else "cupy")
    if pipe.device != "cpu":
        xp.cuda.Device(pipe.device).use()

    shared, own = np.random.default_rng(0), np.random.default_rng(1 + pipe.rank)
    teacher = xp.asarray(shared.standard_normal(INPUTS, np.float32) / 4)
    weights = xp.asarray(shared.standard_normal((INPUTS + 1) * HIDDEN, np.float32) / 8)
    gradients = pipe.empty(weights.shape, weights.dtype)
    (first, second), (first_gradient, second_gradient) = layers(weights), layers(gradients)

    for step in range(STEPS + 1):
        inputs = xp.asarray(own.standard_normal((BATCH, INPUTS), np.float32))
        hidden = xp.tanh(inputs @ first)
        error = hidden @ second - xp.tanh(inputs @ teacher)
        second_gradient[...] = hidden.T @ error / BATCH
        first_gradient[...] = inputs.T @ (xp.outer(error, second) * (1 - hidden**2)) / BATCH

        pipe.allreduce(gradients, "avg")
        weights -= RATE * gradients

        if step % 50 == 0:
            loss = pipe.allreduce(xp.mean(error**2, keepdims=True), "avg")
            pipe.synchronize()
            if pipe.rank == 0:
                print(f"step {step:3}  loss {float(loss[0]):.4f}")

    # Every rank got the same bits at every step, so the copies have not drifted apart.
    copies = MPI.COMM_WORLD.gather(weights.tobytes())
    if copies:
        print("all ranks have", "the same weights" if len(set(copies)) == 1 else "DRIFTED APART")
