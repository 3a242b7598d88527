"""Old names of `allreduce.diagnostics.doctor`, which only a test still imports."""
