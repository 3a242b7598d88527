"""Text with accents, in a locale that has only ASCII."""

import json
import os
import shutil
import subprocess
import sys

from support.commands import ALLREDUCE, run_on, write_script
from support.job import DEADLINE, TESTS
from support.model_zoo import gguf_of

from allreduce.devices.files import installed
from allreduce.launcher import which_mpi
from allreduce.launcher.mpirun import find_library

# Python would otherwise take the C locale for UTF-8.
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}


def run_in_ascii(command, folder, code=0, **variables):
    done = subprocess.run(
        [str(word).encode(errors="surrogateescape") for word in command],
        cwd=folder,
        env=os.environb | {os.fsencode(k): v.encode() for k, v in (ASCII | variables).items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=DEADLINE,
    )
    assert done.returncode == code, done.stderr
    return done.stdout.decode(errors="surrogateescape"), done.stderr.decode()


def named(folder, name):
    """A file of that name in UTF-8, whatever the suite's own locale."""
    return folder / os.fsdecode(name.encode(errors="surrogateescape"))


def test_compare_prints_and_draws_files_and_their_names(tmp_path):
    results = json.loads((TESTS / "data/bench-v1.json").read_bytes()) | {"hardware": "Zoë's 显卡"}
    names = ["après.json", "latin-\udce9.json"]
    for name in names:
        named(tmp_path, name).write_bytes(json.dumps(results, ensure_ascii=False).encode())
    table, _ = run_in_ascii([*ALLREDUCE, "compare", *names, "--plot", "a.svg"], tmp_path)
    assert all(text in table for text in (*names, "Zoë's 显卡"))
    assert "après.json" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_an_error_names_its_file(tmp_path):
    _, error = run_in_ascii([*ALLREDUCE, "compare", "où.json"], tmp_path, code=2)
    assert error == "allreduce: cannot read où.json: No such file or directory\n"


def test_generate_reads_and_writes_what_it_does_in_utf_8(job, tmp_path):
    arguments = ["generate", "--device=cpu", "--max-tokens=8", "--raw", gguf_of("llama"), "déjà 你"]
    expected = run_on(job(1), *arguments).stdout
    assert not expected.isascii()
    assert run_in_ascii([*ALLREDUCE, *arguments], tmp_path)[0] == expected


def test_mpi_is_found_beside_a_library_with_accents(tmp_path):
    shutil.copy(installed("lib") / "libkernels_baseline.so", named(tmp_path, "café.so"))
    command = [sys.executable, "-P", which_mpi.__file__]
    output, _ = run_in_ascii(command, tmp_path, LD_PRELOAD="./café.so")
    assert tuple(json.loads(output)) == find_library()


def test_a_rank_of_a_test_job_may_print_anything(tmp_path):
    script = r"""
        from allreduce.testing import Job
        with Job(1, mps=False) as job:
            job.run(print, "caf\xe9")
    """
    output, _ = run_in_ascii([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert output == "caf\\xe9\n"
