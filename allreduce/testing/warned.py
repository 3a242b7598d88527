"""Carries the warnings of a function on the ranks to its caller."""

import contextlib
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from allreduce.testing.shipping import PackedException

_HIDDEN_BY_DEFAULT = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)

# By file, the warnings that have been shown. Python keeps that in the module that warns.
_registries: defaultdict[str, dict[Any, Any]] = defaultdict(dict)


class RankWarning(NamedTuple):
    """A warning, and the line that it is attributed to."""

    warning: PackedException
    file: str
    line: int
    module: str  # Filters can name it.


@contextlib.contextmanager
def recording(record: list[RankWarning]) -> Iterator[None]:
    """Put a rank's warnings into `record`, and leave it to the caller's filters which to hide."""

    def keep(warning: Any, category: type[Warning], file: str, line: int, *_: object) -> None:
        warning = warning if isinstance(warning, Warning) else category(warning)
        record.append(RankWarning(PackedException.of(warning), file, line, _module_of(file)))

    with warnings.catch_warnings():
        if not sys.warnoptions:  # As in pytest, PYTHONWARNINGS wins.
            for category in _HIDDEN_BY_DEFAULT:
                warnings.simplefilter("default", category)
        warnings.showwarning = keep  # type: ignore[assignment]
        yield


def reissue(record: Iterable[RankWarning]) -> None:
    """Issue the ranks' warnings in this process. Those that are alike are issued once."""
    distinct = {(e.warning.name, e.warning.text, e.file, e.line): e for e in record}
    for packed, file, line, module in distinct.values():
        warning = packed.unpack()
        assert isinstance(warning, Warning)
        warnings.warn_explicit(warning, type(warning), file, line, module, _registries[file])


def _module_of(file: str) -> str:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == file:
            return str(frame.f_globals.get("__name__"))
    return file.removesuffix(".py")  # As Python does.
