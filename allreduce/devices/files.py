"""Where the build put the kernel sources and the CPU libraries."""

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
