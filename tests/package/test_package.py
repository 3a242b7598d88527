"""What is shipped, and what importing it costs."""

import ast
import re
import sys
import tarfile

import pytest
from support.commands import run
from support.job import TESTS

ROOT = TESTS.parent


def test_importing_loads_no_heavy_library(tmp_path):
    heavy = {"cupy", "cuda", "ml_dtypes", "mpi4py", "torch", "pytest"}
    code = f"import sys, allreduce.ops, allreduce.testing; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


def test_the_pytest_plugin_loads_nothing_until_it_is_used(tmp_path):
    code = "import sys, _allreduce_pytest; print({'allreduce', 'numpy'} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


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
    files = ("backends/nccl.py", "backends/nccl_link.py")
    nccls = {(file, f"comm.{method}") for file in files for method in ("send", "recv")}
    assert found <= nccls | {("torch/fallback.py", "dist.isend")}


def test_the_sdist_holds_all_that_a_build_needs(tmp_path):
    pytest.importorskip("build")
    outcome = run([sys.executable, "-m", "build", "-snx", "-o", tmp_path, ROOT], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*(ROOT / "csrc").rglob("*.*"), *(ROOT / "allreduce").rglob("*.py")]
    assert {str(file.relative_to(ROOT)) for file in needed} | {"CMakeLists.txt"} <= shipped


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict-gpu"], 1)])
def test_the_gpu_checks_cannot_pass_by_skipping(tmp_path, flags, code):
    body = "from support.paths import NO_NCCL\ndef test(): __import__('pytest').skip(NO_NCCL)"
    (tmp_path / "test_it.py").write_text(body)
    command = [sys.executable, "-m", "pytest", "-p", "conftest", *flags, "test_it.py"]
    outcome = run(command, tmp_path, PYTHONPATH=str(TESTS))
    assert outcome.returncode == code, outcome.stdout
    assert ["1 skipped", "1 failed"][code] in outcome.stdout
