"""Reading the command line: every mistake becomes one line that names its cause."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from allreduce.dtypes import DTYPES, ITEMSIZES, OPS
from allreduce.quant import QUANTIZABLE

# Comes before a whole command line in one argument. Launchers take a lone ":" for their own.
IN_JSON = "--arguments-in-json"

STDOUT = Path("-")  # What a bare --json stands for.

AddFlag = Callable[..., object]  # A parser's `add_argument`, or what `unlisted` makes of it.

_DTYPE_ALIASES = {
    "float32": ("float", "f32", "fp32"),
    "float16": ("half", "f16", "fp16"),
    "bfloat16": ("bf16",),
    "float64": ("double", "f64", "fp64"),
    "int32": ("int", "i32"),
    "int64": ("i64",),
    "uint8": ("u8",),
    "int8": ("i8",),
    "int16": ("i16",),
    "uint16": ("u16",),
    "uint32": ("u32",),
    "uint64": ("u64",),
    "complex64": ("c64",),
    "complex128": ("c128",),
    "float8_e4m3fn": ("f8e4m3", "e4m3"),
    "float8_e5m2": ("f8e5m2", "e5m2"),
}


class UsageError(Exception):
    """A bad flag or file."""


@contextlib.contextmanager
def as_usage_error(*kinds: type[Exception]) -> Iterator[None]:
    """Turn these errors of a lower layer, which a bad flag has caused, into a UsageError."""
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from None


class Parser(argparse.ArgumentParser):
    """A parser that raises UsageError, where argparse's own would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


class Noted(argparse.Action):
    """Stores a flag's value, and notes that it was given, even with the default's value.

    With `nargs=0` it is a switch.
    """

    def __call__(
        self, parser: object, flags: argparse.Namespace, value: Any, spelling: str | None = None
    ) -> None:
        setattr(flags, self.dest, True if self.nargs == 0 else value)
        flags.noted = [*noted(flags), spelling]


def noted(flags: argparse.Namespace) -> list[str]:
    """Return the `Noted` flags that were given."""
    return getattr(flags, "noted", [])


def unlisted(add: AddFlag) -> AddFlag:
    """Return a function that adds flags which work, but which the help leaves out."""
    return lambda *names, **settings: add(*names, **settings | {"help": argparse.SUPPRESS})


def refuse_given(given: Mapping[str, object], reason: str) -> None:
    """Raise a UsageError for the first of these flags whose value is true."""
    for flag in filter(given.get, given):
        raise UsageError(f"{flag} {reason}")


