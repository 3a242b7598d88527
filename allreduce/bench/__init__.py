"""The benchmarks, and the harness and report that they share.

The harness: `ranks` says where the ranks run, `context` is those of one process, `timers` has the
clocks, `samples` makes a figure and its spread of their times, and `trial` verifies a row of
`collectives` on arrays from `patterns`. `skew` has counts that change, and `writes` the kernel
that may come before each call. `report` makes every benchmark's table and JSON.

The benchmarks: `sweep` (collectives by size, against `baselines` and `rivals`), `ops`, `model`
and `torch`. `compare` reads saved sweeps. `nccl_calls` and `mpi_calls` bind those libraries' calls,
and `reductions` says which they lack.
"""
