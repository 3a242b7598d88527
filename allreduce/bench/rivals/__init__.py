"""The baselines that work on registered memory of their own: NCCL's and PyTorch's.

`limits` says what each can take, `base` verifies and times one, and `nccl` and `pytorch` call the
libraries. Only `pytorch` needs its library to be imported.
"""
