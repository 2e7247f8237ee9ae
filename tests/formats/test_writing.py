"""The one way in which files are written, and users' paths."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jgraph.errors import FileError
from jgraph.formats import files
from jgraph.formats.files import replacing, user_path, write_file


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_read_only_file_is_kept(tmp_path):
    (path := tmp_path / "a.json").write_text("keep")
    path.chmod(0o444)
    with pytest.raises(FileError, match="read-only"):
        write_file(path, "new")
    assert path.read_text() == "keep" and os.listdir(tmp_path) == ["a.json"]


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o664])
def test_a_temporary_file_is_never_more_open_than_its_target(tmp_path, permissions):
    (path := tmp_path / "a").touch()
    path.chmod(permissions)
    with replacing(path) as temporary:
        assert mode(temporary) & ~permissions == 0
    assert mode(path) == permissions


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write_file(tmp_path / "link", "é")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == "é".encode()


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_file("~/a", b"1")
    assert (tmp_path / "a").read_bytes() == b"1"


@pytest.mark.parametrize("path", [None, 3, b"a", "a\0b"])
def test_what_is_no_path(path):
    with pytest.raises(FileError, match="path"):
        user_path(path)


def test_sigterm_ends_the_process_and_leaves_only_the_earlier_file(tmp_path):
    (tmp_path / "a").write_text("earlier")
    # The module is run by its path, which saves importing JAX.
    script = (
        f"import runpy, signal\nreplacing = runpy.run_path({files.__file__!r})['replacing']\n"
        "with replacing('a') as temporary:\n temporary.write_text('half')\n signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "earlier"


def test_signal_handlers_are_as_before_and_threads_can_write(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    write_file(tmp_path / "a", "1")
    with ThreadPoolExecutor() as pool:
        pool.submit(write_file, tmp_path / "a", "2").result()
    assert signal.getsignal(signal.SIGTERM) == before and (tmp_path / "a").read_text() == "2"
