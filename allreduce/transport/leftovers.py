"""GPU memory of closed pipelines that a peer still maps. CUDA forbids freeing it meanwhile."""

from collections.abc import Callable

_leftovers: dict[object, Callable[[], bool]] = {}


def keep_until(is_unmapped: Callable[[], bool], owner: object) -> None:
    _leftovers[owner] = is_unmapped


def sweep() -> None:
    for owner, is_unmapped in _leftovers.copy().items():
        if is_unmapped():
            _leftovers.pop(owner, None)
