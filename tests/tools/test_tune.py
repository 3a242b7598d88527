"""`allreduce tune`, and the file that it leaves for `auto`."""

import json
import os

import numpy as np
import pytest
from support.commands import ALLREDUCE, run
from support.job import TESTS

from allreduce import LocalPipeline, Pipeline
from allreduce.backends.select import Algorithm, Band
from allreduce.cli import main
from allreduce.comm import racer, tuning
from allreduce.comm.rankings import Race, contenders, doubtful_sizes, find_bands, judge
from allreduce.comm.samples import Timing
from allreduce.comm.tuning import ALGORITHMS, read_entries, save_entry

STORED = TESTS / "data" / "tuning-v1.json"
SHORT = ["-b", "1K", "-e", "8K", "-f", "8"]
TUNED = "the tuning table found it quickest"
ONE, TWO, RING = Algorithm("oneshot"), Algorithm("twoshot"), Algorithm("ring")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLREDUCE_TUNING_FILE", str(tmp_path / "Tuning.json"))
    return tmp_path / "Tuning.json"


def sample(**changes):
    """The stored file, with its first entry made for this machine."""
    document = json.loads(STORED.read_text())
    document["entries"][0] |= {"device": tuning.processor_name(), **changes}
    return json.dumps(document, indent=1)


