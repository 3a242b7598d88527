"""What is shipped, and what importing it costs."""

import ast
import re
import sys
import tarfile

import pytest
from support.commands import run
from support.job import TESTS

from allreduce import _native
from allreduce.devices.files import installed

ROOT = TESTS.parent


def test_importing_loads_no_heavy_library(tmp_path):
    heavy = {"cupy", "cuda", "ml_dtypes", "mpi4py", "torch", "pytest"}
    code = f"import sys, allreduce.ops, allreduce.testing; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


def test_the_pytest_plugin_loads_nothing_until_it_is_used(tmp_path):
    code = "import sys, _allreduce_pytest; print({'allreduce', 'numpy'} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


@pytest.mark.parametrize("value", [None, "", "0", "Off"])
def test_pytorchs_plugin_loads_and_sets_nothing_unless_it_is_asked(tmp_path, value):
    code = """if True:
        import os, sys
        from importlib.metadata import distribution
        (entry,) = distribution("allreduce").entry_points.select(group="torch.backends")
        modules, variables = set(sys.modules), dict(os.environ)
        entry.load()()
        print(set(sys.modules) - modules, os.environ == variables)
    """
    variables = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    variables |= {} if value is None else {"ALLREDUCE_TORCH": value}
    outcome = run([sys.executable, "-c", code], tmp_path, **variables)
    assert (outcome.stdout, outcome.stderr) == ("{'_allreduce_torch'} True\n", "")


def test_a_checkout_borrows_what_the_build_adds_from_the_installed_copy():
    code = """if True:
        import numpy as np, allreduce
        with allreduce.LocalPipeline(["cpu"] * 2) as pipe:
            print(allreduce.__file__, pipe.allreduce([np.ones(1), np.ones(1)])[0])
    """
    outcome = run([sys.executable, "-c", code], ROOT, PYTHONDONTWRITEBYTECODE="1")
    assert outcome.stdout == f"{ROOT / 'allreduce/__init__.py'} [2.]\n", outcome.stderr


def test_what_is_built_links_only_the_compilers_own_libraries():
    allowed = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?)\.so\.\d+|ld-linux.*"
    for library in (_native.__file__, *installed("lib").glob("*.so")):
        dynamic = run(["readelf", "--dynamic", library], None, LC_ALL="C").stdout
        needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
        assert needed
        assert [name for name in needed if not re.fullmatch(allowed, name)] == []


def declared_in(body):
    """Return the names that a stub's statements declare, each with its statement."""
    kinds = ast.ClassDef, ast.FunctionDef
    names = {node.name: node for node in body if isinstance(node, kinds)}
    for node in body:
        match node:
            case ast.AnnAssign(ast.Name(name), value=None) | ast.Assign([ast.Name(name)]):
                names[name] = node
    return {name: node for name, node in names.items() if not name.startswith("__")}


def defined_in(scope):
    names = getattr(scope, "__members__", vars(scope))  # An enum has more that is not its own.
    return {name for name in names if not name.startswith("__")}


def test_the_stub_declares_the_names_of_the_extension_module():
    declared = declared_in(ast.parse((ROOT / "allreduce/_native.pyi").read_text()).body)
    # Python gets a CpuLaunch only as a Launch, and a type variable is the stub's alone.
    assert set(declared) - {"_Result"} == defined_in(_native) - {"CpuLaunch"}
    for name, node in declared.items():
        if isinstance(node, ast.ClassDef):
            assert set(declared_in(node.body)) == defined_in(getattr(_native, name)), name


def nodes_of_the_package():
    for file in (ROOT / "allreduce").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            yield str(file.relative_to(ROOT / "allreduce")), node


def test_only_the_test_jobs_shipping_can_unpickle():
    unpicklers = {"pickle", "_pickle", "cloudpickle", "marshal", "shelve", "multiprocessing"}
    importers = set()
    for file, node in nodes_of_the_package():
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            if unpicklers & {name.partition(".")[0] for name in names}:
                importers.add(file)
        assert not (isinstance(node, ast.keyword) and node.arg == "allow_pickle"), file
    assert importers == {"testing/shipping.py"}


# mpi4py's lower-case methods pickle. Some share their names with ours and a socket's.
ONLY_MPI = r"[ibs]+send|i?mprobe|irecv|sendrecv|bcast|scatter|alltoall|(ex)?scan|neighbor_.*"
ALSO_OTHERS = r"send|recv|gather|allgather|reduce|allreduce"


def pickles_through_mpi(node):
    if not isinstance(node, ast.Attribute):
        return False
    owner = ast.unparse(node.value).replace("comm.bootstrap", "bootstrap")  # Ours, and sends JSON.
    is_communicator = re.search(r"(?i)comm(unicator)?\b|comm_|world", owner)
    return re.fullmatch(f"{ONLY_MPI}|{ALSO_OTHERS}" if is_communicator else ONLY_MPI, node.attr)


def methods_of_our_communicator(node):
    """The method in `comm.call(comm.allreduce, ...)` is ours, since MPI's have no `call`."""
    match node:
        case ast.Call(ast.Attribute(owner, "call"), [ast.Attribute() as method, *_]):
            return [method] if ast.unparse(method.value) == ast.unparse(owner) else []
    return []


def test_no_mpi_call_pickles():
    for known in (
        "self.comm.gather",
        "MPI.COMM_WORLD.allreduce",
        "copy.bcast",
        "comm.bootstrap.comm.gather",
    ):
        assert pickles_through_mpi(ast.parse(known, mode="eval").body)
    nodes = list(nodes_of_the_package())
    ours = {method for _, node in nodes for method in methods_of_our_communicator(node)}
    suspects = [(file, node) for file, node in nodes if node not in ours]
    found = {(file, ast.unparse(node)) for file, node in suspects if pickles_through_mpi(node)}
    files = ("backends/nccl.py", "backends/nccl_link.py", "bench/nccl_calls.py")
    nccls = {(file, f"comm.{method}") for file in files for method in ("send", "recv")}
    ours = {("torch/process_group.py", f"Translation.{name}") for name in ("alltoall", "scatter")}
    baseline = ("bench/baselines.py", "MPI.COMM_WORLD.allreduce")  # What a scalar's sum races.
    assert found <= nccls | ours | {baseline, ("torch/fallback.py", "dist.isend")}


def test_the_sdist_holds_all_that_a_build_needs(tmp_path):
    pytest.importorskip("build")
    outcome = run([sys.executable, "-m", "build", "-snx", "-o", tmp_path, ROOT], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*(ROOT / "csrc").rglob("*.*"), *(ROOT / "allreduce").rglob("*.py")]
    needed += [ROOT / "allreduce/_native.pyi", *ROOT.glob("_allreduce_*/*.py")]
    assert {str(file.relative_to(ROOT)) for file in needed} | {"CMakeLists.txt"} <= shipped


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict-gpu"], 1)])
def test_the_gpu_checks_cannot_pass_by_skipping(tmp_path, flags, code):
    body = "from support.paths import NO_NCCL\ndef test(): __import__('pytest').skip(NO_NCCL)"
    (tmp_path / "test_it.py").write_text(body)
    command = [sys.executable, "-m", "pytest", "-p", "conftest", *flags, "test_it.py"]
    outcome = run(command, tmp_path, PYTHONPATH=str(TESTS))
    assert outcome.returncode == code, outcome.stdout
    assert ["1 skipped", "1 failed"][code] in outcome.stdout
