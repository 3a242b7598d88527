"""Benchmarks through `torch.distributed`. Only `shapes` and `report` load without PyTorch."""
