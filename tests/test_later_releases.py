"""What a later release has stored is read as far as it can be, and is never lost or replaced."""

import contextlib
import json
import sqlite3

import msgspec
import pytest

from engine.base.errors import UserError
from engine.case import read_case
from engine.chats import exporting, importing
from engine.chats.records import ChatSettings
from engine.chats.store import History, history_path
from engine.diagnostics.grid import save_grid
from engine.lab.locate import Choices, locate_case
from engine.lab.received import open_subject
from tests.support import case
from tests.support.chats import talk
from tests.support.models import edit_json


def edit_history(*statements):
    with contextlib.closing(sqlite3.connect(history_path())) as db, db:
        for statement in statements:
            db.execute(statement)


def test_an_unknown_option_in_the_history_is_no_damage_and_survives_an_export(history, home, tmp_path):
    chat = talk(history, "Question", "Answer").chat
    edit_history(
        "UPDATE turns SET json = json_set(json, '$.request.options.mirostat', 2)",
        "UPDATE chats SET settings = json_set(settings, '$.mirostat', 2)",
    )

    (turn,) = history.load(chat.id).turns
    history.change(chat.id, settings=ChatSettings(top_k=3))
    exporting.write_export(exporting.load_all(history), tmp_path / "chats.json", "json")
    elsewhere = History(None)
    importing.import_chats(elsewhere, tmp_path / "chats.json")

    assert (turn.reply, turn.request.options) == ("Answer", chat.turns[0].request.options)
    assert msgspec.to_builtins(elsewhere.load(chat.id))["turns"][0]["request"]["options"]["mirostat"] == 2
    with history._database.transaction() as db:
        assert json.loads(db.execute("SELECT settings FROM chats").fetchone()[0]) == {"mirostat": 2, "top_k": 3}
    assert not list(home.glob("*damaged*"))


def test_an_unknown_value_in_a_turn_costs_only_that_field(history, home):
    chat = talk(history, "Question", "Answer").chat
    unknown = "'$.origin', 'imported', '$.outcome', json('{\"finish_reason\": \"tool_call\"}')"
    edit_history(f"UPDATE turns SET json = json_set(json, {unknown})")

    (turn,) = history.load(history.search("answer", 1)[0].id).turns

    assert (turn.id, turn.prompt, turn.reply, turn.outcome) == (chat.turns[0].id, "Question", "Answer", None)
    assert not list(home.glob("*damaged*"))


def test_a_case_with_an_unknown_option_is_refused_by_name_unless_that_is_unset(tmp_path):
    (path := tmp_path / "case.json").write_bytes(msgspec.json.encode(original := case("model")))

    edit_json(path, lambda saved: saved["options"].update(mirostat=None))
    assert read_case(path) == original
    edit_json(path, lambda saved: saved["options"].update(mirostat=2))
    with pytest.raises(UserError, match=r"unknown option mirostat.*update DML Chat"):
        read_case(path)


async def test_a_report_and_a_last_run_with_an_unknown_option_open(service, job, tiny, tmp_path):
    name = (await service.add(tiny, "cpu", lambda _: None)).name
    outcome = await service.ask(case(name))
    report = await service.report(service.run_to_report(), lambda _: None, repeat=False)
    (path := tmp_path / "report.json").write_bytes(msgspec.json.encode(report))
    for file in path, service.last_run.path:
        edit_json(file, lambda saved: saved["case"]["options"].update(mirostat=2))

    _, notices = await locate_case(job, open_subject(path), Choices())

    assert len(notices) == 1 and "mirostat" in notices[0]
    assert type(service)().run_to_report().outcome.text == outcome.text


async def test_a_last_run_and_a_matrix_of_a_newer_format_are_not_replaced(service, home, tiny):
    home.mkdir(exist_ok=True)
    for name in "last-run.json", "last-matrix.json":
        (home / name).write_text('{"version": 99}')

    outcome = await service.ask(case(tiny))
    save_grid(home, case(tiny), [])

    assert [path.read_text() for path in home.glob("last-*.json")] == ['{"version": 99}'] * 2
    assert outcome.status == "ok" and "newer DML Chat" in outcome.notices[0]
    assert service.run_to_report().outcome.text == outcome.text
