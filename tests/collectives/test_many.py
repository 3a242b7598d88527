"""allreduce_many."""

import numpy as np
import pytest
from support import reference
from support.collective_checks import reduce_cases, reduce_lists
from support.paths import every_path_and_transport, on_devices, run_on_path
from support.ranks import Case, catch, kept_pipe, open_pipe, world

from allreduce import MismatchError
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator
from allreduce.devices.parameter import MAX_LISTED_ARRAYS


@every_path_and_transport
def test_sizes_and_strides(job, device, path):
    run_on_path(job(3), reduce_lists, device, path)


def reduce_a_long_mixed_list(pipe, path):
    count = 2 * MAX_LISTED_ARRAYS + 100
    cases = [Case.random(pipe, i % 50, "bfloat16" if i % 9 else "int64") for i in range(count)]
    arrays = [case.array for case in cases]
    prepared, *_ = Communicator.of(pipe).planner.bind(
        CollectiveCall("allreduce_many", path=path), arrays
    )
    assert len(prepared.plans) == 4
    return reduce_cases(pipe, cases, "sum", path)


@on_devices("auto", "nccl", "mpi")
def test_long_lists_of_several_dtypes(job, device, path):
    run_on_path(job(2), reduce_a_long_mixed_list, device, path)


def pass_other_collections(device):
    pipe = kept_pipe(device)
    assert pipe.allreduce_many([]) == []
    cases = [Case.random(pipe, 10) for _ in range(3)]
    assert len(pipe.allreduce_many(case.array for case in cases)) == 3
    pipe.synchronize()
    for case in cases:
        case.check()
    whole = Case.random(pipe, 100)
    pipe.allreduce_many((whole.array[::2], whole.array[1::2]))
    pipe.synchronize()
    whole.check()


def test_generators_empty_lists_and_interleaved_views(job, device):
    job(2).run(pass_other_collections, device)


def pass_bad_lists(device):
    pipe = kept_pipe(device)
    floats, integers = Case.random(pipe, 100), Case.random(pipe, 100, "int32")
    x = floats.array
    bad_calls = [
        (TypeError, "must be a list, not ndarray", x, "sum"),
        (TypeError, "must be a list, not NoneType", None, "sum"),
        (ValueError, "not 'bogus'", [], "bogus"),
        (ValueError, "arrays 0 and 1 of the list share", [x[::3], x[1::2]], "sum"),
        (TypeError, "not float", [x, 1.0], "sum"),
        (TypeError, "not int32", [x, integers.array], "avg"),
        (ValueError, "arrays 0 and 2 of the list share", [x, integers.array, x], "sum"),
        (ValueError, "arrays 0 and 1 of the list share", [x[50:], x[:51]], "sum"),
    ]
    for kind, cause, arrays, op in bad_calls:
        assert cause in str(catch(kind, pipe.allreduce_many, arrays, op)[0])
    floats.assert_untouched()
    floats.reduce()


def test_a_bad_list_is_rejected_whole(job, device):
    job(2).run(pass_bad_lists, device)


def fail_to_list(device):
    def failing():
        raise KeyError("no gradient")
        yield

    with open_pipe(device) as pipe:
        case = Case(pipe, [np.ones(8, "f4")] * 2)

        def call():
            pipe.allreduce_many([case.array])
            pipe.synchronize()

        if pipe.rank == 1:
            catch(KeyError, pipe.allreduce_many, failing())
        catch(MismatchError, call)
    case.assert_untouched()


def test_a_generator_that_fails_on_one_rank_is_a_call_that_it_rejects(job, device):
    job(2).run(fail_to_list, device)


def disagree(device, lists, keywords=({}, {})):
    with open_pipe(device) as pipe:
        cases = [Case(pipe, [np.ones(count, dtype)] * 2) for count, dtype in lists[pipe.rank]]

        def call():
            pipe.allreduce_many([case.array for case in cases], **keywords[pipe.rank])
            pipe.synchronize()

        catch(MismatchError, call)
    for case in cases:
        case.assert_untouched()


@pytest.mark.parametrize(
    "lists",
    [
        ([(64, "f4"), (128, "f4")], [(128, "f4"), (64, "f4")]),
        ([(64, "f4"), (8, "i4")], [(64, "f4"), (9, "i4")]),
        ([(64, "f4")], []),
    ],
    ids=["same total", "a later launch", "empty"],
)
def test_lists_that_differ(job, device, lists):
    job(2).run(disagree, device, lists)


@pytest.mark.parametrize("odd", [{"wire": "bf16"}, {"path": "oneshot"}], ids=str)
def test_algorithms_that_differ_only_in_a_later_launch(job, device, odd):
    arrays = [(4, reference.numpy_dtype("bfloat16")), (600_000, "f4")]
    job(2).run(disagree, device, [arrays] * 2, [{}, odd])


def disagree_on_pulling(device):
    arrays = [(4, "f8"), (600_000, "f4")]
    disagree(f"{device}-{['push', 'pull'][world().rank]}", [arrays] * 2)


def test_directions_that_differ_only_in_a_later_launch(job, device):
    job(2).run(disagree_on_pulling, device)
