"""What an elastic pipeline does when ranks die, hang, disagree and join."""

import numpy as np
import pytest
from support.elastic import run_elastic, said
from support.traces import read_trace

import allreduce
from allreduce.devices import layout


def test_the_loop_survives_rank_0_and_a_replacement_takes_the_state(tmp_path, device):
    script = """
        weights, step = xp.zeros((3, 70_000), np.float32), np.array(0)
        others = [np.zeros(6, "U2")[::-2], xp.zeros((0, 2)), xp.zeros((4, 3), np.int16).T]
        with elastic(state=[weights, step, *others]) as pipe:
            if step == 0:
                others[0][:], others[2][:] = ["a", "b", "ö"], xp.arange(4)
            gradient = pipe.empty(weights.shape, np.float32)
            while True:
                if step == 5 and pipe.members[pipe.rank] == 0:
                    die()
                gradient[...] = 2
                pipe.allreduce(gradient, "avg")
                if pipe.commit():
                    weights += gradient
                    step += 1
                    if 3 in pipe.members:
                        break
            assert bool((weights == 2 * int(step)).all())
            say(pipe.rank, pipe.size, pipe.members, *others[0], others[2][2].tolist())
    """
    outcome = run_elastic(tmp_path, 3, script, "--respawn", 1, device=device)
    assert said(outcome) == [f"{rank} 3 [1, 2, 3] a b ö [0, 1, 2, 3]" for rank in range(3)]
    assert "(member 0) was killed by signal 9; starting another" in outcome.stderr
    assert outcome.stderr.count("regrouped with member 0 lost") == 1


@pytest.mark.parametrize("nodes", [1, 2])
def test_after_a_loss_every_call_returns_and_the_commit_says_so(tmp_path, device, nodes):
    script = """
        from allreduce import ops

        @ops.compile(retrace=False)
        def compiled(x, pipe, calls):
            ops.add(calls, 1.0, out=calls)
            return ops.mul(ops.allreduce(x, pipe), float(pipe.size))

        def step(pipe, calls):
            x, whole = xp.ones(8, np.float32), xp.ones(8 * pipe.size, np.float32)
            handle = pipe.allreduce_async(x)
            assert handle.wait() is x and handle.done() in (True, False)
            assert pipe.allreduce(x, "min") is x and pipe.allreduce(x, path="mpi") is x
            assert pipe.allreduce_many(iter([x]))[0] is x
            assert isinstance(pipe.allreduce(1.5), float)
            assert pipe.broadcast(x, 1) is x and pipe.reduce(x) is x
            assert pipe.allgather(x, whole) is whole and pipe.reduce_scatter(whole, x) is x
            assert pipe.gather(x, whole) is whole and pipe.scatter(whole, x) is x
            pipe.alltoall(whole, whole.copy())
            pipe.allreduce_rmsnorm(x, x.copy(), x.copy())
            assert pipe.empty(3, np.int8).shape == (3,)
            with pipe.split(0) as part:
                part.broadcast(x, root=1)
            pipe.synchronize()
            pipe.barrier()
            return compiled(xp.ones(4, np.float32), pipe, calls)

        with elastic() as pipe:
            calls = xp.zeros(1, np.float32)
            for number in range(5):
                if number == 3 and pipe.rank == 1:
                    die()
                result = step(pipe, calls)
                is_whole = pipe.commit()
                if pipe.rank == 0:
                    say(number, pipe.members, float(calls[0]), is_whole and float(result[0]))
    """
    assert said(run_elastic(tmp_path, 3, script, "--nodes", nodes, device=device)) == [
        "0 [0, 1, 2] 1.0 9.0",
        "1 [0, 1, 2] 2.0 9.0",
        "2 [0, 1, 2] 3.0 9.0",
        "3 [0, 2] 4.0 False",
        "4 [0, 2] 5.0 4.0",
    ]


