"""`allreduce compare` checks what a benchmark's file says before it uses it."""

import json
import math
import os

import pytest
from support.job import TESTS

from allreduce.cli import main

STORED = TESTS / "data" / "bench-v1.json"


def refusal(capsys, file):
    assert main(["compare", str(file), str(file)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line
    return line


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", -1),
        ("size", True),
        pytest.param("size", 10**400, id="size-absurd"),
        ("count", 1.5),
        pytest.param("time_us", 10**400, id="time_us-absurd"),
        ("time_us", math.nan),
        ("time_us", 1e308),
        ("time_us", 5e-324),
        ("peer_time_us", -math.inf),
        ("busbw", math.inf),
        ("spread", -0.1),
        ("peer_spread", math.nan),
        ("collective", None),
        ("dtype", "\ud800"),
    ],
)
def test_an_impossible_value_is_refused(tmp_path, capsys, name, value):
    document = json.loads(STORED.read_text())
    document["rows"][0][name] = value
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert "is damaged" in refusal(capsys, tmp_path / "a.json")


def test_sizes_of_0_alone_cannot_be_drawn(tmp_path, capsys):
    document = json.loads(STORED.read_text())
    document["rows"] = [{**document["rows"][0], "size": 0}]
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert main(["compare", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]) == 2
    assert "every size is 0" in capsys.readouterr().err


def test_a_huge_or_endless_file_is_not_read_to_its_end(tmp_path, capsys):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 1 << 36)
    for file in (tmp_path / "huge", "/dev/zero"):
        assert "larger than 16 MiB" in refusal(capsys, file)


def test_a_pipe_is_read_but_not_waited_for(tmp_path, capsys):
    os.mkfifo(tmp_path / "idle")
    assert "is not JSON" in refusal(capsys, tmp_path / "idle")
    read, write = os.pipe()
    os.write(write, STORED.read_bytes())
    os.close(write)
    assert main(["compare", f"/dev/fd/{read}"]) == 0
    os.close(read)
