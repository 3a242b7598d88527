"""The kernel cache gives the right code, whatever state it is in. A stand-in does the compiling."""

import contextlib
import errno
import fcntl
import os
import pwd
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from support.commands import run, write_script

from allreduce.devices import cache

NAME = "kernel.cubin"
CODE = b"machine code" * 100
OTHER_USER = 54321


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLREDUCE_CACHE_DIR", str(tmp_path / "cache"))
    cache._warn_once.cache_clear()
    return tmp_path / "cache"


def compilations(times=1, name=NAME, code=CODE):
    """Ask for a kernel so many times, and return how often it was compiled."""
    compile_kernel = mock.Mock(return_value=code)
    assert [cache.load_or_compile(name, compile_kernel) for _ in range(times)] == [code] * times
    return compile_kernel.call_count


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def warning(caplog):
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    return record.getMessage()


def give_away(path):
    try:
        os.chown(path, OTHER_USER, OTHER_USER)
    except OSError:
        pytest.skip("only root can give a file to another user")


def test_of_many_processes_at_once_one_compiles(tmp_path, folder):
    script = """
        import os, time
        from allreduce.devices import cache

        def compile_kernel():
            os.write(1, b"compiled ")
            time.sleep(0.2)
            return b"code "

        for _ in range(4):
            os.fork()
        for name in ("first.cubin", "second.cubin"):
            os.write(1, cache.load_or_compile(name, compile_kernel))
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert sorted(outcome.stdout.split()) == ["code"] * 32 + ["compiled"] * 2, outcome.stderr
    assert names_in(folder) == ["first.cubin", "second.cubin"]


def test_a_killed_writer_delays_nobody_and_is_cleared_up_after(tmp_path, folder):
    script = f"""
        import os, pathlib, signal
        from allreduce.devices import cache
        pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        cache.load_or_compile({NAME!r}, lambda: b"lost")
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.returncode == -signal.SIGKILL
    (draft,) = folder.glob(".*")
    began = time.monotonic()
    assert compilations(2) == 1
    assert time.monotonic() - began < cache._WAIT_SECONDS / 2
    assert draft.exists()  # So new a draft could be a live process's.
    os.utime(draft, (0, 0))
    assert compilations(name="other.cubin") == 1
    assert names_in(folder) == [NAME, "other.cubin"]


