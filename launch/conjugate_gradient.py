"""Conjugate gradients in CuPy or NumPy: `mpirun -n 3 python conjugate_gradient.py`.

Each rank holds some rows of a symmetric, positive definite matrix, and the same rows of every
vector. A comment beside each collective names the call of mpi4py that it replaces.
"""

import math
from importlib import import_module
from typing import Any

import numpy as np
from mpi4py import MPI

import allreduce

UNKNOWNS, TOLERANCE = 500, 1e-12


def make_problem() -> tuple[Any, Any]:
    """Return a matrix and a right-hand side."""
    generator = np.random.default_rng(0)
    factor = generator.standard_normal((UNKNOWNS, UNKNOWNS))
    return factor @ factor.T / UNKNOWNS + np.eye(UNKNOWNS), generator.standard_normal(UNKNOWNS)


def solve(pipe: allreduce.Pipeline, xp: Any, rows: Any, rhs: Any, counts: list[int]) -> Any:
    """Return this rank's part of the solution, given its rows and its right-hand side."""

    def dot(left: Any, right: Any) -> float:
        return pipe.allreduce(float(left @ right))  # comm.allreduce

    solution, residual, direction = xp.zeros_like(rhs), rhs.copy(), rhs.copy()
    whole_direction = xp.empty(UNKNOWNS)
    error = first_error = dot(residual, residual)
    for _ in range(UNKNOWNS):
        if math.sqrt(error) <= TOLERANCE * math.sqrt(first_error):
            return solution  # All ranks stop together, since their sums have the same bits.
        pipe.allgather(direction, whole_direction, counts=counts)  # comm.Allgatherv
        product = rows @ whole_direction
        step = error / dot(direction, product)
        solution += step * direction
        residual -= step * product
        previous_error, error = error, dot(residual, residual)
        direction = residual + error / previous_error * direction
    raise ArithmeticError(f"conjugate gradients did not converge in {UNKNOWNS} steps")


with allreduce.Pipeline(MPI.COMM_WORLD) as pipe:
    xp = import_module("numpy" if pipe.device == "cpu" else "cupy")
    if pipe.device != "cpu":
        xp.cuda.Device(pipe.device).use()

    counts = [len(part) for part in np.array_split(range(UNKNOWNS), pipe.size)]
    own = counts[pipe.rank]
    matrix = rhs = solution = None
    if pipe.rank == 0:
        problem = make_problem()
        matrix, rhs = map(xp.asarray, problem)
        solution = xp.empty(UNKNOWNS)

    # Counts are along the first axis, so the same ones serve a matrix and a vector.
    own_rows = pipe.scatter(matrix, xp.empty((own, UNKNOWNS)), counts=counts)  # comm.Scatterv
    own_rhs = pipe.scatter(rhs, xp.empty(own), counts=counts)
    pipe.gather(solve(pipe, xp, own_rows, own_rhs, counts), solution, counts=counts)  # comm.Gatherv
    pipe.synchronize()

    if pipe.rank == 0:
        difference = abs(solution - xp.asarray(np.linalg.solve(*problem))).max()
        print(f"rows of each rank: {counts}")
        print(f"largest difference from np.linalg.solve: {float(difference):.1e}")
