"""The benchmarks that go through `torch.distributed`. Only `shapes` loads without PyTorch."""
