"""Forwards to arena.py, for tests/faults/test_chaos.py."""

from allreduce.diagnostics.soak.arena import SoakPatterns as Tapes

__all__ = ["Tapes"]
