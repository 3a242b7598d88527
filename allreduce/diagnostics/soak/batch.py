"""Forwards to arena.py, for tests/faults/test_chaos.py."""

from allreduce.diagnostics.soak.arena import lay_out, room_for

__all__ = ["lay_out", "room_for"]
