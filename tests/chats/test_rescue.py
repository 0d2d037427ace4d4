"""A damaged history gives back every chat that is still in it or in a backup, whatever happens to the rescue."""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.base.errors import UserError
from engine.base.files import to_json
from engine.chats import backups, rescue, salvage
from engine.chats.branches import Tree
from engine.chats.connection import log_of
from engine.chats.exporting import load_all
from engine.chats.records import ChatSettings, Draft
from engine.chats.store import history_path
from engine.prompt.attachments import Attachment
from tests.support import ROOT, dmlchat, posix_only
from tests.support.chats import REQUEST, answer, files_holding, many_chats, stored, talk, zero_page_of

DAMAGES = {
    "cut to 60%": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10]),
    "cut to one byte": lambda path: path.write_bytes(b"S"),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "first page zeroed": lambda path: path.write_bytes(bytes(4096) + path.read_bytes()[4096:]),
    "all zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "an index zeroed": lambda _: zero_page_of("chats_in_order"),
    "a table zeroed": lambda _: zero_page_of("turns"),
    "the search index zeroed": lambda _: zero_page_of("turn_words_config"),
}


def fill(count=30):
    """Store chats, one of them with a long attachment, and return all that the history then holds."""
    with stored() as history:
        history.set_note("preset", "Terse", ChatSettings(max_tokens=5))
        history.merge(many_chats(count, turns=3))
        chat = talk(history)
        answer(chat, chat.send("Read", [Attachment("long.txt", "灯台 and tides. " * 3000)], REQUEST), "Done")
        return content_of(history)


def content_of(history):
    history.search("question", 1)
    return to_json([*load_all(history), history.note("preset", "Terse", ChatSettings)])


def rescued():
    """Open the history, and return all that it holds and what the user was told."""
    problems = []
    with stored(problems.append) as history:
        return content_of(history), problems


@pytest.mark.parametrize("damage", DAMAGES)
def test_with_a_backup_no_damage_loses_a_chat(home, damage):
    before = fill()
    DAMAGES[damage](history_path())
    damaged = history_path().read_bytes() if history_path().exists() else None

    after, (problem,) = rescued()

    assert after == before and "31 chats were rescued. The backup of" in problem
    assert [path.read_bytes() for path in home.glob("*.damaged-*")] == ([] if damaged is None else [damaged])
    assert rescued() == (before, [])


@pytest.mark.parametrize("damage", ["first page zeroed", "an index zeroed", "a table zeroed"])
def test_without_a_backup_every_row_that_is_still_in_the_file_is_found(home, damage):
    before = fill()
    shutil.rmtree(home / "backups")
    DAMAGES[damage](history_path())

    after, (problem,) = rescued()

    assert after == before and "no sound backup" in problem