@pytest.mark.parametrize("missed_vote", [1, 2])
def test_a_rank_that_does_not_see_a_vote_pass_answers_as_the_others(tmp_path, missed_vote):
    """The first vote opens the pipeline, and the second is a commit."""
    script = f"""
        from allreduce.comm.communicator import Communicator

        vote, votes = Communicator.vote, []

        def unlucky_vote(comm, is_yes):
            votes.append(vote(comm, is_yes))
            if len(votes) == {missed_vote} and comm.rank == 0:
                wait_for_file("passed {missed_vote}")
                raise allreduce.PeerLostError("a link broke")
            if comm.rank == 1:
                Path(f"passed {{len(votes)}}").touch()
            return votes[-1]

        Communicator.vote = unlucky_vote
        with elastic() as pipe:
            say([pipe.commit() for _ in range(3)], pipe.members)
    """
    answers = {1: [False, True, True], 2: [True, False, True]}[missed_vote]
    assert said(run_elastic(tmp_path, 2, script)) == [f"{answers} [0, 1]"] * 2


def test_a_late_rank_is_dropped_and_fenced_and_may_join_again(tmp_path, device):
    script = """
        from allreduce.comm.communicator import Communicator

        with elastic() as pipe:
            shared, comm = pipe.empty(1 << 20, np.uint8), Communicator.of(pipe)
            shared[...] = 7
            pipe.barrier()
            comm.monitor.set_timeout(0.5)
            if pipe.rank == 1:
                (allocation,) = comm.transports.heap_for(device is None)._allocations
                wait_for_file("dropped")
                # As a kernel would, which was stopped in the middle of a direct call.
                comm.device_for(device is None).clear(allocation.region.addresses[0], 1 << 20)
                pipe.allreduce(xp.ones(4))
                with pytest.raises(allreduce.PeerLostError, match="member 1 was dropped"):
                    pipe.commit()
            else:
                pipe.allreduce(xp.ones(4))
                say(pipe.commit(), pipe.members)
                Path("dropped").touch()
                while pipe.commit():
                    pass
                say("untouched", bool((shared == 7).all()), pipe.members)
                sys.exit()
        with elastic() as pipe:
            say("back", pipe.members)
    """
    outcome = run_elastic(tmp_path, 2, script, device=device)
    assert said(outcome) == ["False [0]", "back [0, 2]", "untouched True [0, 2]"]
    assert "rank 1 did not answer" in outcome.stderr


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_link_that_breaks_in_a_call_costs_only_that_step(tmp_path, nodes):
    script = """
        from unittest import mock
        from allreduce.comm.executor import Executor
        from allreduce.fault.monitor import BrokenLinkError

        with elastic() as pipe:
            broken = mock.Mock(side_effect=BrokenLinkError("the cable is out"))
            with mock.patch.object(Executor, "run", broken if pipe.rank else Executor.run):
                pipe.allreduce(np.ones(4))
            say(pipe.commit(), pipe.allreduce(1), pipe.commit())
    """
    outcome = run_elastic(tmp_path, 2, script, "--nodes", nodes)
    assert said(outcome) == ["False 2 True"] * 2
    assert "the cable is out" in outcome.stderr


def test_a_commit_answers_for_the_parts_too(tmp_path):
    script = """
        with elastic() as pipe:
            part = pipe.split(pipe.rank % 2)
            with pytest.raises(ValueError, match="commit the pipeline that it was split from"):
                part.commit()
            say(pipe.rank, part.members, part.allreduce(1), pipe.commit())
            if pipe.rank == 2:
                with pytest.raises(KeyError), part:
                    raise KeyError
            else:
                part.allreduce(np.ones(4))
            say(pipe.rank, pipe.commit(), pipe.members, pipe.commit())
            with pytest.raises(ValueError, match="closed"):
                part.allreduce(1)
    """
    assert said(run_elastic(tmp_path, 3, script)) == [
        "0 False [0, 1, 2] True",
        "0 [0, 2] 2 True",
        "1 False [0, 1, 2] True",
        "1 [1] 1 True",
        "2 False [0, 1, 2] True",
        "2 [0, 2] 2 True",
    ]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_mismatch_still_raises(tmp_path, device, nodes):
    script = """
        with pytest.raises(allreduce.MismatchError, match="float64"), elastic() as pipe:
            pipe.allreduce(xp.ones(4 + pipe.rank))
            pipe.commit()
        say("raised")
    """
    outcome = run_elastic(tmp_path, 2, script, "--nodes", nodes, device=device)
    assert said(outcome) == ["raised"] * 2


