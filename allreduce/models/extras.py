"""Imports the packages of the `allreduce[models]` extra on first use, and wraps their errors."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from allreduce.errors import ModelError

_MAX_MESSAGE_CHARACTERS = 300


def require(module_name: str) -> ModuleType:
    """Import an optional package, or raise a `ModelError` that says how to install it."""
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise _install_error(f"the package {error.name or module_name}") from error
    if module_name == "tokenizers" and not module.__version__.startswith("0."):
        raise _install_error(f"tokenizers before 1.0, not {module.__version__}")
    return module


def _install_error(need: str) -> ModelError:
    return ModelError(f"models need {need}: pip install 'allreduce[models]'")


@contextlib.contextmanager
def wrap_errors(source: str) -> Iterator[None]:
    """Turn whatever the `tokenizers` library raises into a `ModelError` that names `source`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic of its Rust code is not even an Exception.
        raise ModelError(f"{source}: malformed tokenizer: {one_line(str(error))}") from error


def one_line(message: str) -> str:
    """Return a message as one short, printable line.

    It may quote a model's files, which must not flood or steer a terminal.
    """
    start = message[:_MAX_MESSAGE_CHARACTERS]
    shown = "".join(letter if letter.isprintable() else " " for letter in start)
    return " ".join(shown.split()) + ("..." if start != message else "")
