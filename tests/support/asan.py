"""A copy of the package whose extension module has AddressSanitizer and UBSan built in."""

import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import allreduce
from allreduce import _native
from allreduce.devices.files import installed
from support.commands import CXX, run
from support.job import DEADLINE
from support.mutations import copy_sources
from support.tsan import without_random_addresses

_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr"]
# Unoptimised code builds three times as fast. The assertions check indices into containers.
_FLAGS = ["-std=c++17", "-O0", "-g1", "-fPIC", "-fvisibility=hidden", "-D_GLIBCXX_ASSERTIONS"]


def why_missing():
    """Say why no such copy can be made here, if none can."""
    if shutil.which(CXX[0]) is None:
        return f"there is no C++ compiler '{CXX[0]}'; set CXX"
    return None if _library("libasan.so").is_absolute() else "the compiler has no libasan.so"


class SanitizedPackage:
    """The copy in a folder. The CPU's kernels take minutes to build, and stay as they are."""

    def __init__(self, folder, objects):
        self.folder, self._objects = folder, objects
        package = shutil.copytree(Path(allreduce.__file__).parent, folder / "allreduce")
        for added in ("lib", "csrc"):
            shutil.copytree(installed(added), package / added, dirs_exist_ok=True)
        self.module = package / Path(_native.__file__).name
        _run_compiler(folder, *_SANITIZERS, "-shared", *objects.values(), "-o", self.module)

    @classmethod
    def build(cls, folder, apart):
        """All files but the one `apart` are one unit, so that their headers are parsed once."""
        apart, unit = installed("csrc") / apart, folder / "unit.cpp"
        others = sorted(set(apart.parent.glob("*.cpp")) - {apart})
        unit.write_text("".join(f'#include "{source}"\n' for source in others))
        return cls(folder, _compile(folder, [unit, _nanobind() / "src/nb_combined.cpp", apart]))

    def with_fault(self, folder, mutation):
        """Return another copy, in which the file that was built apart is changed."""
        source = copy_sources(folder, mutation) / mutation.file
        return SanitizedPackage(folder, self._objects | _compile(folder, [source]))

    def run(self, command, folder, **keywords):
        """Return a command's outcome, and what the sanitizers found in it or its descendants."""
        log = f"log_path={folder / 'report'}"
        # The exception that ends a thread has no object, so catching it binds a null reference.
        (known := folder / "suppressions").write_text("null:unless_python_has_ended\n")
        outcome = run(
            [*without_random_addresses(), *command],
            folder,
            PYTHONPATH=str(self.folder),
            PYTHONMALLOC="malloc",  # Python's own allocator would hide the use of a freed object.
            # Python is not C++, and the sanitizer must find `__cxa_throw` as it starts.
            LD_PRELOAD=f"{_library('libasan.so')} {_library('libstdc++.so')}",
            # Python frees little at exit, so test_leaks.py looks for leaks instead.
            ASAN_OPTIONS=f"{log}:detect_leaks=0:malloc_context_size=0:allocator_may_return_null=1",
            UBSAN_OPTIONS=f"{log}:halt_on_error=1:print_stacktrace=1:suppressions={known}",
            # The sanitizer takes a peer's addresses in MPI's `process_vm_readv` for our own.
            UCX_TLS="^cma",
            **keywords,
        )
        return outcome, "".join(file.read_text() for file in folder.glob("report.*"))


def _nanobind():
    import nanobind

    return Path(nanobind.include_dir()).parent


def _library(name):
    return Path(run([*CXX, f"-print-file-name={name}"], None).stdout.strip())


def _compile(folder, sources):
    """Return each source's object file, by the source's name."""
    includes = [installed("csrc"), sysconfig.get_path("include"), np.get_include()]
    includes += [_nanobind() / "include", _nanobind() / "ext/robin_map/include"]
    flags = [*_SANITIZERS, *_FLAGS, *(f"-I{each}" for each in includes)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda source: _run_compiler(folder, *flags, "-c", source), sources))
    return {source.name: folder / f"{source.stem}.o" for source in sources}


def _run_compiler(folder, *arguments):
    outcome = run([*CXX, *arguments], folder, deadline=5 * DEADLINE)
    assert outcome.returncode == 0, outcome.stderr
