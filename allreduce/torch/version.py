"""Refuses, when it is imported, a PyTorch that is too old for the other modules."""

import re

import torch

MIN_VERSION = "2.9.1"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


if _numbers(torch.__version__) < _numbers(MIN_VERSION):
    raise ImportError(
        f"allreduce.torch needs PyTorch {MIN_VERSION} or later, but {torch.__version__} is "
        f"installed; run: pip install 'torch>={MIN_VERSION}'"
    )
