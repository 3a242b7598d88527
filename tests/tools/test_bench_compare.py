"""`allreduce compare`."""

import json

import pytest
from support.commands import assert_refused, figures
from support.job import TESTS

from allreduce.cli import main

STORED = TESTS / "data" / "bench-v1.json"


def changed_copy(folder, change, encoding="utf-8"):
    document = json.loads(STORED.read_text())
    change(document)
    (folder / "b.json").write_text(json.dumps(document), encoding=encoding)
    return folder / "b.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_compare_two_runs(tmp_path, capsys, encoding):
    def halve_and_shorten(document):
        document["rows"] = [{**row, "time_us": row["time_us"] / 2} for row in document["rows"][1:]]

    faster = changed_copy(tmp_path, halve_and_shorten, encoding)
    assert main(["compare", str(STORED), str(faster)]) == 0
    rows = figures(capsys.readouterr().out)
    assert [(row[0], row[-1]) for row in rows] == [("8192", "2.00"), ("65536", "2.00")]


def saved(file, *rows):
    """Write a run of rows that are the stored one's first, with these changes."""
    document = json.loads(STORED.read_text())
    file.write_text(json.dumps(document | {"rows": [document["rows"][0] | row for row in rows]}))
    return str(file)


def test_compare_says_what_is_noise_and_pairs_like_collectives(tmp_path, capsys):
    gather, spread = {"collective": "allgather"}, {"spread": 0.2}
    first = saved(tmp_path / "a", spread | {"time_us": 10}, gather | spread | {"time_us": 20})
    second = saved(tmp_path / "b", gather | spread | {"time_us": 10}, spread | {"time_us": 8.5})
    assert main(["compare", first, second]) == 0
    output = capsys.readouterr().out
    assert [row[5:] for row in figures(output)] == [
        ["2.00", "20.0", "20.0", "clear"],
        ["1.18", "20.0", "20.0", "noise"],
    ]
    assert output.index("# allgather\n") < output.index("# allreduce\n")
    assert output.endswith("# within the noise: 1 of 2 differences\n")


def test_compare_uses_the_baselines_spread(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    row = {"time_us": 10, "spread": 0, "peer_time_us": 11, "peer_spread": 0.25}
    assert main(["compare", saved(tmp_path / "a", row), "--plot", str(tmp_path / "a.svg")]) == 0
    assert figures(capsys.readouterr().out)[0][5:] == ["1.10", "25.0", "0.0", "noise"]
    assert "within the noise" in (tmp_path / "a.svg").read_text()


def test_compare_invents_no_spread(tmp_path, capsys):
    new = saved(tmp_path / "b", {"collective": "allreduce_async", "spread": 0.1})
    assert main(["compare", str(STORED), new]) == 0
    output = capsys.readouterr().out
    assert figures(output)[0][5:] == ["1.00", "-", "10.0", "unknown"]
    assert "# allreduce_async against allreduce\n" in output
    assert "no spread is known for A, so" in output
    assert main(["compare", str(STORED)]) == 0
    assert "no spread is known for A or B" in capsys.readouterr().out


def test_compare_with_the_baseline_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["compare", str(STORED), "--plot", str(tmp_path / "plot.png")]) == 0
    assert "# A: MPI_Allreduce" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert_refused(capsys, ["compare", STORED, "--plot", tmp_path / "plot.doc"], "cannot draw")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda document: document.update(version=2), "format version 2"),
        (lambda document: document.pop("format"), "was not written by"),
        (lambda document: document.update(rows=[]), "share no size"),
        (lambda document: document.update(rows=[3]), "not an object"),
        (lambda document: document["rows"][0].pop("size"), "'size' is missing"),
        (lambda document: document["rows"][0].update(time_us="fast"), "'time_us' is 'fast'"),
        (lambda document: document["rows"][0].update(time_us=0), "not a positive number"),
    ],
)
def test_damaged_files(tmp_path, capsys, change, cause):
    assert_refused(capsys, ["compare", STORED, changed_copy(tmp_path, change)], cause)


def test_files_that_are_not_results(tmp_path, capsys):
    assert_refused(capsys, ["compare", STORED, tmp_path / "none.json"], "No such file")
    (tmp_path / "cut.json").write_bytes(STORED.read_bytes()[:100])
    assert_refused(capsys, ["compare", STORED, tmp_path / "cut.json"], "is not JSON")