def choices(*sizes, ranks=2, **options):
    with LocalPipeline(["cpu"] * ranks, **options) as pipe:
        return [pipe.explain(np.empty(size // 4, np.float32)) for size in sizes]


def tune(*arguments):
    return main(["tune", "--local", "--device", "cpu", *SHORT, *arguments])


def measures(monkeypatch, *medians):
    """Have oneshot, twoshot, ring and mpi take these times, with a spread of 10%."""
    timings = [Timing(median, 0.1) for median in medians]
    monkeypatch.setattr(racer, "race", lambda *arguments, **keywords: timings)


def test_the_stored_sample_opens():
    (_, cpu), (key, gpu) = read_entries(STORED).items()
    assert cpu["float32"][2] == Band(65537, ())
    assert key == (4, "pinned", "Sample GPU", "6 host", 1, "processes", 32, "")
    assert gpu["float32"][1].ranking[0] == Algorithm("twoshot", copy_engines=True)


@pytest.mark.parametrize("directions", [(False, True), (True, False), (False,)])
def test_a_direction_is_saved_beside_names_that_every_release_knows(file, directions):
    key, _ = list(read_entries(STORED).items())[1]
    ranking = (Algorithm("ring"), *(Algorithm("twoshot", pulls=each) for each in directions))
    table = {dtype: [Band(0, ranking)] for dtype in ("float32", "bfloat16")}
    save_entry(file, key._replace(transport="peer"), table)
    assert list(read_entries(file).values()) == [table]
    (entry,) = json.loads(file.read_text())["entries"]
    assert entry["float32"][0]["ranking"] == ["ring", "twoshot"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_auto_follows_the_file(file, caplog, encoding):
    file.write_text(sample(), encoding=encoding, newline="\r\n")
    assert [each.path for each in choices(8, 4096, 1 << 20)] == ["ring", "mpi", "twoshot"]
    assert choices(8, reproducible=True)[0].path == "twoshot"
    assert not caplog.records


@pytest.mark.parametrize("changes", [None, {"ranks": 3}, {"device": "other"}, {"mode": "mps"}])
def test_no_file_and_other_hardware_are_silent(file, caplog, changes):
    if changes:
        file.write_text(sample(**changes))
    assert choices(8)[0].reason != TUNED
    assert not caplog.records


def band(start, *ranking):
    return {"from_bytes": start, "ranking": ranking}


DAMAGE = {
    "empty": "",
    "not JSON": "\xff\0",
    "cut short": sample()[:200],
    "too deep": "[" * 100_000,
    "a list": "[]",
    "another format": sample().replace("allreduce-tuning", "allreduce-bench"),
    "a newer version": sample().replace('"version": 1', '"version": 3'),
    "a wrong type": sample(ranks="2"),
    "no bands": sample(bfloat16=None),
    "a size of true": sample(float32=[band(True, "ring")]),
    "a negative size": sample(float32=[band(-1, "ring")]),
    "an absurd size": sample(float32=[band(10**400, "ring")]),
    "an infinite size": sample(float32=[band(float("inf"), "ring")]),
    "endless digits": sample().replace('"version": 1', '"version": ' + "9" * 100_000),
    "negative ranks": sample(ranks=-2),
    "huge": lambda file: (file.touch(), os.truncate(file, 1 << 36)),
    "unsorted": sample(float32=[band(8, "ring"), band(0, "ring")]),
    "an unknown path": sample(float32=[band(0, "tree")]),
    "a list for a path": sample(float32=[band(0, ["ring"])]),
    "an unknown transport": sample(transport="pigeon"),
    "copy engines on the CPU": sample(float32=[band(0, "ring+ce")]),
    "a folder": os.mkdir,
    "a pipe": os.mkfifo,
    "unreadable": lambda file: file.symlink_to(file),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_gives_one_warning(file, caplog, damage):
    if callable(damage):
        damage(file)
    else:
        file.write_text(damage, encoding="latin-1")
    assert choices(8)[0].reason != TUNED
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert str(file) in record.getMessage()


def sum_with_own_file(files):
    from unittest import mock

    from mpi4py import MPI

    own = {"ALLREDUCE_TUNING_FILE": files[MPI.COMM_WORLD.rank]}
    with mock.patch.dict(os.environ, own), Pipeline(device="cpu") as pipe:
        x = pipe.allreduce(np.ones(2, np.float32))
        return pipe.explain(x).path, x.tolist()


def test_all_ranks_use_the_table_of_rank_0(job, tmp_path):
    (tmp_path / "a").write_text(sample(mode="processes"))
    files = [str(tmp_path / "a"), str(tmp_path / "none")]
    assert job(2).run(sum_with_own_file, files) == [("ring", [2, 2])] * 2
    assert job(2).run(sum_with_own_file, files[::-1]) == [("oneshot", [2, 2])] * 2


def test_tuning_again_keeps_the_other_entries(file, monkeypatch):
    measures(monkeypatch, 20, 30, 10, 40)
    file.write_text(sample())
    assert tune("-n", "2") == tune("-n", "3") == 0
    entries = read_entries(file)
    assert [key.ranks for key in entries] == [2, 4, 3]
    assert list(entries.items())[1] == list(read_entries(STORED).items())[1]
    for ranks in (2, 3):
        tuned = [each.reason == TUNED for each in choices(8, 8192, 8196, ranks=ranks)]
        assert tuned == [True, True, False]


def test_the_check_shows_how_far_auto_is_behind_and_saves_nothing(file, monkeypatch, capsys):
    measures(monkeypatch, 12, 15, 10, 40)
    assert tune("-n", "2", "--check") == 0
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines() if "bfloat16 " in line]
    assert [(row[0], *row[-2:]) for row in rows] == [
        ("1024", "oneshot", "20.0%"),
        ("1408", "oneshot", "20.0%"),
        ("8192", "twoshot", "50.0%"),
    ]
    assert "by the built-in rule, `auto` is 30.0% behind" in output
    assert not file.exists()
    assert tune("-n", "2") == tune("-n", "2", "--check") == 0
    assert "by its table, `auto` is 0.0% behind" in capsys.readouterr().out


def test_a_damaged_file_is_kept_and_a_newer_one_refused(file, capsys):
    for number in (1, 2):
        file.write_text(f"damage {number}")
        assert tune("-e", "1K") == 0
    assert sorted(each.read_text() for each in file.parent.glob("*.damaged-*")) == [
        "damage 1",
        "damage 2",
    ]
    capsys.readouterr()
    file.write_text(DAMAGE["a newer version"])
    assert tune() == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "format version 3" in line
    assert file.read_text() == DAMAGE["a newer version"]


def test_what_cannot_be_tuned_is_refused_at_once(capsys):
    assert tune("-n", "1") == tune() == 2  # The suite's file lies where none can be.
    assert capsys.readouterr().out == ""


def test_a_wrong_result_saves_nothing(file, monkeypatch, capsys):
    monkeypatch.setattr(LocalPipeline, "allreduce", lambda *arguments, **keywords: None)
    assert tune() == 1
    assert "oneshot got a sum of 1024 bytes of float32 wrong" in capsys.readouterr().err
    assert not file.exists()


def test_tuning_a_job(file, tmp_path, device):
    outcome = run(
        [*ALLREDUCE, "tune", "-n", 2, *SHORT, *["--device=cpu"] * (device == "cpu")], tmp_path
    )
    assert outcome.returncode == 0, outcome.stderr
    keys = list(read_entries(file))
    assert [key.transport == "shared" for key in keys] == [False] * (device == "gpu") + [True]
    assert keys[-1].mode == "processes"


def test_tuning_two_nodes(file, tmp_path, device):
    flags = ["-n", 3, "--nodes", 2, "--device", device, "-b", "1K", "-e", "1K"]
    outcome = run([*ALLREDUCE, "tune", *flags], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    ((key, table),) = read_entries(file).items()
    assert "2 loopback" in key.links
    assert key.groups == "1 x 2, 1 x 1"
    paths = {each.path for each in table["float32"][0].ranking}
    assert paths == {"hierarchical", "mpi"} or "nccl" in outcome.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("push", "pull"), [(10, 20), (20, 10)])
def test_the_tuner_decides_whether_ranks_pull(file, monkeypatch, push, pull):
    import cupy

    monkeypatch.setenv("ALLREDUCE_PULL", "0")  # Which must not keep it from timing both.
    measures(monkeypatch, 60, push, 40, pull)
    assert tune("-n", "2", "--device", "gpu") == 0
    monkeypatch.delenv("ALLREDUCE_PULL")
    with LocalPipeline([0, 1 % cupy.cuda.runtime.getDeviceCount()]) as pipe:
        assert pipe.explain(cupy.empty(256, "float32")).pulls == (pull < push)


@pytest.mark.gpu
def test_both_algorithms_of_the_pinned_transport_are_tuned(file, monkeypatch):
    import cupy

    measures(monkeypatch, 60, 50, 40, 30, 20, 10)
    assert tune("-n", "2", "--device", "gpu", "--transport", "pinned") == 0
    (table,) = read_entries(file).values()
    assert list(table["bfloat16"][0].ranking) == ALGORITHMS["pinned"][5::-1]
    gpus = cupy.cuda.runtime.getDeviceCount()
    with LocalPipeline([0, 1 % gpus], transport="pinned") as pipe:
        assert pipe.explain(cupy.empty(256, "float32")).reason == TUNED


def races_of(first, *rows, spread=0, built_in=ONE):
    """Each row has the times of oneshot, twoshot and ring, at twice the size of the row before."""
    timings = ([Timing(median, spread) for median in row] for row in rows)
    return {
        first << index: Race(dict(zip((ONE, TWO, RING), row, strict=False)), built_in)
        for index, row in enumerate(timings)
    }


@pytest.mark.parametrize(
    ("medians", "built_in", "ranking"),
    [
        ((20, 10, 30), ONE, (TWO, ONE, RING)),
        ((11, 10, 30), ONE, (ONE, TWO, RING)),
        ((10, 11, 30), TWO, (TWO, ONE, RING)),
        # Both beat the built-in choice, and which of them was the quicker makes no difference.
        ((10, 11, 30), RING, (ONE, TWO, RING)),
        ((11, 10, 30), RING, (ONE, TWO, RING)),
        ((10, 31, 30), ONE, (ONE, TWO, RING)),
    ],
)
def test_noise_decides_no_order(medians, built_in, ranking):
    assert judge(races_of(1024, medians, spread=0.2, built_in=built_in)) == {1024: ranking}


def test_a_lead_within_the_noise_counts_if_a_neighbour_bears_it_out():
    races = races_of(1024, (11, 10), (10, 11), (11, 10), (11, 10), spread=0.2)
    assert [ranking[0] for ranking in judge(races).values()] == [ONE, ONE, TWO, TWO]


def test_a_small_lead_makes_no_band():
    bands = find_bands(races_of(1024, (10, 10.2), (10.2, 10), (10.2, 10), (10, 10.1)))
    assert bands == [Band(0, (ONE, TWO)), Band(8193, ())]


def test_a_crossover_lies_where_the_times_cross():
    bands = find_bands(races_of(16 << 20, (10, 11, 40), (23, 20), (44, 40)))
    assert bands == [
        Band(0, ()),
        Band(16 << 20, (ONE, TWO, RING)),
        Band(20 << 20, (TWO, ONE, RING)),
    ]


@pytest.mark.parametrize(("last", "has_end"), [((11, 12), True), ((200, 300), False)])
def test_a_table_has_no_end_only_if_bandwidth_decides_at_its_last_size(last, has_end):
    races = races_of(1024, (10, 12), last)
    assert (find_bands(races, may_extend=True)[-1] == Band(2049, ())) == has_end
    assert find_bands(races)[-1] == Band(2049, ())


def test_only_a_costly_crossover_is_looked_at_more_closely():
    assert doubtful_sizes(races_of(1024, (10, 12), (30, 20), (60, 40)), 1.5) == {1408: 0.5}
    assert doubtful_sizes(races_of(1024, (10, 12), (30, 20)), 2) == {}
    assert doubtful_sizes(races_of(1024, (10, 10.4), (20.8, 20)), 1.5) == {}


@pytest.mark.parametrize(
    ("size", "earlier", "is_dropped"), [(8 << 20, 3, True), (8 << 20, 6, False), (1024, 3, False)]
)
def test_only_a_hopeless_algorithm_is_dropped(size, earlier, is_dropped):
    assert (contenders(races_of(size // 2, (earlier, 1), (8, 2))) == [TWO]) == is_dropped
    assert ONE in contenders(races_of(size // 2, (earlier, 1), (8, 2), spread=1.5))
