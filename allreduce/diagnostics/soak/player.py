"""Forwards to arena.py, for tests/faults/test_chaos.py."""

from allreduce.diagnostics.soak.arena import make_calls

__all__ = ["make_calls"]
