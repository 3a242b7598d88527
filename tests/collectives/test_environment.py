"""Defaults from the environment."""

import logging
import re
import sys

import numpy as np
import pytest
from support.commands import run

from allreduce import LocalPipeline, SetupError
from allreduce.comm.options import make_options


@pytest.mark.parametrize(
    ("name", "text", "option", "value"),
    [
        ("ALLREDUCE_PATH", "Ring", "path", "ring"),
        ("allreduce_path", " MPI\n", "path", "mpi"),
        ("ALLREDUCE_PATH", "", "path", "auto"),
        ("ALLREDUCE_TRANSPORT", "PINNED", "transport", "pinned"),
        ("ALLREDUCE_TIMEOUT", "1.5E2", "timeout", 150),
        ("ALLREDUCE_REPRODUCIBLE", "True", "reproducible", True),
        ("ALLREDUCE_REPRODUCIBLE", "1", "reproducible", True),
        ("ALLREDUCE_REPRODUCIBLE", "OFF", "reproducible", False),
    ],
)
def test_any_letter_case(monkeypatch, name, text, option, value):
    monkeypatch.setenv(name, text)
    assert getattr(make_options(), option) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ALLREDUCE_PATH", "tree"),
        ("ALLREDUCE_TRANSPORT", "tcp"),
        ("ALLREDUCE_TIMEOUT", "soon"),
        ("ALLREDUCE_TIMEOUT", "0"),
        ("ALLREDUCE_TIMEOUT", "inf"),
        ("ALLREDUCE_TIMEOUT", "nan"),
        ("ALLREDUCE_REPRODUCIBLE", "maybe"),
        ("ALLREDUCE_LOG", "loud"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name} must be .*, not '{text}'"):
        LocalPipeline(["cpu"])


def test_arguments_win(monkeypatch):
    monkeypatch.setenv("ALLREDUCE_PATH", "ring")
    monkeypatch.setenv("ALLREDUCE_TIMEOUT", "soon")
    x = np.ones(1)
    with LocalPipeline(["cpu"] * 2, timeout=5) as pipe:
        assert (pipe.explain(x).path, pipe.explain(x, path="mpi").path) == ("ring", "mpi")
    with LocalPipeline(["cpu"] * 2, timeout=5, path="auto") as pipe:
        assert pipe.explain(x).path == "oneshot"


def test_a_gpu_setting_needs_a_gpu_and_leaves_cpu_arrays_alone(monkeypatch):
    monkeypatch.setenv("ALLREDUCE_TRANSPORT", "pinned")
    with pytest.raises(SetupError, match=r"transport 'pinned' needs a GPU.*ALLREDUCE_TRANSPORT"):
        LocalPipeline(["cpu"] * 2)
    assert make_options().cpu_transport == "auto"
    assert make_options(transport="pinned").cpu_transport == "pinned"


def test_the_log_shows_set_up_and_choices(tmp_path):
    code = "import allreduce, numpy; allreduce.LocalPipeline(['cpu']).allreduce([numpy.ones(1)])"
    log = run([sys.executable, "-c", code], tmp_path, ALLREDUCE_LOG="Debug").stderr
    assert re.match(r"\d\d:\d\d:\d\d\.\d{3} allreduce INFO: rank 0 of 1 is on the CPU", log)
    assert "Choice(" not in log
    assert "a small message" in log


def test_the_log_level_is_the_programs_own_by_default():
    make_options()
    assert logging.getLogger("allreduce").level == logging.NOTSET
