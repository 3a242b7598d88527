"""The program that renders a chat template, in the dialect of Jinja that transformers defines.

It reads chat.py's request as JSON, and writes the text, or fails and says why. To start quickly
it imports nothing of this package.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """The tag that marks the assistant's words for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Return JSON as transformers does. Jinja's own filter sorts the keys, and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _render(program: str, variables: dict[str, Any], characters: int) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    text = environment.from_string(program).render(variables)
    if len(text) > characters:
        raise TemplateError(f"it wrote {len(text)} characters, and may write {characters}")
    return text


def main() -> None:
    request = json.load(sys.stdin)
    memory = request["memory_bytes"]
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With no handler the signal kills, even in the middle of one long multiplication.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It may be inherited as ignored, or blocked.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
    try:
        text = _render(request["program"], request["variables"], request["characters"])
        sys.stdout.buffer.write(text.encode())
    except MemoryError:
        sys.exit(f"it needs more than {memory >> 20} MiB of memory")
    except Exception as error:  # A template can cause any, with a message of any length.
        sys.exit(f"{type(error).__name__}: {error!s:.1000}")


if __name__ == "__main__":
    main()
