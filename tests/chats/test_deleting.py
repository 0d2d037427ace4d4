"""A chat that is deleted for good leaves its text in no file of the data folder."""

import contextlib
import random
import shutil
import sqlite3

from msgspec.structs import replace

from engine.base.files import write_json
from engine.base.migrations import backups_of
from engine.case import Message, Options
from engine.chats.connection import open_history_file
from engine.chats.conversation import Conversation
from engine.chats.records import Chat, Draft, Turn
from engine.chats.responder import Responder
from engine.chats.schema import purge_deleted_words
from engine.chats.search_words import add_to_index
from engine.chats.store import history_path
from engine.diagnostics import report_files
from engine.diagnostics.grid import save_grid
from tests.support import ROOT, case
from tests.support.chats import REQUEST, files_holding, stored, talk

SECRET = "xylographer"


async def test_its_last_run_matrix_report_and_shrunk_case_go_with_it(service, home, tiny):
    with contextlib.closing(service.open_history()) as history:
        talk(history, "Another chat", "stays")
        chat = Conversation(history)
        request = chat.request(str(tiny), "cpu", None).with_options(Options(max_tokens=4))
        await Responder(service.host, chat, await chat.send(f"Ask the {SECRET} about it", (), request)).run()
        history.set_note("draft", chat.chat.id, Draft(f"And the other {SECRET}"))
        run = service.run_to_report()
        save_grid(home, run.case, [])
        shutil.copyfile(home / "last-run.json", home / ".last-run.json.0a1b2c3d.tmp")  # as a kill leaves it
        shrunk = replace(run.case, options=Options(seed=0), messages=[Message("user", f"Ask the {SECRET}")])
        write_json(home / "lab" / "shrink-1" / "smallest-case.json", shrunk)
        write_json(unrelated := home / "lab" / "shrink-2" / "smallest-case.json", case(tiny, "Ask"))
        report = await service.report(run, lambda _: None, repeat=False)
        for name, include_prompts in ("with.zip", True), ("without.zip", False):
            files = report_files.render_report(report, include_prompts=include_prompts)
            report_files.write_report(files, home / "reports" / name)
        assert {"last-run.json", "last-matrix.json", "with.zip"} < {path.name for path in files_holding(home, SECRET)}

        history.delete(chat.chat.id)

        assert files_holding(home, SECRET) == [] and service.run_to_report() is None
        assert [entry.title for entry in history.entries()] == ["Another chat"]
    assert unrelated.exists() and (home / "reports" / "without.zip").exists()


async def test_the_last_run_of_something_else_stays(service, tiny):
    await service.ask(case(tiny, "Hello"))
    with contextlib.closing(service.open_history()) as history:
        history.delete(talk(history, "Hello", "Good day").chat.id)

    assert service.last_run.path.exists() and service.run_to_report()


def test_it_is_taken_out_of_a_backup_whose_other_chats_stay(home):
    home.mkdir()
    shutil.copyfile(ROOT / "tests" / "formats" / "chats-1" / "history.sqlite", history_path())
    with contextlib.closing(sqlite3.connect(history_path())) as db, db:
        db.execute("INSERT INTO chats VALUES (NULL, 'other', 'Kept', 1, 1, 0, '{}', NULL)")
    (home / "backups").mkdir()
    shutil.copyfile(history_path(), home / "backups" / ".history.format-1.sqlite.0a1b2c3d.tmp")  # as a kill leaves it
    with stored() as history:
        (entry,) = history.search("Lighthouses", 5)
        (backup,) = backups_of(history_path())
        assert backup in files_holding(home, "ighthouse")

        history.delete(entry.id)

        assert files_holding(home, "ighthouse") == []
    with contextlib.closing(sqlite3.connect(backup)) as db:
        assert db.execute("SELECT user_version, title FROM pragma_user_version, chats").fetchall() == [(1, "Kept")]


def test_nothing_of_it_is_left_between_the_rows_of_a_well_used_history(history, home):
    """Turns that grow while they are saved make SQLite move rows about, and leave old copies in its pages."""
    chance, chats = random.Random(0), {}
    for _ in range(200):
        word = f"{chance.getrandbits(48):012x}"
        turn = Turn(prompt=f"{word} asks", request=REQUEST)
        history.merge([chats.setdefault(word, Chat(title=word * chance.randint(1, 9), turns=[turn]))])
        for each in chance.choices(list(chats)[-5:], k=4):
            chats[each].turns[0].reply += f"{each} " * chance.choice([1, 5, 20])
            history.save_turn(chats[each].id, chats[each].turns[0])

    for word in chance.sample(sorted(chats), 150):
        assert history.delete(chats.pop(word).id) == []
        assert files_holding(home, word[2:]) == [], word

    assert all([entry.id for entry in history.search(word, 2)] == [chat.id] for word, chat in chats.items())


def test_the_search_index_outlasts_thousands_of_deletions():
    with contextlib.closing(open_history_file(None)) as db:
        for number in range(8000):
            add_to_index(db, "title_words", number, f"title {number * 7919:x}")
        for number in range(2100):
            db.execute("DELETE FROM title_words WHERE rowid = ?", (number,))
            purge_deleted_words(db)

        assert db.execute("SELECT count(*) FROM title_words('title')").fetchone() == (5900,)


def test_a_file_that_cannot_be_cleaned_is_named_and_the_chat_still_goes(home):
    (home / "backups").mkdir(parents=True)
    for path in history_path(), home / "backups" / "history.format-1.sqlite":
        path.write_bytes(b"not a database " * 500)
    with stored(lambda _: None) as history:
        about_backup, about_copy = history.delete(talk(history, "a", "A").chat.id)

        assert history.entries() == []
    assert "history.format-1.sqlite" in about_backup and str(next(home.glob("history.damaged-*"))) in about_copy
