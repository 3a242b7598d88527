"""Bad input is rejected before anything is sent, with its cause, and the pipeline goes on."""

import pickle
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
from support import commands
from support.ranks import Case, catch, kept_pipe, open_pipe, upload, world

import allreduce
from allreduce import arrays
from allreduce.devices import discovery


def read_only():
    array = np.ones(8, np.float32)
    array.flags.writeable = False
    return array


def windows():
    return np.lib.stride_tricks.as_strided(np.ones(8, np.float32), (4, 3), (4, 4))


def tensor(make):
    import torch

    return make(torch)


BAD_CALLS = {
    "list": (lambda: [1.0, 2.0], {}, TypeError, "not list"),
    "text": (lambda: np.str_("1"), {}, TypeError, "dtype str32 is not supported"),
    "read-only": (read_only, {}, ValueError, "read-only"),
    "broadcast": (lambda: np.broadcast_to(np.ones(1), 8), {}, ValueError, "read-only"),
    "windows": (windows, {}, ValueError, "overlap"),
    "complex": (lambda: np.ones(8, np.complex64), {"op": "max"}, TypeError, "complex64"),
    "bool": (lambda: np.ones(8, bool), {"op": "avg"}, TypeError, "bool"),
    "objects": (lambda: np.ones(8, object), {}, TypeError, "object"),
    "dates": (lambda: np.ones(8, "M8[s]"), {}, TypeError, "datetime64"),
    "byte-swapped": (lambda: np.ones(8, ">f4"), {}, TypeError, "byte order"),
    "masked": (lambda: np.ma.ones(8), {}, TypeError, "mask"),
    "op": (lambda: np.ones(8), {"op": "median"}, ValueError, "op must be one of"),
    "op type": (lambda: np.ones(8), {"op": ["sum"]}, TypeError, "op must be one of"),
    "integer avg": (lambda: np.ones(8, np.int32), {"op": "avg"}, TypeError, "floating-point"),
    "path": (lambda: np.ones(8), {"path": "tree"}, ValueError, "path must be one of"),
    "nccl on the CPU": (lambda: np.ones(8), {"path": "nccl"}, ValueError, "GPU arrays only"),
    "stream on the CPU": (lambda: np.ones(8), {"stream": 0}, ValueError, "on the CPU"),
    "torch expand": (lambda: tensor(lambda t: t.ones(1).expand(8)), {}, ValueError, "overlap"),
    "torch sparse": (lambda: tensor(lambda t: t.ones(8).to_sparse()), {}, TypeError, "sparse"),
    "torch meta": (lambda: tensor(lambda t: t.ones(8, device="meta")), {}, ValueError, "meta"),
    "torch conj": (lambda: tensor(lambda t: (t.ones(8) * 1j).conj()), {}, ValueError, "conj"),
}


def make_bad_call(device, name):
    pipe = kept_pipe(device)
    make, keywords, kind, _ = BAD_CALLS[name]
    array = make()
    before = repr(array)
    error, _ = catch(kind, pipe.allreduce, array, **keywords)
    assert repr(array) == before
    Case.random(pipe, 8).reduce()
    return str(error)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_call_that_all_ranks_reject(job, device, name):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    for message in job(2).run(make_bad_call, device, name):
        assert BAD_CALLS[name][3] in message


def make_bad_gpu_calls():
    import cupy

    pipe = kept_pipe("gpu")
    array = cupy.ones(8, cupy.float32)
    misaligned = cupy.ndarray(4, cupy.float32, array.data + 1)
    with open_pipe("cpu") as on_cpu:
        errors = [
            catch(ValueError, pipe.allreduce, cupy.broadcast_to(array, (2, 8))),
            catch(ValueError, pipe.allreduce, misaligned),
            catch(TypeError, pipe.allreduce, array, stream="default"),
            catch(ValueError, on_cpu.allreduce, array),
        ]
    Case.random(pipe, 8).reduce()
    return [str(error) for error, _ in errors]


@pytest.mark.gpu
def test_bad_gpu_calls(job):
    causes = ("overlap", "aligned", "stream must be", "the pipeline is on the CPU")
    for cause, message in zip(causes, job(2).run(make_bad_gpu_calls)[0], strict=True):
        assert cause in message


def make_more_bad_calls_than_the_flight_recorder_holds():
    pipe = kept_pipe("cpu")
    for _ in range(5000):
        catch(TypeError, pipe.allreduce, None)
    Case.random(pipe, 8).reduce()


def test_many_argument_errors_in_a_row(job):
    job(2).run(make_more_bad_calls_than_the_flight_recorder_holds)


def misuse_pipeline(device):
    with open_pipe(device, reproducible=True) as pipe:
        array = upload(pipe, np.ones(8))
        errors = [
            catch(ValueError, pipe.allreduce, array, path="ring"),
            catch(ValueError, pipe.empty, (2, -1), "float32"),
            catch(ValueError, pipe.empty, [1] * 70, "float32"),
            catch(TypeError, pipe.empty, 2.5, "float32"),
            catch(TypeError, pipe.empty, 2, "longdouble"),
            catch(TypeError, pipe.empty, 2, "float32", like=[]),
        ]
        catch(TypeError, pipe.explain, [] if pipe.rank else None)
    pipe.close()
    errors += [catch(ValueError, call) for call in (pipe.barrier, lambda: pipe.allreduce(array))]
    assert (pipe.rank, pipe.size) == (world().rank, 2)
    return [str(error) for error, _ in errors]


