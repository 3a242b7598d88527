"""`allreduce generate`. Most of it runs on the ranks of a job, since a new process is slow."""

import contextlib
import io
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.commands import ALLREDUCE, assert_fails, run_here, run_on
from support.job import DEADLINE, ENVIRONMENT
from support.model_files import convert_to_gguf
from support.model_zoo import copy_of, finished, folder_of, gguf_of, load_on, reply_to

from allreduce.bench.ranks import Ranks
from allreduce.cli import main, model_ranks
from allreduce.launcher.mpirun import find_launcher
from allreduce.models import files
from allreduce.models.decoder import Decoder

GENERATE = ["generate", "--device", "cpu", "--max-tokens", "8"]
FIGURES = r"loaded in [\d.]+ s; read (\d+) tokens in [\d.]+ s; wrote 8 at [\d.]+ tokens/s, up to"


def assert_replies(outcome, reply, ranks):
    prompt, _, text, _ = reply
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout == text.removesuffix("\n") + "\n"
    loading, figures = outcome.stderr.splitlines()
    assert loading.endswith(f" on {ranks}")
    assert int(re.search(FIGURES, figures)[1]) == len(prompt)


def run_exactly(command, folder, **variables):
    """A random model writes carriage returns too, which text mode would change."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | ENVIRONMENT | {"PYTHONUTF8": "1"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=DEADLINE,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


@pytest.mark.slow
def test_ranks_of_its_own_with_a_prompt_that_launchers_would_take(job, device, tmp_path):
    folder, system = folder_of("llama"), '-n "é" \\ 🙂\n' + "<|endoftext|>" * 500
    arguments = ["-n", 2, "--device", device, f"--system={system}", folder, ":"]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": ":"}]
    reply, _ = job(2).run(reply_to, device, folder, messages, max_tokens=8)
    outcome = run_exactly([*ALLREDUCE, *GENERATE, *arguments], tmp_path)
    assert_replies(outcome, reply, f"2 {device.upper()} ranks")


def test_under_the_users_own_mpiexec(job, tmp_path):
    launcher, path, prompt = find_launcher(), gguf_of("llama"), "-x 你好"
    command = [*launcher.command(2), *ALLREDUCE, *GENERATE, "--raw", path, "--", prompt]
    reply, _ = job(2).run(reply_to, "cpu", path, prompt, max_tokens=8, chat=False)
    assert_replies(run_exactly(command, tmp_path, **launcher.environment()), reply, "2 CPU ranks")


@pytest.mark.parametrize("prompt", ["-h", "--"])
def test_one_rank_with_a_prompt_like_a_flag(job, prompt):
    (reply,) = job(1).run(reply_to, "cpu", folder_of("llama"), prompt, max_tokens=8, chat=False)
    outcome = run_on(job(1), *GENERATE, "--raw", folder_of("llama"), "--", prompt)
    assert_replies(outcome, reply, "1 CPU rank")


def test_flags_mean_what_pythons_arguments_do(job):
    def from_python(path):
        model = load_on("cpu", path, quant="q4_0", dtype="bfloat16")
        settings = {"temperature": 3, "top_k": 50, "top_p": 0.5, "seed": 7}
        reply = finished(model.generate("AB", max_tokens=8, chat=False, **settings))
        return reply.prompt, reply.tokens, reply.text, reply.has_stopped

    flags = "--raw --quant Q4_0 --dtype bf16 --temperature 3 --top-k 50 --top-p .5 --seed 7"
    outcome = run_on(job(2), *GENERATE, *flags.split(), folder_of("llama"), "AB")
    assert_replies(outcome, job(2).run(from_python, folder_of("llama"))[0], "2 CPU ranks")


def test_a_reply_that_the_model_ends_at_once(job, tmp_path):
    folder = copy_of("llama", tmp_path)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(301))}}}')
    outcome = run_on(job(2), *GENERATE, "--raw", folder, "AB")
    assert (outcome.returncode, outcome.stdout) == (0, "\n")
    assert outcome.stderr.endswith(" s; wrote 0\n")


def stream_in_ascii(path):
    """Return what had reached the reader before each step, and in the end."""
    reader, seen, candidates = io.BytesIO(), [], Decoder.candidates

    def step(*arguments):
        seen.append(reader.getvalue())
        return candidates(*arguments)

    with (
        contextlib.redirect_stdout(io.TextIOWrapper(reader, "ascii")),
        mock.patch.object(Decoder, "candidates", step),
    ):
        assert main([*GENERATE, "--raw", str(path), "Hello"]) == 0
        return seen, reader.getvalue()


def test_text_comes_as_it_is_made_in_any_encoding(job):
    ((_, _, text, _),) = job(1).run(
        reply_to, "cpu", folder_of("llama"), "Hello", max_tokens=8, chat=False
    )
    ((seen, written),) = job(1).run(stream_in_ascii, folder_of("llama"))
    assert not text.isascii()
    assert written == text.encode() + b"\n"
    assert len(set(seen)) >= 4


def test_a_context_that_fills_keeps_the_text_so_far(job):
    folder = folder_of("llama")
    (_, _, text, _), _ = job(2).run(reply_to, "cpu", folder, "ABCD", max_tokens=5, chat=False)
    outcome = run_on(job(2), *GENERATE, "--raw", "--context", 8, folder, "ABCD")
    _, line = outcome.stderr.splitlines()
    # Its last token is half a character.
    assert (outcome.returncode, outcome.stdout) == (1, text.removesuffix("\ufffd") + "\n")
    assert line.startswith("allreduce: the context is full: it holds 8 tokens, and 9 are needed")


def test_a_reader_that_has_left_ends_it_quietly(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:  # noqa: PTH123
        done = subprocess.run(
            [*ALLREDUCE, *GENERATE, "--raw", folder_of("llama"), "AB"],
            cwd=tmp_path,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            timeout=DEADLINE,
        )
    assert done.returncode == 128 + signal.SIGPIPE
    assert done.stderr == f"allreduce: loading {folder_of('llama')} on 1 CPU rank\n"


def test_a_full_disk(job):
    def to_a_full_disk(path):
        with (
            Path("/dev/full").open("w") as full,
            contextlib.redirect_stdout(full),
            contextlib.redirect_stderr(io.StringIO()) as told,
        ):
            return main([*GENERATE, "--raw", str(path), "AB"]), told.getvalue().splitlines()[1:]

    line = "allreduce: cannot write the reply: No space left on device"
    assert job(1).run(to_a_full_disk, folder_of("llama")) == [(2, [line])]


def test_a_closed_output(capsys):
    with contextlib.redirect_stdout(None):
        assert main([*GENERATE, "a model", "AB"]) == 2
    assert "standard output is closed" in capsys.readouterr().err


def test_a_prompt_too_long_to_pass_to_ranks(tmp_path):
    folder = copy_of("llama", tmp_path, chat_template="A")
    outcome = run_exactly([*ALLREDUCE, *GENERATE, "-n", 2, folder, "A" + "\n" * 70_000], tmp_path)
    assert_fails(outcome, 1, "the ranks cannot be started: Argument list too long")


def test_progress_shows_on_a_terminal(job):
    def on_a_terminal(path):
        ours, theirs = pty.openpty()
        with (
            open(ours, "rb", buffering=0) as screen,  # noqa: PTH123
            open(theirs, "w", encoding="utf-8") as terminal,  # noqa: PTH123
            mock.patch.multiple(sys, stdout=io.StringIO(), stderr=terminal),
            mock.patch.dict(os.environ, TERM="xterm"),
        ):
            assert main([*GENERATE, "--raw", str(path), "AB"]) == 0
            shown = b""
            while b"tokens/s" not in shown:
                shown += screen.read(4096)
        return shown

    (shown,) = job(1).run(on_a_terminal, folder_of("llama"))
    assert re.search(rb"([\d.]+)/\1 MiB", shown)


def test_a_slow_load_shows_its_progress_in_lines_elsewhere(job):
    def slowly(path):
        with mock.patch.object(model_ranks, "_SECONDS_A_LINE", 0):
            return run_here(*GENERATE, "--raw", path, "AB").stderr

    first, second = job(2).run(slowly, folder_of("even"))
    assert re.search(r"allreduce: loading: 0 of (\d) MiB\n.*: \1 of \1 MiB\n", first, re.DOTALL)
    assert second == ""


def test_a_model_is_fetched_before_a_deadline_runs(job):
    def order_of_steps(path):
        steps = mock.Mock()
        steps.download.return_value = path
        steps.open_pipeline.side_effect = Ranks.open_pipeline
        with (
            mock.patch.object(files, "download", steps.download),
            mock.patch.object(Ranks, "open_pipeline", lambda *a, **k: steps.open_pipeline(*a, **k)),
        ):
            assert run_here(*GENERATE, "--raw", "an-org/a-model", "AB").returncode == 0
        return [name for name, _, _ in steps.mock_calls[:2]]

    assert job(2).run(order_of_steps, folder_of("llama")) == [["download", "open_pipeline"]] * 2


def test_ctrl_c_ends_a_reply_without_a_report_of_faults(tmp_path):
    arguments = ["-n", "2", "--raw", "--max-tokens", "99999", "--context", "99999"]
    with subprocess.Popen(
        [*ALLREDUCE, *GENERATE, *arguments, folder_of("narrow"), "\1"],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as command:
        assert command.stdout.read(1)
        os.killpg(command.pid, signal.SIGINT)
        _, stderr = command.communicate(timeout=DEADLINE)
    assert command.returncode == 128 + signal.SIGINT
    assert b"PeerLostError" not in stderr


@pytest.fixture(scope="module")
def bad_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "cut short.gguf").write_bytes(gguf_of("llama").read_bytes()[:100_000])
    (folder / "foreign.gguf").write_bytes(b"PK\3\4" + bytes(100))
    convert_to_gguf(folder_of("llama"), folder / "split.gguf", shards=2)
    (folder / "split-00002-of-00002.gguf").unlink()
    convert_to_gguf(folder_of("llama"), folder / "mute.gguf")
    return folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut short.gguf", "cut short.gguf: "),
        ("foreign.gguf", "not a GGUF file"),
        ("split-00001-of-00002.gguf", "split-00002-of-00002.gguf: no such file"),
        ("mute.gguf", "no tokenizer"),
        ("absent", "absent: no such file or folder"),
    ],
)
def test_a_bad_model_is_one_line(job, bad_models, name, cause):
    assert_fails(run_on(job(2), *GENERATE, bad_models / name, "AB"), 1, cause)


def test_a_bad_model_is_found_before_ranks_are_started(bad_models):
    with mock.patch("allreduce.cli.ranks.run_job") as run_job, mock.patch.dict(os.environ):
        outcome = run_here(*GENERATE, "-n", 2, bad_models / "foreign.gguf", "AB")
    assert_fails(outcome, 1, "not a GGUF file")
    run_job.assert_not_called()


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [("A" * 2000, "2,000 are needed"), ("A\udcff", "not valid Unicode")],
    ids=["long", "bytes"],
)
def test_a_bad_prompt_is_found_before_the_model_is_loaded(job, prompt, cause):
    assert_fails(run_on(job(2), *GENERATE, "--raw", folder_of("llama"), prompt), 1, cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        ([" \n"], "the prompt is empty"),
        ([], "required: PROMPT"),
        (["A", "--top-p", "2"], "--top-p must be above 0 and at most 1"),
        (["A", "--temperature", "nan"], "--temperature must be finite"),
        (["A", "--dtype", "int"], "'int' is not one of float32"),
        (["A", "--quant", "q6_k"], "invalid choice"),
        (["A", "--raw", "--system", "B"], "not allowed with"),
        (["A", "--path", "nccl"], "needs a GPU"),
    ],
)
def test_bad_flags(arguments, cause):
    assert_fails(run_here(*GENERATE, folder_of("llama"), *arguments), 2, cause)
