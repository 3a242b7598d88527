"""The libraries that only models need, imported when they are first used."""

import importlib
from types import ModuleType

from allreduce.errors import ModelError


def require(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"models need the package {error.name or module_name}: pip install 'allreduce[models]'"
        ) from error