def test_a_cut_file_gives_the_turns_before_the_cut(home):
    fill(100)
    shutil.rmtree(home / "backups")
    history_path().write_bytes(kept := history_path().read_bytes()[: history_path().stat().st_size // 8192 * 4096])

    with stored(lambda _: None) as history:
        prompts = [turn.prompt for chat in load_all(history) for turn in Tree(chat).shown]

    assert len(prompts) == kept.count(b'"prompt":"question-') > 100


def test_an_emptied_history_without_a_backup_is_not_passed_over_in_silence(home):
    home.mkdir()
    history_path().touch()

    assert "its file was empty. No chat could be rescued" in dmlchat("chats", "list").stderr


@pytest.mark.parametrize("damage", ["first page zeroed", "emptied", "deleted"])
def test_what_came_after_the_backup_is_kept_also_if_it_is_only_in_the_log(home, tmp_path, damage):
    fill()
    with stored() as history:
        (first,) = history.search("question-0-0", 1)
        history.change(first.id, title="Renamed")
        talk(history, "Newer", "than the backup")
        before = content_of(history)
        shutil.copytree(home, tmp_path / "killed", ignore=shutil.ignore_patterns("*-shm"))
    shutil.rmtree(home)
    (tmp_path / "killed").rename(home)
    assert log_of(history_path()).stat().st_size
    DAMAGES[damage](history_path())

    assert rescued()[0] == before


def test_an_older_backup_stands_in_for_one_that_is_damaged_too(home):
    before = fill()
    with stored() as history:
        history.set_note("draft", "", Draft("Unsent"))
    for path in history_path(), backups.newest_first(history_path())[0]:
        DAMAGES["cut to 60%"](path)

    assert rescued()[0] == before


def test_a_deleted_chat_does_not_come_back(home):
    with stored() as history:
        history.set_note("draft", "", Draft("Ask the xylographer"))
    with stored() as history:
        history.set_note("draft", "", None)
        secret, _ = talk(history, "Ask the xylographer", "No").chat, talk(history, "Kept", "Yes")
    with stored() as history:
        history.delete(secret.id)
        assert files_holding(home, "xylographer") == []
        shutil.copytree(home / "backups", home / "as-after-a-kill")
    shutil.rmtree(home / "backups")
    (home / "as-after-a-kill").rename(home / "backups")
    history_path().unlink()

    with stored(lambda _: None) as history:
        assert [entry.title for entry in history.entries()] == ["Kept"]


def test_random_damage_never_costs_a_chat_or_raises_an_unexplained_error(home, tmp_path):
    before, chance = fill(8), random.Random(0)
    shutil.copytree(home, tmp_path / "sound")
    for _ in range(25):
        shutil.rmtree(home)
        shutil.copytree(tmp_path / "sound", home)
        data = bytearray(history_path().read_bytes())
        for start in chance.sample(range(512, len(data), 512), 3):
            data[start : start + 512] = chance.choice([bytes(512), chance.randbytes(512)])
        history_path().write_bytes(data)
        with stored(lambda _: None) as history:
            history.recover()  # and closing checks the whole file, as a backup is due

        assert rescued()[0] == before


class Killed(BaseException):
    pass


def test_a_rescue_that_is_stopped_at_any_line_is_finished_by_the_next_start(home, tmp_path):
    before = fill(2)
    zero_page_of("chats_in_order")
    shutil.rmtree(home / "backups")
    shutil.copytree(home, tmp_path / "damaged")
    stopped_at = set()

    def stop_at_a_new_line(frame, event, _):
        if frame.f_code.co_filename != rescue.__file__ or frame.f_code.co_name not in ("finish", "_set_aside"):
            return None
        if event == "line" and frame.f_lineno not in stopped_at:
            stopped_at.add(frame.f_lineno)
            raise Killed
        return stop_at_a_new_line

    for stops in range(100):
        shutil.rmtree(home)
        shutil.copytree(tmp_path / "damaged", home)
        told = []
        with stored(told.append) as history, contextlib.suppress(Killed):
            sys.settrace(stop_at_a_new_line)
            try:
                history.entries()
            finally:
                sys.settrace(None)
        after, problems = rescued()

        assert after == before and "3 chats were rescued" in [*told, *problems][-1]
        assert len(rescue.damaged_copies(history_path())) == 1
        if len(stopped_at) == stops:
            break
    assert 20 < stops < 99


def test_a_second_process_waits_for_a_rescue_and_resumes_it_after_a_kill(home):
    before = fill()
    zero_page_of("chats_in_order")
    script = """
import os, sys
from engine.chats import History, history_path, salvage

def die_on_request(step):
    if step and (step.label, step.done) == ("Rescuing chats", 20):
        print(flush=True)
        sys.stdin.read()
        os._exit(9)

salvage._COMMIT_INTERVAL_S = 0
history = History(history_path())
history.on_progress = die_on_request
history.entries()
"""
    steps, pipes = [], dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as first:
        first.stdout.readline()
        with stored(lambda _: None) as history:
            history.on_progress = lambda step: (steps.append(step), first.stdin.close())

            assert content_of(history) == before

    assert steps[0].label == "Waiting for another DML Chat to rescue the history"
    assert next(step.done for step in steps if step and step.label == "Rescuing chats") == 20


def test_closing_stops_a_rescue_on_another_thread(home, monkeypatch):
    monkeypatch.setattr(salvage, "_COMMIT_INTERVAL_S", 0)
    before = fill()
    zero_page_of("chats_in_order")
    has_begun = threading.Event()

    def wait_for_closing(step):
        has_begun.set()
        while step and not history._database._is_closing:
            threading.Event().wait(0.005)

    with ThreadPoolExecutor(1) as thread, stored() as history:
        history.on_progress = wait_for_closing
        listing = thread.submit(history.entries)
        has_begun.wait()

    with pytest.raises(UserError, match="goes on at the next start"):
        listing.result()
    assert rescued()[0] == before


@posix_only  # on Windows, the open history lets go of the file only at its next use
def test_an_open_history_follows_a_rescue_and_its_reply_is_still_saved(history):
    chat = talk(history, "a", "A")
    turn = chat.send("b", (), REQUEST)
    rescue.begin(history_path(), "a test says so")
    with stored(lambda _: None) as other:
        other.entries()

    answer(chat, turn, "B")

    assert [(turn.reply, turn.state) for turn in history.load(chat.chat.id).turns] == [("A", "done"), ("B", "done")]


def test_a_command_shows_the_progress_of_a_rescue_and_fields_of_a_later_release_survive_it(home):
    fill()
    with contextlib.closing(sqlite3.connect(history_path())) as db, db:
        db.execute("UPDATE turns SET json = json_set(json, '$.later', 'field')")
    zero_page_of("chats_in_order")

    done = dmlchat("chats", "list")

    assert "Rescuing chats..." in done.stderr and len(done.stdout.splitlines()) == 32
    assert history_path().read_bytes().count(b'"later":"field"') >= 90
