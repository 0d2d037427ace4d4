"""The chats in a read-only data folder can be listed, searched and exported, and nothing there changes."""

import ctypes
import json
import os
import shutil
import sys

import pytest

from engine.base.errors import UserError
from engine.chats.store import history_path
from tests.support import ROOT, dmlchat
from tests.support.chats import stored, talk, zero_page_of

SAMPLES = ROOT / "tests" / "formats" / "chats-1"
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def as_a_user(*arguments):
    """Run a command that is bound by permissions, also if the tests run as root."""
    if sys.platform != "linux" or os.geteuid():
        return dmlchat(*arguments)
    prctl = ctypes.CDLL(None).prctl
    return dmlchat(*arguments, preexec_fn=lambda: prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0))


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("state", ["closed", "killed", "format 1", "damaged"])
def test_a_read_only_folder_is_read_and_left_as_it_is(home, tmp_path, monkeypatch, state):
    with stored() as history:
        talk(history, "Lighthouses", "are lit at dusk")
        shutil.copytree(home, tmp_path / "killed", ignore=shutil.ignore_patterns("*-shm"))
    if state == "killed":  # the chat is only in the write-ahead log
        monkeypatch.setenv("DMLCHAT_HOME", str(home := tmp_path / "killed"))
    elif state == "format 1":
        shutil.copyfile(SAMPLES / "history.sqlite", history_path())
    elif state == "damaged":
        zero_page_of("turns")
    for name in "TMPDIR", "TEMP":
        monkeypatch.setenv(name, str(temporary := tmp_path / "temporary"))
    temporary.mkdir()
    before, everything = files_of(home), [home, *home.rglob("*")]
    for path in everything:
        path.chmod(0o555)

    found = as_a_user("chats", "search", "dusk")
    exported = as_a_user("chats", "export", "--all", "--json")
    refused = as_a_user("chats", "import", SAMPLES / "export.json")

    for path in everything:
        path.chmod(0o755)
    assert "Lighthouses" in found.stdout and json.loads(exported.stdout)["chats"][0]["turns"]
    assert ("stays damaged" in found.stderr) if state == "damaged" else not found.stderr
    assert refused.returncode == 1 and "is read-only, so it cannot be changed" in refused.stderr
    assert files_of(home) == before and not files_of(temporary)


def test_a_read_only_history_can_take_changes_that_are_not_saved(home, monkeypatch):
    with stored() as history:
        saved = talk(history, "Saved", "A").chat
    before = files_of(home)
    monkeypatch.setattr(os, "access", lambda *_: False)

    with stored() as history:
        assert history.work_unsaved_if_read_only()
        talk(history, "Unsaved", "B")
        with pytest.raises(UserError, match="read-only"):
            history.delete(saved.id)
        assert [entry.title for entry in history.entries()] == ["Unsaved", "Saved"]

    assert files_of(home) == before
