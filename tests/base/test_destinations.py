"""A path that the user chose to write to stays what it was: a link, a pipe or a private file."""

import json
import os
import threading
import zipfile

import pytest

from engine.base.destinations import destination
from tests.support import dmlchat, posix_only


def export_to(path):
    return dmlchat("chats", "export", "--all", "--format", "json", "--out", path)


@pytest.fixture
def chat(tiny):
    done = dmlchat("chat", "--model", tiny, "--device", "cpu", "--max-tokens", 2, stdin=b"Remember this\n")
    assert done.returncode == 0


@posix_only
def test_links_pipes_and_private_files_are_written_through(chat, tmp_path):
    private, linked, twin = (tmp_path / name for name in ("private", "linked", "twin"))
    for path in private, linked, twin:
        path.write_text("before")
    private.chmod(0o600)
    (tmp_path / "link").symlink_to(linked)
    (tmp_path / "dangling").symlink_to(tmp_path / "new")
    (tmp_path / "hard").hardlink_to(twin)
    os.mkfifo(pipe := tmp_path / "pipe")
    piped = []
    reader = threading.Thread(target=lambda: piped.append(pipe.read_bytes()), daemon=True)
    reader.start()

    for name in "private", "link", "dangling", "hard", "pipe":
        assert export_to(tmp_path / name).returncode == 0

    assert pipe.is_fifo() and (tmp_path / "link").is_symlink() and (tmp_path / "dangling").is_symlink()
    assert private.stat().st_mode & 0o777 == 0o600
    reader.join()
    for data in *(path.read_bytes() for path in (private, linked, twin, tmp_path / "new")), *piped:
        assert json.loads(data)["chats"][0]["title"] == "Remember this"


def test_our_own_data_is_refused_under_any_name(chat, tiny, home, tmp_path):
    (tmp_path / "other-name").hardlink_to(home / "history.sqlite")
    own = "history.sqlite", "history.sqlite-wal", "settings.json", "tools.json", "collections.json", "collections/index"
    for path in tmp_path / "other-name", *(home / name for name in own):
        done = export_to(path)
        assert done.returncode == 1 and "own data" in done.stderr
    assert "own data" in dmlchat("ask", "Hi", "--model", tiny, "--save-case", home / "history.sqlite").stderr
    assert "Remember this" in dmlchat("chats", "list").stdout


def test_a_failure_leaves_the_file_that_was_there(tmp_path):
    (plain := tmp_path / "plain").write_text("before")
    (twin := tmp_path / "twin").write_text("before")
    (tmp_path / "hard").hardlink_to(twin)
    for path in plain, twin:
        with pytest.raises(zipfile.BadZipFile), destination(path) as stream:
            stream.write(b"half")
            raise zipfile.BadZipFile
        assert path.read_text() == "before"
