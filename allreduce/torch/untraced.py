"""Keeps `torch.compile` out of our code, as it keeps out of a backend in C++."""

from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def untraced(kind: Class) -> Class:
    """For a class's methods, and all that they call. Unlike `torch.compiler.disable`, this costs a
    call nothing, and does not load the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(kind).values():
        if code := getattr(member, "__code__", None):
            frames.set_code_exec_strategy(code, never)
    return kind