def test_a_joiner_that_does_not_fit_is_refused_and_the_job_never_notices(tmp_path):
    script = """
        from unittest import mock

        def refusal(**options):
            with pytest.raises(allreduce.SetupError) as caught:
                elastic(**{"state": [np.zeros(3)], **options})
            say(caught.value)

        if os.environ["LOCAL_RANK"] == "2":
            refusal(state=[np.zeros(4)])
            refusal(state=[np.zeros(3, np.float32)])
            refusal(state=[])
            refusal(reproducible=True)
            with mock.patch("allreduce.devices.layout.build_id", lambda: "other"):
                refusal()
            Path("refused").touch()
            wait_for_file("closed")
            refusal()
        else:
            with elastic(state=[np.zeros(3)]) as pipe:
                while not pipe.allreduce(Path("refused").exists(), "and"):
                    assert pipe.commit()
                assert pipe.members == [0, 1]
            Path("closed").touch()
    """
    lines = said(run_elastic(tmp_path, 3, script))
    assert lines[0] == "the job has ended, so this process cannot join it"
    assert [
        each.removeprefix("this process cannot join the job: it has ") for each in lines[1:]
    ] == [
        "a state of length 0, and the job a state of length 1",
        f"build other of allreduce, and the job build {layout.build_id()} of allreduce",
        "float32[3] on the CPU as state[0], and the job float64[3] on the CPU as state[0]",
        "float64[4] on the CPU as state[0], and the job float64[3] on the CPU as state[0]",
        "reproducible=True, and the job reproducible=False",
    ]


def test_a_joiner_with_which_set_up_fails_gives_way(tmp_path):
    script = """
        with elastic(path="oneshot") as pipe:
            if pipe.rank == 0:
                while not Path("refused").exists() or pipe.size > 1:
                    pipe.commit()
                say("goes on", pipe.commit())
                sys.exit()
            pipe._lifecycle.leave("moved", True)
        os.environ["ALLREDUCE_NODE_NAME"] = "elsewhere"
        with pytest.raises(allreduce.SetupError, match="path 'oneshot' cannot run"):
            elastic(path="oneshot")
        Path("refused").touch()
    """
    assert said(run_elastic(tmp_path, 2, script)) == ["goes on True"]


def test_the_history_the_status_and_the_trace_follow_a_regrouping(tmp_path, device):
    script = """
        import json, subprocess

        def status():
            command = sys.executable, "-m", "allreduce", "status", "--json", str(os.getpid())
            (job,) = json.loads(subprocess.check_output(command))["jobs"]
            return job["is_elastic"], [each["size"] for each in job["pipelines"]]

        with elastic() as pipe:
            pipe.allreduce(xp.ones(5))
            assert pipe.commit()
            pipe._comm.monitor.set_timeout(0.5)
            if pipe.rank == 1:  # It is dropped, and still holds the old control block.
                time.sleep(600)
            assert not pipe.commit()
            pipe.allreduce(xp.ones(6))
            say(*(each.call.split()[2] for each in pipe.history() if "sum" in each.call))
            say(*status())
    """
    trace = tmp_path / "trace.json"
    outcome = run_elastic(tmp_path, 2, script, device=device, ALLREDUCE_TRACE=str(trace))
    assert said(outcome) == ["True [1]", "float64[5] float64[6]"]
    sums = [each for each in read_trace(trace).of("rank 0 (", "call") if "sum" in each.name]
    assert len(sums) == len({each.pipeline for each in sums}) == 2