def test_a_lock_that_is_never_released_is_waited_for_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "_WAIT_SECONDS", 0.1)
    folder.mkdir(mode=0o700)
    with (folder / "kernel.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        began = time.monotonic()
        assert compilations(2) == 1
        assert 0.1 <= time.monotonic() - began < 5


def test_a_file_system_without_locks_still_caches(folder, caplog):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert compilations(2) == 1
    assert (names_in(folder), caplog.records) == ([NAME], [])


def test_a_failed_compilation_leaves_nothing(folder):
    with pytest.raises(FileNotFoundError, match="source"):
        cache.load_or_compile(NAME, mock.Mock(side_effect=FileNotFoundError("source")))
    assert names_in(folder) == []


def swap(entry):
    compilations(name="other.cubin", code=b"another kernel")
    entry.with_name("other.cubin").replace(entry)


DAMAGE = {
    "empty": lambda entry: os.truncate(entry, 0),
    "only a digest": lambda entry: os.truncate(entry, 32),
    "truncated": lambda entry: os.truncate(entry, entry.stat().st_size - 1),
    "huge": lambda entry: os.truncate(entry, 1 << 36),
    "a changed byte": lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"!"),
    "swapped": swap,
    "a pipe": lambda entry: (entry.unlink(), os.mkfifo(entry)),
    "a link to no end": lambda entry: (entry.unlink(), entry.symlink_to("/dev/zero")),
    "a pipe for a lock": lambda entry: (entry.unlink(), os.mkfifo(entry.with_suffix(".lock"))),
    "a folder for a lock": lambda entry: (entry.unlink(), entry.with_suffix(".lock").mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(folder, caplog, damage):
    compilations()
    damage(folder / NAME)
    assert compilations(2) == 1
    assert not caplog.records


def test_a_folder_in_an_entrys_place_is_one_warning(folder, caplog):
    folder.mkdir(mode=0o700)
    (folder / NAME).mkdir()
    assert compilations(2) == 2
    assert "Is a directory" in warning(caplog)
    assert names_in(folder) == [NAME]


def test_a_file_in_the_folders_place_is_one_warning(folder, caplog):
    folder.touch()
    assert compilations(2) == 2
    assert "ALLREDUCE_CACHE_DIR" in warning(caplog)


def test_a_write_that_runs_out_of_room_is_one_warning(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(cache, "logger") as logger:  # pytest's own log may be a file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(CODE) // 2, limits[1]))
        try:
            count = compilations(2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (count, logger.warning.call_count, names_in(folder)) == (2, 1, [])


def test_no_home_is_one_warning(monkeypatch, caplog):
    for name in ("ALLREDUCE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    assert compilations(2) == 2
    assert "no home folder" in warning(caplog)


@pytest.fixture
def home(monkeypatch):
    """Not under `tmp_path`, which only our own user can enter."""
    path = Path(tempfile.mkdtemp())
    monkeypatch.delenv("ALLREDUCE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(path))
    yield path
    set_folder_modes(path, 0o700)
    shutil.rmtree(path)


def set_folder_modes(top, mode):
    for path in (top, *filter(Path.is_dir, top.rglob("*"))):
        path.chmod(mode)


@contextlib.contextmanager
def without_privileges():
    """Root can write anywhere."""
    if os.geteuid() != 0:
        yield
        return
    try:
        os.seteuid(OTHER_USER)
    except OSError:
        pytest.skip("root cannot become another user here")
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_read_only_home_serves_what_it_has(home, caplog, is_filled):
    if is_filled:
        compilations()
        (home / ".cache" / "allreduce" / NAME).chmod(0o444)
    set_folder_modes(home, 0o555)
    with without_privileges():
        counts = compilations(2), compilations(2, "other.cubin")
    assert counts == (0 if is_filled else 2, 2)
    assert "Permission denied" in warning(caplog)


def share_with_a_group(path):
    path.chmod(0o770)
    try:
        os.chown(path, -1, OTHER_USER)
    except OSError:
        pytest.skip("only root can give a file to another group")


EXPOSURES = {
    "owned": give_away,
    "writable": lambda path: path.chmod(0o777),
    "writable by a group": share_with_a_group,
}


@pytest.mark.parametrize("expose", EXPOSURES.values(), ids=EXPOSURES)
def test_a_folder_open_to_another_user_is_not_used(folder, caplog, expose):
    compilations(code=b"their code")
    expose(folder)
    assert compilations(2) == compilations(2, "other.cubin") == 2
    assert "another user" in warning(caplog)
    assert names_in(folder) == [NAME]


@pytest.mark.parametrize("expose", EXPOSURES.values(), ids=EXPOSURES)
def test_an_entry_open_to_another_user_is_replaced(folder, caplog, expose):
    compilations(code=b"their code")
    expose(folder / NAME)
    assert compilations(2) == 1
    assert "another user" in warning(caplog)


def test_a_users_own_group_may_write(folder, caplog):
    folder.mkdir()
    folder.chmod(0o775)
    with (
        mock.patch("pwd.getpwuid", return_value=mock.Mock(pw_name="ada")),
        mock.patch("grp.getgrgid", return_value=mock.Mock(gr_name="ada", gr_mem=[])),
    ):
        assert compilations(2) == 1
    assert not caplog.records


def test_a_lax_umask_opens_nothing(caplog):
    umask = os.umask(0)
    try:
        assert compilations(2) == 1
    finally:
        os.umask(umask)
    assert not caplog.records
