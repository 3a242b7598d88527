"""`ops.compile`: traces a function of ops, fuses them, plans their memory, and replays a graph.

A call goes through these files in turn:

- `compiled.py` has the compiled function, and its caches.
- `trace.py` runs the function on the arrays of `traced.py`, and records its ops.
- `program.py` turns a trace into steps, with `nodes.py`, `fusion.py` and `memory.py`.
- `executable.py` loads the steps on a device as actions, and `replay.py` runs those as CUDA graphs.
"""