@pytest.mark.slow
def test_nothing_piles_up_over_100_regroupings(tmp_path, device):
    script = """
        import gc, threading
        gc.disable()  # A program may go long without a collection.

        def held():
            time.sleep(0.2)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            mappings = Path("/proc/self/maps").read_text().count("memfd:")
            counts = mappings, len(os.listdir("/proc/self/fd")), threading.active_count()
            blocks = sys.getallocatedblocks()
            free = 0 if device else xp.cuda.Device().mem_info[0]
            return counts, pages * os.sysconf("SC_PAGESIZE") / 2**20, free / 2**20, blocks

        def is_whole(pipe):
            pipe.allreduce(x)
            return pipe.commit()

        x, seen = xp.zeros(1 << 16, np.float32), []
        if os.environ["LOCAL_RANK"] == "1":
            for number in range(55):
                with pytest.raises(KeyError), elastic(state=[x]) as pipe:
                    assert is_whole(pipe)
                    raise KeyError
                wait_for_file(f"alone {number}")
        else:
            with elastic(state=[x]) as pipe:
                for number in range(55):
                    while is_whole(pipe) or pipe.size > 1:
                        pass
                    if number in (4, 54):
                        seen.append(held())
                    Path(f"alone {number}").touch()
            (counts, host, free, blocks), (later_counts, later_host, later_free, more) = seen
            assert later_counts == counts and later_host < host + 4 and later_free > free - 32, seen
            assert more < blocks + 10_000, seen  # The history is still filling.
            say("flat")
    """
    outcome = run_elastic(tmp_path, 2, script, device=device)
    assert said(outcome) == ["flat"]
    assert "was dropped" not in outcome.stderr


def test_with_no_launcher_it_is_a_world_of_one():
    with allreduce.Pipeline(device="cpu", elastic=True, state=iter([np.zeros(2)])) as pipe:
        assert (pipe.allreduce(3), pipe.commit(), pipe.members) == (3, True, [0])
        with pytest.raises(allreduce.SetupError, match="has an elastic pipeline already"):
            allreduce.Pipeline(device="cpu", elastic=True)
    with pytest.raises(ValueError, match="closed"):
        pipe.commit()


def test_a_plain_pipeline_refuses_to_commit_and_goes_on(job):
    def on_rank():
        with allreduce.Pipeline(device="cpu") as pipe:
            if pipe.rank == 0:
                with pytest.raises(ValueError, match="create it with `elastic=True`"):
                    pipe.commit()
            with pytest.raises(allreduce.SetupError, match="ends every rank when one dies"):
                allreduce.Pipeline(device="cpu", elastic=True)
            return pipe.members, pipe.allreduce(1)

    assert job(2).run(on_rank) == [([0, 1], 2)] * 2


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"elastic": 1}, TypeError, "elastic must be True or False"),
        ({"elastic": False, "state": []}, ValueError, "only an elastic pipeline has a state"),
        ({"state": np.zeros(2)}, TypeError, "state must be a list, not ndarray"),
        ({"state": {"x": np.zeros(2)}}, TypeError, r"pass its `values\(\)`"),
        ({"state": [np.zeros(2), 0]}, TypeError, r"state\[1\] must be .* not int"),
        ({"state": [np.int64(0)]}, TypeError, r"state\[0\] must be .* not int64"),
        ({"state": [np.broadcast_to(0, 2)]}, ValueError, r"state\[0\]: the array is read-only"),
        ({"state": [np.array([None])]}, TypeError, r"state\[0\]: .*object"),
        ({"comm": "world"}, ValueError, "takes no `comm`"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        allreduce.Pipeline(**{"device": "cpu", "elastic": True, **arguments})
