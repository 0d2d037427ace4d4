"""When the history is backed up, and what may never happen to a backup."""

import collections
import contextlib
import os
import shutil
import sqlite3
import time

import pytest

from engine.chats import backups
from engine.chats.store import history_path
from tests.support import ROOT, posix_only
from tests.support.chats import files_holding, many_chats, stored, talk, zero_page_of


def chats_in_each_backup():
    counts = []
    for path in backups.newest_first(history_path()):
        with contextlib.closing(sqlite3.connect(path)) as db:
            counts += db.execute("SELECT count(*) FROM chats").fetchone()
    return counts


def add_a_chat():
    with stored() as history:
        return talk(history, "A question", "An answer").chat


def test_a_small_history_is_backed_up_after_each_run_that_changed_it():
    for _ in range(5):
        add_a_chat()
        with stored() as history:
            history.recover()

    assert chats_in_each_backup() == [5, 4, 3]


def test_a_large_history_is_backed_up_once_a_day_or_when_it_has_grown_much(monkeypatch):
    monkeypatch.setattr(backups, "SMALL_BYTES", 0)
    add_a_chat(), add_a_chat()
    assert chats_in_each_backup() == [1]

    os.utime(backups.newest_first(history_path())[0], (time.time() - 25 * 3600,) * 2)
    add_a_chat(), add_a_chat()
    assert chats_in_each_backup() == [3, 1]

    with stored() as history:
        history.merge(many_chats(100))
    assert chats_in_each_backup() == [104, 3]


def test_a_history_that_stays_open_is_backed_up_on_request(history):
    for _ in range(2):
        talk(history, "a", "A")
        history.back_up()
        history.back_up()

    assert chats_in_each_backup() == [2, 1]


@pytest.mark.parametrize("damage", ["a page", "a text"])
def test_damage_that_nothing_has_read_replaces_no_backup_and_is_rescued_at_the_next_start(damage):
    chat = add_a_chat()
    if damage == "a page":
        zero_page_of("notes")
    else:
        history_path().write_bytes(history_path().read_bytes().replace(b'"An answer"', bytes(11)))
    problems = []

    add_a_chat()

    assert chats_in_each_backup() == [1]
    with stored(problems.append) as history:
        assert len(history.entries()) == 2 and history.load(chat.id).turns[0].reply == "An answer"
    assert len(problems) == 1 and chats_in_each_backup() == [2, 1]


def test_the_backup_from_before_a_migration_is_restored_and_never_replaced_by_a_damaged_file(home):
    (home / "backups").mkdir(parents=True)
    backup = home / "backups" / "history.format-1.sqlite"
    for path in history_path(), backup:
        shutil.copyfile(ROOT / "tests" / "formats" / "chats-1" / "history.sqlite", path)
    sound = backup.read_bytes()
    zero_page_of("turns")

    with stored(lambda _: None) as history:
        assert len(history.load(history.entries()[0].id).turns) == 3

    assert backup.read_bytes() == sound


def test_a_backup_that_cannot_be_cleaned_or_was_left_unfinished_goes_with_a_deleted_chat(home):
    chat = add_a_chat()
    (backup,) = backups.newest_first(history_path())
    shutil.copyfile(backup, backup.with_name(".history-7.sqlite.0a1b2c3d.tmp"))
    backup.write_bytes(bytes(4096) + backup.read_bytes()[4096:])

    with stored() as history:
        assert history.delete(chat.id) == [] and files_holding(home, "An answer") == []


def test_without_room_for_a_backup_the_chat_is_saved_and_the_user_is_told(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000))
    problems = []

    with stored(problems.append) as history:
        talk(history, "a", "A")

    assert "could not be backed up" in problems[0] and "free disk space" in problems[0] and not chats_in_each_backup()


@posix_only
def test_the_backups_and_the_rescue_of_a_private_history_are_private():
    add_a_chat()
    history_path().chmod(0o600)
    zero_page_of("chats_in_order")

    with stored(lambda _: None) as history:
        history.entries()

    assert {path.stat().st_mode & 0o777 for path in (history_path(), backups.newest_first(history_path())[0])} == {
        0o600
    }
