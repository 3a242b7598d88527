"""Verified sweeps, their peers, their stored results, and plots."""
