"""Where the package's files lie: what the build put in it, and what it keeps between runs."""

import os
import tempfile
from importlib import metadata
from pathlib import Path


def installed(folder: str) -> Path:
    """Return a folder that the build adds to the package."""
    beside = Path(__file__).parents[1] / folder
    if beside.is_dir():
        return beside
    # The package was imported from a checkout, so the built files are with the installed copy.
    for distribution in metadata.distributions(name="allreduce"):
        path = Path(str(distribution.locate_file(f"allreduce/{folder}")))
        if path.is_dir():
            return path
    raise ImportError("allreduce has not been built; run `pip install .` in its checkout")


def cache_folder() -> Path:
    if chosen := os.environ.get("ALLREDUCE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "allreduce").expanduser()


def replace_whole(file: Path, content: bytes) -> None:
    """Write a file whole or not at all: many ranks may write the same one at once."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, file.name)
        draft.write_bytes(content)
        draft.replace(file)
