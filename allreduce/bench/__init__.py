"""The benchmarks, and the harness and report that they share.

The harness: `ranks` says where the ranks run, `context` is those of one process, `timers` has the
clocks and the sampling, and `trial` verifies an allreduce on arrays from `patterns`.
`report` makes every benchmark's table and JSON.

The benchmarks: `sweep` (allreduce by size, against `baselines`), `ops`, `model` and `torch`.
`compare` reads saved sweeps.
"""
