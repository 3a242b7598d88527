"""The checks of `allreduce doctor`: the installation and settings, then real pipelines."""