def as_text(text: str) -> str:
    """Read as UTF-8 the bytes of an argument or a file name that the locale could not decode."""
    escaped = re.compile("[\udc80-\udcff]+")
    return escaped.sub(lambda run: os.fsencode(run[0]).decode(errors="surrogateescape"), text)


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def size(text: str) -> int:
    """Read a size in bytes. As in nccl-tests, K, M and G are powers of 1024, however spelt."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?", text.strip().lower())
    nbytes = match and Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " ")
    if nbytes is None or nbytes.denominator != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 1048576, 1M or 1MiB")
    if nbytes >= 1 << 48:
        raise argparse.ArgumentTypeError(f"{text} is more than any machine holds")
    return int(nbytes)


def dtypes(text: str) -> list[str]:
    names = {alias: name for name in ITEMSIZES for alias in (name, *_DTYPE_ALIASES.get(name, ()))}
    return _read_list(text, names, "type")


def ops(text: str) -> list[str]:
    return some_of(OPS, "op")(text)


def some_of(names: Iterable[str], kind: str) -> Callable[[str], list[str]]:
    """Return a reader of "all", or of a list of these names with commas."""
    return functools.partial(_read_list, names={name: name for name in names}, kind=kind)


def output_file(text: str) -> Path:
    """Refuse a file that cannot be written now, rather than after the work."""
    path = Path(text)
    try:
        if path.is_dir():
            raise argparse.ArgumentTypeError(f"{path} is a folder")
        if not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise argparse.ArgumentTypeError(f"{path} cannot be written")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None
    return path


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=output_file,
        nargs="?",
        const=STDOUT,
        metavar="FILE",
        help="save the results; with no FILE, print them instead",
    )


def table_printer(flags: argparse.Namespace, leads: bool = True) -> Callable[[str], None]:
    """Return what shows a table: only the leading process does, and not beside printed JSON."""
    if leads and flags.json != STDOUT:
        return functools.partial(print, flush=True)
    return lambda text: None


def save_json(flags: argparse.Namespace, document: str, leads: bool = True) -> None:
    """Write a document where --json says, if it was given and this process leads."""
    if not (leads and flags.json):
        return
    if flags.json == STDOUT:
        sys.stdout.write(document)
        return
    try:
        flags.json.write_text(document, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {flags.json}: {error.strerror}") from None


def add_quant_flag(add: AddFlag) -> None:
    add("--quant", type=str.lower, choices=QUANTIZABLE, help="quantise every matrix on load")


def add_reduction_flags(parser: argparse.ArgumentParser, usual_dtype: str, usual_op: str) -> None:
    add = parser.add_argument
    add("-d", "--datatype", type=dtypes, metavar="TYPES", help=f"a list, or all ({usual_dtype})")
    add("-o", "--op", type=ops, metavar="OPS", help=f"of {', '.join(OPS)}; or all ({usual_op})")


def pair_up(dtype_names: Iterable[str], op_names: Iterable[str]) -> list[tuple[str, str]]:
    """Return each dtype with each op that it can take."""
    asked = list(itertools.product(dtype_names, op_names))
    pairs = [(dtype, op) for dtype, op in asked if op in DTYPES[dtype].ops]
    if not pairs:
        dtype, op = asked[0]
        raise UsageError(f"-o {op} needs {OPS[op].needs} type, not {dtype}")
    return pairs


def add_launch_flags(parser: argparse.ArgumentParser, *, ranks_required: bool) -> None:
    parser.add_argument(
        "-n",
        "-np",
        "--ranks",
        type=at_least(1),
        metavar="N",
        required=ranks_required,
        help="how many ranks to start on this machine",
    )
    parser.add_argument(
        "--nodes",
        type=at_least(1),
        default=1,
        metavar="K",
        help="divide those ranks among K simulated nodes, which share no memory",
    )
    parser.add_argument(
        "--no-mps",
        action="store_true",
        help="start no MPS daemon when ranks share a GPU; they then take turns, slowly",
    )


def require_ranks_for_nodes(flags: argparse.Namespace) -> None:
    if flags.ranks and flags.ranks < flags.nodes:
        raise UsageError(f"--nodes {flags.nodes} needs a rank for each, but -n is {flags.ranks}")


def add_size_range_flags(parser: argparse.ArgumentParser, first: str, last: str) -> None:
    add = parser.add_argument
    add("-b", "--minbytes", type=size, metavar="SIZE", help=f"the smallest size ({first})")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help=f"the largest size ({last})")


def add_size_flags(parser: argparse.ArgumentParser, first: str, last: str, factor: int) -> None:
    add_size_range_flags(parser, first, last)
    parser.add_argument(
        "-f",
        "--stepfactor",
        action=Noted,
        type=at_least(2),
        default=factor,
        metavar="N",
        help=f"the factor between sizes ({factor})",
    )
    parser.set_defaults(usual_sizes=(size(first), size(last)))


def read_size_range(flags: argparse.Namespace, usual: tuple[int, int]) -> tuple[int, int]:
    """Return -b and -e. One that is not given is the usual one, as far as the other allows."""
    (usual_first, usual_last), first, last = usual, flags.minbytes, flags.maxbytes
    if last is None:
        last = max(usual_last, first or 0)
    if first is None:
        first = min(usual_first, last)
    if first > last:
        raise UsageError(f"-b ({first} bytes) is larger than -e ({last} bytes)")
    return first, last


def read_sizes(flags: argparse.Namespace) -> Iterator[int]:
    nbytes, last = read_size_range(flags, flags.usual_sizes)
    while nbytes <= last:
        yield nbytes
        nbytes = max(1, nbytes * flags.stepfactor)


def _read_list(text: str, names: dict[str, str], kind: str) -> list[str]:
    """Read "all", or a list with commas. `names` has what each spelling stands for."""
    known = list(dict.fromkeys(names.values()))
    words = [word.strip() for word in text.lower().split(",")]
    if words == ["all"]:
        return known
    for word in words:
        if word not in names:
            raise argparse.ArgumentTypeError(
                f"unknown {kind} {word!r}; use {', '.join(known)}, all"
            )
    return list(dict.fromkeys(names[word] for word in words))
