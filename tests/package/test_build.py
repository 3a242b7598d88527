"""Building the extension module: from each kind of source, on each Python, and with no nvcc."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import run
from support.job import DEADLINE, TESTS

from allreduce.devices.files import installed

ROOT = TESTS.parent
VERSIONS = ("3.11", "3.12", "3.13")
# The CPU's kernels take minutes, and do not depend on Python. So these builds borrow the suite's.
QUICKLY = [
    "-Ccmake.define.ALLREDUCE_CPU_KERNELS=OFF",
    "-Ccmake.build-type=Debug",
    "-Ccmake.define.CMAKE_CXX_FLAGS_DEBUG=-O0",
]
USE_IT = """
import shutil, sys
import numpy as np
import allreduce
from allreduce.devices.files import installed

assert installed("lib").is_relative_to(sys.prefix)
shutil.copytree(sys.argv[1], installed("lib"))
with allreduce.LocalPipeline(["cpu"] * 2) as pipe:
    arrays = [np.ones(1), np.full(1, 4.0)]
    for _ in range(2):
        pipe.allreduce(arrays)
        pipe.allreduce_async(arrays).wait()
print(arrays[0], allreduce.__file__)
"""


def succeed(command, folder, **keywords):
    outcome = run(command, folder, **keywords)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def find_python(version):
    """Return one of this version that has its headers, from the PATH or from pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    check = "import sysconfig; open(sysconfig.get_path('include') + '/Python.h')"
    working = (x for x in candidates if x and run([x, "-c", check], None).returncode == 0)
    return next(working, None)


def make_sdist(folder):
    succeed([sys.executable, "-m", "build", "-snx", "-o", folder, ROOT], folder)
    return next(folder.glob("*.tar.gz"))


def make_checkout(folder):
    """Return a repository of the files as they are now, committed or not."""
    shutil.unpack_archive(make_sdist(folder), folder / "unpacked")
    (checkout,) = (folder / "unpacked").iterdir()
    (checkout / "PKG-INFO").unlink()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        succeed([*git, *arguments], checkout)
    return checkout


def install_and_use(python, folder, *source):
    """Return the file that the package is then imported from."""
    succeed([python, "-m", "venv", "--without-pip", folder / "venv"], folder)
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    if run([*pip, "install", "--retries=0", "cloudpickle"], folder).returncode:
        pytest.skip("no package index can be reached")
    (trap := folder / "venv/bin/nvcc").write_text(f"#!/bin/sh\ntouch '{folder}/used'\nexit 1\n")
    trap.chmod(0o755)
    path = os.pathsep.join([str(trap.parent), os.environ["PATH"]])
    succeed(
        [*pip, "install", "--no-compile", *QUICKLY, *source],
        folder,
        deadline=5 * DEADLINE,
        PATH=path,
    )
    assert not (folder / "used").exists(), "the build ran nvcc"
    total, file = succeed([python, "-c", USE_IT, installed("lib")], folder).split()
    assert total == "[40.]"
    return Path(file)


def assert_is_shipped_with_types(file, folder):
    assert file.is_relative_to(folder / "venv")
    assert {"_native.pyi", "py.typed"} <= {each.name for each in file.parent.iterdir()}


@pytest.mark.slow
def test_an_sdist_on_the_newest_python(tmp_path):
    python = next(filter(None, map(find_python, reversed(VERSIONS))), sys.executable)
    file = install_and_use(python, tmp_path, make_sdist(tmp_path))
    assert_is_shipped_with_types(file, tmp_path)


@pytest.mark.huge
@pytest.mark.parametrize("version", VERSIONS)
def test_a_git_url_on_each_python(tmp_path, version):
    python = find_python(version) or pytest.skip(f"there is no Python {version} with headers")
    file = install_and_use(python, tmp_path, f"git+{make_checkout(tmp_path).as_uri()}")
    assert_is_shipped_with_types(file, tmp_path)


@pytest.mark.huge
def test_an_editable_install(tmp_path):
    checkout = make_checkout(tmp_path)
    assert install_and_use(sys.executable, tmp_path, "-e", checkout).is_relative_to(checkout)


@pytest.mark.slow
def test_a_python_without_headers_is_told_what_to_install(tmp_path):
    command = [sys.executable, "-m", "build", "-wnx", "-o", tmp_path, ROOT, *QUICKLY]
    outcome = run([*command, f"-Ccmake.define.Python_INCLUDE_DIR={tmp_path}/none"], tmp_path)
    assert outcome.returncode != 0
    advice = f"apt install python3.{sys.version_info.minor}-dev"
    assert advice in outcome.stdout + outcome.stderr
