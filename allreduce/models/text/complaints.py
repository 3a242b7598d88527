"""The complaints of other people's code, as errors of one line."""

import contextlib
from collections.abc import Iterator

from allreduce.errors import ModelError

_LONGEST = 300


def one_line(complaint: str) -> str:
    """A complaint may quote a model's files, which must not flood or steer a terminal."""
    shown = "".join(letter if letter.isprintable() else " " for letter in complaint[:_LONGEST])
    return " ".join(shown.split()) + ("..." if len(complaint) > _LONGEST else "")


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Surround calls of the `tokenizers` library on what came from `source`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # It raises bare Exceptions, and Rust's panics are not even so.
        raise ModelError(f"{source}: malformed tokenizer: {one_line(str(error))}") from error