def test_misuse_of_the_other_methods(job, device):
    causes = (
        "reproducible",
        "negative",
        "too large",
        "shape must",
        "complex64",
        "not list",
        "closed",
        "closed",
    )
    for cause, message in zip(causes, job(2).run(misuse_pipeline, device)[0], strict=True):
        assert cause in message


def create_pipeline(kind, keywords):
    return str(catch(kind, allreduce.Pipeline, **keywords)[0])


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        ({"comm": "world"}, TypeError, "mpi4py"),
        ({"device": "cuda"}, ValueError, "GPU index or 'cpu'"),
        ({"device": -1}, ValueError, "negative"),
        ({"device": 1.0}, TypeError, "GPU index or 'cpu'"),
        ({"device": 99}, allreduce.SetupError, "99"),
        ({"path": "fast"}, ValueError, "path must be"),
        ({"transport": "tcp"}, ValueError, "transport must be"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"timeout": float("nan")}, ValueError, "positive"),
        ({"timeout": "5"}, TypeError, "seconds"),
        ({"check": "no"}, TypeError, "True or False"),
        ({"path": "ring", "reproducible": True}, ValueError, "ring order"),
        ({"device": "cpu", "path": "nccl"}, allreduce.SetupError, "needs a GPU"),
        ({"device": "cpu", "transport": "peer"}, allreduce.SetupError, "needs a GPU"),
    ],
)
def test_bad_options(job, keywords, kind, cause):
    for message in job(2).run(create_pipeline, kind, keywords):
        assert cause in message


def open_with_a_gpu_but_no_cupy():
    with (
        mock.patch.object(discovery, "visible_gpus", return_value=["GPU-0"]),
        mock.patch.dict(sys.modules, {"cupy": None}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with allreduce.Pipeline() as pipe:
            error, _ = catch(allreduce.SetupError, allreduce.Pipeline, device=0)
            return pipe.device, [str(warning.message) for warning in caught], str(error)


def test_a_missing_cupy_names_the_extra(job):
    device, (warning,), error = job(2).run(open_with_a_gpu_but_no_cupy)[0]
    assert device == "cpu"
    assert "pip install 'allreduce[cuda1" in warning
    assert "pip install 'allreduce[cuda1" in error


ALONE = """
import allreduce, numpy
pipe = allreduce.Pipeline(device="cpu")
print(pipe.size, pipe.allreduce(numpy.ones(1)))
"""
WITH_WORLD = "import allreduce; from mpi4py import MPI; allreduce.Pipeline(MPI.COMM_WORLD)"
UNDER_SRUN = "import os, mpi4py.MPI; os.environ['PMI_SIZE'] = '1'"
WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None"


@pytest.mark.parametrize("prelude", ["", WITHOUT_MPI])
def test_without_a_launcher_the_world_is_one(tmp_path, prelude):
    assert commands.run([sys.executable, "-c", prelude + ALONE], tmp_path).stdout == "1 [1.]\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (ALONE, "did not join them"),
        (UNDER_SRUN + ALONE, "did not join them"),
        (WITHOUT_MPI + ALONE, "'allreduce[mpich]'"),
        (WITH_WORLD, "did not join them"),
    ],
    ids=["default", "nested launchers", "no MPI", "named world"],
)
def test_a_launcher_that_mpi_did_not_join(tmp_path, code, cause):
    outcome = commands.run([sys.executable, "-c", code], tmp_path, WORLD_SIZE="2")
    assert "SetupError: torchrun" in outcome.stderr
    assert cause in outcome.stderr


def choose_gpu_in_half_the_job():
    half = world().Split(world().rank // 2)
    with mock.patch("allreduce.bootstrap.placement._open_gpu", return_value=None) as open_gpu:
        allreduce.Pipeline(half).close()
    half.Free()
    return open_gpu.call_args.args[1]


def test_parts_of_a_job_default_to_different_gpus(job):
    assert job(4).run(choose_gpu_in_half_the_job) == [0, 1, 2, 3]


def fail_set_up_more_often_than_mpi_has_communicators():
    for _ in range(2100):
        catch(allreduce.SetupError, allreduce.Pipeline, device=99)


@pytest.mark.slow
def test_a_failed_set_up_frees_its_communicator(job):
    job(2).run(fail_set_up_more_often_than_mpi_has_communicators)


def test_only_a_gpu_array_with_elements_must_be_aligned():
    """CuPy's view of bytes as floats keeps an empty array's strides."""

    def describe(columns):
        return arrays.describe((arrays.CUPY, 0, np.dtype("f4"), (5, columns), (9, 4), 0))

    assert describe(0).count == 0
    with pytest.raises(ValueError, match="not aligned to their 4 bytes"):
        describe(2)


def test_errors_keep_their_ranks_when_pickled():
    error = pickle.loads(pickle.dumps(allreduce.PeerLostError("gone", [3, 1])))
    assert (type(error), str(error), error.ranks) == (allreduce.PeerLostError, "gone", [1, 3])
