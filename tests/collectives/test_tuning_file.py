"""The tuning file has an entry for each topology, and loses none to writers that meet."""

import fcntl
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.job import TESTS

from allreduce.bootstrap.topology import Member, Topology
from allreduce.comm import tuning
from allreduce.comm.tuning import TuningFileError, read_entries, save_entry

STORED = TESTS / "data" / "tuning-v1.json"


def key_of(members):
    workspace = types.SimpleNamespace(geometry=types.SimpleNamespace(blocks=1))
    comm = types.SimpleNamespace(
        topology=Topology(tuple(members)),
        gpu=types.SimpleNamespace(name="H100", under_mps=False),
        transports=types.SimpleNamespace(workspaces={}, group_workspaces={"peer": workspace}),
    )
    return tuning.key_for(comm, "peer")


def test_the_key_tells_topologies_apart_but_not_their_names():
    def on(*nodes):
        return key_of(Member(node, str(rank)) for rank, node in enumerate(nodes))

    sockets = key_of(Member("a", str(rank), socket=rank % 2) for rank in range(4))
    simulated = on("a/0", "a/0", "a/2", "a/2")
    assert len({on(*"aaaa"), on(*"aabb"), on(*"aaab"), on(*"aabc"), sockets, simulated}) == 6
    assert on(*"aaab") == on(*"yxxx")


def test_the_key_of_a_large_job_looks_only_within_nodes():
    with mock.patch.object(Topology, "link", return_value="nvlink") as link:
        key = key_of(Member(str(rank // 8), str(rank)) for rank in range(1024))
    assert (key.links, key.groups) == ("520192 network, 3584 nvlink", "128 x 8")
    assert link.call_count == 3584


def test_writers_at_once_lose_no_entry(tmp_path):
    file = tmp_path / "cache" / "tuning.json"
    (key, table), _ = read_entries(STORED).items()
    with ThreadPoolExecutor(8) as threads, mock.patch.object(tuning, "_LOCK_SECONDS", 100):
        list(threads.map(lambda n: save_entry(file, key._replace(ranks=n), table), range(24)))
    assert sorted(key.ranks for key in read_entries(file)) == list(range(24))


def test_a_writer_that_is_stuck_keeps_nobody_waiting(tmp_path, monkeypatch):
    file = tmp_path / "cache" / "tuning.json"
    (key, table), _ = read_entries(STORED).items()
    save_entry(file, key, table)
    monkeypatch.setattr(tuning, "_LOCK_SECONDS", 0.01)
    with file.with_suffix(".json.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(TuningFileError, match="locked"):
            save_entry(file, key._replace(ranks=9), table)
        assert read_entries(file) == {key: table}
