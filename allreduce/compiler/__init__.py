"""`ops.compile`: traces a function of ops, fuses them, plans their memory, and replays a graph."""
