"""Checks PyTorch's version, and looks up its private names."""

import importlib.util
import pkgutil
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

MIN_VERSION = "2.9.1"
MAX_CHECKED_VERSION = "2.14"  # Later ones are taken too, if they pass the checks below.

C10D = "torch.distributed.distributed_c10d"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _require_version() -> None:
    if _numbers(torch.__version__) < _numbers(MIN_VERSION):
        raise ImportError(
            f"allreduce.torch needs PyTorch {MIN_VERSION} or later, but {torch.__version__} is "
            f"installed; run: pip install 'torch>={MIN_VERSION}'"
        )


def unsupported(missing: str) -> str:
    return (
        f"allreduce.torch cannot work with PyTorch {torch.__version__}, which lacks {missing}. "
        f"Upgrade allreduce, or install a PyTorch from {MIN_VERSION} to {MAX_CHECKED_VERSION}: "
        f"pip install 'torch=={MAX_CHECKED_VERSION}.*'"
    )


def require(path: str) -> Any:
    """Return the object at "module:attribute.attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise ImportError(unsupported(f"`{path.replace(':', '.')}`")) from error


def require_members(owner: str, *names: str) -> None:
    for name in names:
        require(f"{owner}.{name}")


def require_function(module: str, qualified_name: str, *variables: str) -> str:
    """Check that a module defines a function with these local variables. Return its frames' name.

    It reads the module's code, so it sees through decorators and a program's patches, and does not
    import the module.
    """
    path = f"{module}.{qualified_name}"
    code = _functions_of(module).get(qualified_name)
    if code is None:
        raise ImportError(unsupported(f"the function `{path}`"))
    for variable in variables:
        if variable not in code.co_varnames + code.co_cellvars:
            raise ImportError(unsupported(f"the local variable `{variable}` of `{path}`"))
    return code.co_name


def _functions_of(module: str) -> dict[str, CodeType]:
    def nested_in(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from nested_in(constant)

    try:
        spec: Any = importlib.util.find_spec(module)
    except ModuleNotFoundError:  # Its package is gone too.
        return {}
    codes = nested_in(spec.loader.get_code(module)) if spec else ()
    return {code.co_qualname: code for code in codes}


VERSION = _numbers(torch.__version__)
_require_version()  # First, since an old PyTorch lacks much of what follows.
if not torch.distributed.is_available():
    raise ImportError(
        f"allreduce.torch needs torch.distributed, and PyTorch {torch.__version__} was built "
        "without it; install a build that has it"
    )
