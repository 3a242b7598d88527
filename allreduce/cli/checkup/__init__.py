"""The checks of `allreduce doctor`."""
