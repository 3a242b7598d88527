"""The exceptions of a job gone wrong. Bad arguments raise TypeError or ValueError instead."""

import itertools
from collections.abc import Iterable, Mapping


class AllreduceError(RuntimeError):
    """A fault of the job. `ranks` lists the ranks at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(AllreduceError):
    """The ranks made different calls. No array was changed."""


class PeerTimeoutError(AllreduceError):
    """A rank did not answer by the deadline."""


class PeerLostError(AllreduceError):
    """A rank died, or left its pipeline while others still needed it."""


class SetupError(AllreduceError):
    """A pipeline, or something that a call needs, could not be set up."""


class ModelError(AllreduceError):
    """A model cannot be found, read or run. The message is one line."""


class ContextFullError(ModelError):
    """The KV cache has no room for more tokens. It holds what it held before."""


def describe_exception(error: BaseException) -> str:
    """Return what a rank did, as in "rank 3 raised KeyError: 'x'"."""
    return f"raised {type(error).__name__}: {error}".removesuffix(": ")


def in_one_line(error: Exception) -> str:
    """Return an error's message with its lines joined."""
    return "; ".join(" ".join(line.split()) for line in str(error).splitlines())


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", "ranks 0-2, 5", or "a peer" for none."""
    ordered = sorted(ranks)
    if not ordered:
        return "a peer"
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(runs)}"


def ranks_by_text(texts: Mapping[int, str]) -> dict[str, list[int]]:
    """Return each distinct text, with the ranks that have it."""
    found: dict[str, list[int]] = {}
    for rank, text in texts.items():
        found.setdefault(text, []).append(rank)
    return found


def list_by_rank(texts: Mapping[int, str]) -> str:
    """Return each distinct text, indented, and headed by the ranks that have it."""
    heads = {text: f"{name_ranks(ranks)}:" for text, ranks in ranks_by_text(texts).items()}
    width = max(map(len, heads.values()), default=0)
    return "\n".join(
        f"  {'' if number else head:{width}} {line}"
        for text, head in heads.items()
        for number, line in enumerate(text.split("\n"))
    )
