"""What the backend assumes of PyTorch: it lies in `compat/`, which checks it at import."""

import ast
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.commands import run, write_script
from support.torch_groups import in_group

import allreduce.torch
from allreduce.torch import compat
from allreduce.torch.process_group import PipelineGroup

C10D = "torch.distributed.distributed_c10d"
before_2_14 = pytest.mark.skipif(torch.__version__ >= "2.14", reason="PyTorch tells of a batch")
# Private too, though they have no underscore.
UNMARKED = {"distributed_c10d", "f_back", "f_locals"}


@pytest.mark.parametrize("installed", ["2.6.0+cu124", "2.9.0"])
def test_an_old_pytorch_gets_one_clear_line(tmp_path, installed):
    """This one has nothing but its version, so no other import may come before the check."""
    write_script(tmp_path, f"__version__ = {installed!r}", "torch.py")
    outcome = run([sys.executable, write_script(tmp_path, "import allreduce.torch")], tmp_path)
    assert outcome.stderr.splitlines()[-1].startswith(
        f"ImportError: allreduce.torch needs PyTorch 2.9.1 or later, but {installed} is installed"
    )


def import_again():
    """Run the checks again, on copies of the modules."""
    with mock.patch.dict(sys.modules), mock.patch.object(allreduce.torch, "compat"):
        for name in [name for name in sys.modules if name.startswith(compat.__name__)]:
            del sys.modules[name]
        importlib.import_module(compat.__name__)


@pytest.mark.parametrize("installed", ["2.9.1", "2.10.0a0+git1a2b3c", "3.0.0.dev20270101+cu130"])
def test_later_versions_are_taken(installed):
    with mock.patch.object(torch, "__version__", installed):
        import_again()


def import_error():
    """Run the checks again, and return the message with which they fail."""
    with pytest.raises(ImportError) as caught:
        import_again()
    message = str(caught.value)
    assert f"PyTorch {torch.__version__}" in message
    assert "pip install" in message
    return message


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("group", f"variable `group` of `{C10D}.destroy_process_group`"),
        ("destroy_process_group", f"function `{C10D}.destroy_process_group`"),
        pytest.param("reqs", f"variable `reqs` of `{C10D}.batch_isend_irecv`", marks=before_2_14),
        pytest.param("p2p_op_list", "variable `p2p_op_list`", marks=before_2_14),
    ],
)
def test_a_renamed_function_or_local_fails_the_import(tmp_path, name, told):
    loaded = importlib.import_module(C10D)
    edited = tmp_path / "edited.py"
    source = Path(loaded.__file__).read_text(encoding="utf-8")
    edited.write_text(re.sub(rf"\b{name}\b", "renamed", source), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(C10D, edited)
    with mock.patch.object(loaded, "__spec__", spec):
        assert told in import_error()


def test_a_renamed_argument_fails_the_import(monkeypatch):
    def helper(backend, backend_options, timeout, device): ...

    monkeypatch.setattr(f"{C10D}._new_process_group_helper", helper)
    assert f"argument `device_id` of `{C10D}._new_process_group_helper`" in import_error()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (dist.distributed_c10d, "_world"),
        (dist.distributed_c10d, "_new_process_group_helper"),
        (dist.distributed_c10d, "_get_process_group_store"),
        (sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers"),
        (dist.ProcessGroup, "_register_backend"),
        (dist.ProcessGroupGloo, "_Options"),
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_EnablePythonDispatcher"),
        (dist.Reducer, "_rebuild_buckets"),
        (torch._C._dynamo.eval_frame, "set_code_exec_strategy"),
        (torch.ops._c10d_functional.all_gather_into_tensor_out.default, "_op_dk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_attribute_fails_the_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    assert f".{name}" in import_error()


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="PyTorch has no shrink_group")
def test_only_a_pytorch_that_shrinks_needs_the_steps_of_that(monkeypatch):
    monkeypatch.delattr(f"{C10D}._finalize_shrunk_group")
    assert "._finalize_shrunk_group" in import_error()
    monkeypatch.delattr(f"{C10D}.shrink_group")
    import_again()


def test_only_a_cuda_build_needs_the_raw_stream(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    import_again()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert "torch._C._cuda_getCurrentRawStream" in import_error()


def test_a_program_may_wrap_pytorchs_functions():
    with mock.patch(f"{C10D}.batch_isend_irecv"):
        import_again()


def probe_a_batch(device):
    """Only GPU tensors are probed in use, so this stands in for the group's own step."""
    seen = []

    def point_to_point(*_):
        seen.append(compat.groups.unsent_batch())
        return mock.Mock()

    peer = 1 - dist.get_rank()
    batch = [dist.P2POp(op, torch.ones(1), peer) for op in (dist.isend, dist.irecv)]
    with mock.patch.object(PipelineGroup, "_point_to_point", point_to_point):
        dist.batch_isend_irecv(batch)
        dist.isend(torch.ones(1), peer)
    assert seen == [batch, [], None]


@before_2_14
@pytest.mark.usefixtures("with_torch")
def test_a_send_finds_its_batch(job):
    job(2).run(in_group, probe_a_batch, "cpu")


def is_private(name):
    return re.fullmatch(r"_(?!_)\w+", name) is not None


def defined_names(source):
    """Yield the names of the methods and the attributes that a module defines."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def private_names(source, own):
    """Yield the private names that a module takes from elsewhere: as attribute, import or string.

    Those in `own` are the package's, or override a virtual method, and may be used on `self`.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_own = node.attr in own and ast.unparse(node.value) in ("self", "super()")
            names = [] if is_own or node.attr == "_replace" else [node.attr]  # A named tuple's.
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            names = [] if paths[0] == "allreduce._native" else ".".join(paths).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [] if " " in node.value else re.split("[.:]", node.value)
        else:
            continue
        yield from (name for name in names if is_private(name) or name in UNMARKED)


def test_no_other_file_touches_what_is_private_to_pytorch():
    files = Path(allreduce.torch.__file__).parent.glob("*.py")
    sources = {file.name: file.read_text() for file in files}
    own = {name for source in sources.values() for name in defined_names(source)}
    found = {name: list(private_names(source, own)) for name, source in sources.items()}
    assert "process_group.py" in found
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("torch._C.f()", ["_C"]),
        ("options._timeout = 1", ["_timeout"]),
        ("self._register_backend()", ["_register_backend"]),
        ("self.nccl._end_coalescing()\ndef _end_coalescing(): ...", ["_end_coalescing"]),
        ("getattr(gloo, '_allgather_base')", ["_allgather_base"]),
        ("from torch._dynamo import config", ["_dynamo"]),
        ("import torch.distributed.distributed_c10d", ["distributed_c10d"]),
        ("def _allgather_base(self): self._own = self._allgather_base.__name__", []),
    ],
)
def test_the_search_for_private_names(source, found):
    assert list(private_names(source, set(defined_names(source)))) == found
