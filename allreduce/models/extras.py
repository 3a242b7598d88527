"""The libraries that only models need, imported when they are first used."""

import importlib
from types import ModuleType

from allreduce.errors import ModelError


def require(module_name: str) -> ModuleType:
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise _advise(f"the package {error.name or module_name}") from error
    if module_name == "tokenizers" and not module.__version__.startswith("0."):
        raise _advise(f"tokenizers before 1.0, not {module.__version__}")
    return module


def _advise(need: str) -> ModelError:
    return ModelError(f"models need {need}: pip install 'allreduce[models]'")
