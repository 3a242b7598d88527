"""What a gateway hands to NCCL, and when two nodes get a second communicator."""

import os
from unittest import mock

import pytest

from allreduce.backends import nccl_link, rails
from allreduce.backends.rails import Message, NcclRail, Transfer
from allreduce.bootstrap.groups import Groups
from allreduce.bootstrap.placement import fewest_cores

KIB = 1 << 10
SENT, RECEIVED = 0, 1 << 20


def steps_of_rank_3(has_pairs, sent_bytes, received_bytes, is_captured=False):
    """A group of NCCL's calls becomes whether it is the pair's, and a tuple for each call."""

    def group_of(_, calls, of_pair=False, if_captured=None):
        return of_pair, if_captured if is_captured else calls

    groups, resources = Groups([[0, 2], [1, 3]]), mock.Mock(**{"bootstrap.rank": 3})
    resources.nccl_link.has_pairs = has_pairs
    workspace = mock.Mock(groups=groups, place=groups.places[3], **{"capacity.message_bytes": 1})
    with mock.patch.multiple(
        rails,
        SideStreams=mock.DEFAULT,
        nccl_dtype=mock.DEFAULT,
        Address=int,
        Fork=lambda _: "fork",
        Join=lambda _: "join",
        NcclCall=lambda method, start, _, count, __, peer: (method.name, peer, start, count),
        NcclCalls=group_of,
    ):
        transfer = Transfer(2, Message(SENT, sent_bytes), Message(RECEIVED, received_bytes))
        return NcclRail(resources, workspace).steps([transfer], lambda _: [])


@pytest.mark.parametrize(("has_pairs", "nbytes"), [(False, 512 * KIB), (True, 64 * KIB - 1)])
def test_a_message_goes_whole_if_it_is_small_or_there_is_no_pair(has_pairs, nbytes):
    whole = [("send", 2, SENT, nbytes), ("receive", 2, RECEIVED, nbytes)]
    assert steps_of_rank_3(has_pairs, nbytes, nbytes) == [(False, whole)]


def test_each_direction_is_halved_by_its_own_size():
    half = 32 * KIB
    assert steps_of_rank_3(True, 2 * half + 128, 128) == [
        "fork",
        (True, [("send", 0, SENT + half + 128, half)]),
        (False, [("send", 2, SENT, half + 128), ("receive", 2, RECEIVED, 128)]),
        "join",
    ]
    assert steps_of_rank_3(True, 128, 2 * half)[1:3] == [
        (True, [("receive", 0, RECEIVED + half, half)]),
        (False, [("send", 2, SENT, 128), ("receive", 2, RECEIVED, half)]),
    ]


def test_a_graph_uses_only_one_communicator():
    nbytes = 512 * KIB
    whole = [("send", 2, SENT, nbytes), ("receive", 2, RECEIVED, nbytes)]
    steps = steps_of_rank_3(True, nbytes, nbytes, is_captured=True)
    assert steps[1:3] == [(True, []), (False, whole)]


@pytest.mark.parametrize(
    ("cores", "threads", "expected"), [(3, None, True), (2.9, None, False), (64, "2", False)]
)
def test_a_second_proxy_needs_cores_and_no_socket_threads(monkeypatch, cores, threads, expected):
    monkeypatch.setattr(nccl_link, "fewest_cores", lambda _: cores)
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_NTHREADS": threads} if threads else {})
    bootstrap = mock.Mock(gather=lambda own: [False, own])
    assert nccl_link.gains_by_a_second_proxy(bootstrap) == expected


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([("a", range(9))] * 3, 3),
        ([("a", range(8)), ("a", range(8)), ("b", range(8))], 4),
        ([("a", [0]), ("a", range(1, 64))], 1),
        ([("a", range(4)), ("a", range(64))], 2),
    ],
)
def test_ranks_of_a_machine_share_the_cores_that_they_have_in_common(ranks, expected):
    told = [(machine, cores, 64) for machine, cores in ranks]
    assert fewest_cores(mock.Mock(gather=lambda _: told)) == expected


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"])
def test_the_ranks_of_the_job_count_even_if_the_pipeline_lacks_them(monkeypatch, variable):
    monkeypatch.setenv(variable, str(4 * os.cpu_count()))
    alone = mock.Mock(gather=lambda own: [own], all_or_none=lambda step: step())
    assert fewest_cores(alone) == 0.25
