"""The `allreduce` command: its flags, and the dispatch to the packages that do the work.

Each command is a module with `add_flags` and `execute`, and its docstring is the command's help.
"""

import argparse
import io
import json
import signal
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module, metadata

from allreduce.cli.flags import IN_JSON, Parser, UsageError, as_text
from allreduce.errors import AllreduceError

# Imported only when needed: `run` and the ranks of `allreduce.testing` use none of the others.
_COMMANDS = (
    "run",
    "bench",
    "bench ops",
    "bench model",
    "bench ddp",
    "bench torch",
    "compare",
    "doctor",
    "status",
    "soak",
    "tune",
    "generate",
)
_HELP_WIDTH = 78


def main(arguments: Sequence[str] | None = None) -> int:
    _prepare_process()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if len(arguments) == 2 and arguments[0] == IN_JSON:
        arguments = json.loads(arguments[1])
    try:
        flags = _parse(arguments)
        return int(flags.execute(flags))
    except (UsageError, AllreduceError) as error:
        print(as_text(f"allreduce: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(arguments: list[str]) -> argparse.Namespace:
    if (two_words := " ".join(arguments[:2])) in _COMMANDS:
        arguments = [two_words, *arguments[2:]]
    parser = Parser(prog="allreduce", description="Run, measure and check allreduce jobs.")
    parser.add_argument("--version", action="version", version=metadata.version("allreduce"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
        command = import_module(f"allreduce.cli.{name.replace(' ', '_')}")
        subparser = commands.add_parser(
            name,
            help=str(command.__doc__).splitlines()[0],
            description=_wrapped(str(command.__doc__)),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_flags(subparser)
        subparser.set_defaults(execute=command.execute, command_line=arguments)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:  # The command's own help is the one that lists its flags.
        blamed = commands.choices.get(arguments[0], parser)
        blamed.error(f"unrecognized arguments: {' '.join(unknown)}")
    return flags


def _wrapped(text: str) -> str:
    """Fit paragraphs to a terminal, but for those with indented lines, such as examples."""
    paragraphs = text.strip().split("\n\n")
    return "\n\n".join(
        each if "\n  " in each else textwrap.fill(each, _HELP_WIDTH, break_on_hyphens=False)
        for each in paragraphs
    )


def _prepare_process() -> None:
    # UTF-8 in any locale, so that all text can be shown. File names keep their own bytes.
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # Every child would seem to succeed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
