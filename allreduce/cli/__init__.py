"""The `allreduce` command."""

import io
import json
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from allreduce.cli.flags import IN_JSON, Parser, UsageError, as_text
from allreduce.errors import AllreduceError

# Imported only when needed: `run` and the ranks of `allreduce.testing` use none of the others.
_COMMANDS = ("run", "bench", "compare", "doctor", "tune", "generate")


def main(arguments: Sequence[str] | None = None) -> int:
    _prepare_process()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if len(arguments) == 2 and arguments[0] == IN_JSON:
        arguments = json.loads(arguments[1])
    parser = Parser(prog="allreduce", description="Run, measure and check allreduce jobs.")
    parser.add_argument("--version", action="version", version=metadata.version("allreduce"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
        command = import_module(f"allreduce.cli.{name}")
        summary = str(command.__doc__).splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__)
        command.add_flags(subparser)
        subparser.set_defaults(execute=command.execute, command_line=arguments)
    try:
        flags = parser.parse_args(arguments)
        return int(flags.execute(flags))
    except (UsageError, AllreduceError) as error:
        print(as_text(f"allreduce: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _prepare_process() -> None:
    # UTF-8 in any locale, so that all text can be shown. File names keep their own bytes.
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # Every child would seem to succeed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
