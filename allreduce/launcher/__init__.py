"""Starts the ranks of a job on this machine, supervises them, and cleans up after them."""
