"""Renders a chat template: a Jinja program that came with the model, and so is not trusted.

Jinja's sandbox keeps it from Python's objects, but does not limit its time or memory. So it runs
in a process of its own (sandbox.py), with limits on both.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce.errors import ModelError
from allreduce.models.extras import one_line, require

_CPU_SECONDS = 5.0
_WAIT_SECONDS = 60.0  # Generous, as the machine may be busy.
_MEMORY_BYTES = 512 << 20
# Its output is tokenized outside those limits, so it may add only this much to the messages.
_MAX_OWN_CHARACTERS = 1 << 18
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "TZ")


@dataclass(frozen=True)
class ChatTemplate:
    """A model's Jinja template, which turns the messages of a chat into a prompt's text."""

    source: str  # For messages.
    program: str
    special_tokens: Mapping[str, str]  # By the template's names for them, such as "bos_token".

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Return the text of a conversation, up to where the model's answer starts."""
        require("jinja2")
        plain = [dict(message) for message in messages]
        request = {
            "program": self.program,
            "variables": {
                **self.special_tokens,
                "messages": plain,
                "add_generation_prompt": True,
                "tools": None,
                "documents": None,
            },
            "cpu_seconds": _CPU_SECONDS,
            "memory_bytes": _MEMORY_BYTES,
            "characters": _MAX_OWN_CHARACTERS + 4 * len(json.dumps(plain)),
        }
        try:
            outcome = _run_sandbox(json.dumps(request).encode())
        except subprocess.TimeoutExpired:
            raise self._error(f"it did not finish in {_WAIT_SECONDS:g} s") from None
        except OSError as error:
            raise self._error(f"its sandbox did not start: {error}") from error
        if outcome.returncode == -signal.SIGPROF:
            raise self._error(f"it did not finish in {_CPU_SECONDS:g} s of processor time")
        if outcome.returncode:
            reason = outcome.stderr.decode(errors="replace")
            raise self._error(reason or f"its sandbox ended with status {outcome.returncode}")
        return outcome.stdout.decode()

    def _error(self, reason: str) -> ModelError:
        return ModelError(f"{self.source}: the chat template failed: {one_line(reason)}")


def _run_sandbox(request: bytes) -> subprocess.CompletedProcess[bytes]:
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in sys.path if folder)
    environment["PYTHONHASHSEED"] = "0"  # Every run must give the same text.
    # Without a preexec_fn this is a vfork, which leaves CUDA's and MPI's pinned pages alone.
    return subprocess.run(
        [sys.executable, "-S", "-P", "-X", "utf8", Path(__file__).with_name("sandbox.py")],
        input=request,
        capture_output=True,
        env=environment,
        timeout=_WAIT_SECONDS,
    )
