"""`allreduce tune`, and the file that it leaves for `auto`."""

import json
import os

import numpy as np
import pytest
from support.commands import ALLREDUCE, run
from support.job import TESTS

from allreduce import LocalPipeline, Pipeline
from allreduce.backends.select import Algorithm, Band
from allreduce.bench.samples import Timing
from allreduce.bench.trial import Trial
from allreduce.cli import main
from allreduce.comm import tuning
from allreduce.comm.tuning import ALGORITHMS, read_entries, save_entry
from allreduce.diagnostics.rankings import Race, find_bands, is_hopeless, judge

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
    monkeypatch.setattr(Trial, "race", lambda *_: [Timing(median, 0.1) for median in medians])


def test_the_stored_sample_opens():
    (_, cpu), (key, gpu) = read_entries(STORED).items()
    assert cpu["float32"][2] == Band(65537, ())
    assert key == (4, "pinned", "Sample GPU", "6 host", 1, "processes", 32)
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
    "a newer version": sample().replace('"version": 1', '"version": 2'),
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


def test_a_ranking_within_the_noise_is_not_saved(file, monkeypatch, capsys):
    untuned = choices(8, 1024, 8192)
    measures(monkeypatch, 10.5, 10.4, 10, 40)
    assert tune("-n", "2") == 0
    output = capsys.readouterr().out
    assert "10.50±10.0%" in output
    tie = "oneshot, twoshot, ring are within the noise, so the built-in rule stays"
    assert f"# float32 at 1024, 8192 B: {tie}" in output
    (table,) = read_entries(file).values()
    assert table == {"float32": [Band(0, ())], "bfloat16": [Band(0, ())]}
    assert choices(8, 1024, 8192) == untuned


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
    assert "format version 2" in line
    assert file.read_text() == DAMAGE["a newer version"]


def test_what_cannot_be_tuned_is_refused_at_once(capsys):
    assert tune("-n", "1") == tune() == 2  # The suite's file lies where none can be.
    assert capsys.readouterr().out == ""


def test_a_wrong_result_saves_nothing(file, monkeypatch, capsys):
    monkeypatch.setattr(LocalPipeline, "allreduce", lambda *arguments, **keywords: None)
    assert tune() == 1
    assert "oneshot got" in capsys.readouterr().err
    assert not file.exists()


def test_tuning_a_job(file, tmp_path, device):
    outcome = run(
        [*ALLREDUCE, "tune", "-n", 2, *SHORT, *["--device=cpu"] * (device == "cpu")], tmp_path
    )
    assert outcome.returncode == 0, outcome.stderr
    keys = list(read_entries(file))
    assert [key.transport == "shared" for key in keys] == [False] * (device == "gpu") + [True]
    assert keys[-1].mode == "processes"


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
    assert [Algorithm("nccl"), *table["bfloat16"][0].ranking] == ALGORITHMS["pinned"][::-1]
    gpus = cupy.cuda.runtime.getDeviceCount()
    with LocalPipeline([0, 1 % gpus], transport="pinned") as pipe:
        assert pipe.explain(cupy.empty(256, "float32")).reason == TUNED


def times_of(*medians, spread=0):
    timings = (Timing(median, spread) for median in medians)
    return dict(zip((ONE, TWO, RING), timings, strict=False))


def bands_of(first, *rows, spread=0):
    races = {first << i: Race(times_of(*row, spread=spread), ONE) for i, row in enumerate(rows)}
    return find_bands({size: verdict.ranking for size, verdict in judge(races).items()})


@pytest.mark.parametrize(
    ("medians", "built_in", "ranking", "tied"),
    [
        ((20, 10, 30), ONE, (TWO, ONE, RING), ()),
        ((10, 11, 30), ONE, (), (ONE, TWO)),
        ((11, 10, 30), ONE, (), (ONE, TWO)),
        # Both beat the built-in choice, and which of them was the quicker makes no difference.
        ((10, 11, 30), RING, (ONE, TWO, RING), (ONE, TWO)),
        ((11, 10, 30), RING, (ONE, TWO, RING), (ONE, TWO)),
        ((10, 31, 30), ONE, (ONE, TWO, RING), ()),
    ],
)
def test_noise_decides_no_order(medians, built_in, ranking, tied):
    assert judge({1024: Race(times_of(*medians, spread=0.2), built_in)}) == {1024: (ranking, tied)}


def test_the_built_in_rule_stays_only_at_the_noisy_sizes():
    bands = bands_of(1024, (10, 20), (20, 21), (80, 40), spread=0.2)
    assert bands == [Band(0, (ONE, TWO)), Band(1448, ()), Band(2896, (TWO, ONE)), Band(4097, ())]


def test_a_small_lead_makes_no_band():
    bands = bands_of(1024, (10, 10.2), (10.3, 10), (11, 10), (10, 10.1), (10.2, 10))
    assert bands == [Band(0, (ONE, TWO)), Band(16385, ())]


def test_a_crossover_lies_between_two_sizes():
    bands = bands_of(16 << 20, (10, 12, 40), (22, 20), (44, 40))
    assert bands == [
        Band(0, ()),
        Band(16 << 20, (ONE, TWO, RING)),
        Band(23_726_566, (TWO, ONE, RING)),
    ]


@pytest.mark.parametrize(
    ("size", "earlier", "is_dropped"), [(8 << 20, 3, True), (8 << 20, 6, False), (1024, 3, False)]
)
def test_only_a_hopeless_algorithm_is_dropped(size, earlier, is_dropped):
    assert is_hopeless(ONE, size, times_of(8, 2), times_of(earlier, 1)) == is_dropped
    assert not is_hopeless(ONE, size, times_of(8, 2, spread=1.5), times_of(earlier, 1))
