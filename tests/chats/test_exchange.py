import json
import shutil
import tracemalloc

import pytest

from engine.base.errors import UserError
from engine.base.files import to_json
from engine.chats import exporting, importing, json_stream
from engine.chats.branches import Tree
from engine.chats.import_sources import ChatReader
from engine.chats.records import Chat, ChatSettings, Draft
from engine.chats.store import History, history_path
from tests.support import ROOT
from tests.support.chats import REQUEST, answer, many_chats, talk

SAMPLES = ROOT / "tests" / "formats" / "chats-1"


def imported(history, path):
    return importing.import_chats(history, path).gained


def test_an_export_imports_whole_and_again_adds_only_what_is_new(history, tmp_path):
    chat, other, path = talk(history, "a \0 🎉", "A", "b", "B"), History(None), tmp_path / "all.json"
    answer(chat, chat.regenerate(chat.turns[0], REQUEST), "A2")
    chat.configure(ChatSettings(system="S", stop=("\n",)))
    exporting.write_export(exporting.load_all(history), path, "json")

    assert (imported(other, path), imported(other, path)) == (1, 0)
    assert to_json([*exporting.load_all(other)]) == to_json([*exporting.load_all(history)])
    other.change(chat.chat.id, title="Mine")
    answer(chat, chat.send("c", (), REQUEST), "C")
    exporting.write_export(exporting.load_all(history), path, "json")
    assert imported(other, path) == 1
    assert [(entry.title, entry.excerpt) for entry in other.search("c", 5)] == [("Mine", "c C")]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda export: export.update(version=2), "newer DML Chat"),
        (lambda export: export.pop("chats"), "lacks the field `chats`"),
        (lambda export: export["chats"][0]["turns"].reverse(), "before its parent"),
        (lambda export: export["chats"][0].update(updated=1e300), "updated"),
        (lambda export: export["chats"][0].update(title="\ud800"), "not valid JSON"),
    ],
)
def test_a_flawed_export_is_refused_before_anything_is_imported(history, tmp_path, spoil, message):
    export = json.loads((SAMPLES / "export.json").read_bytes())
    spoil(export)
    (tmp_path / "bad.json").write_text(json.dumps(export))

    with pytest.raises(UserError, match=message):
        imported(history, tmp_path / "bad.json")
    assert history.entries() == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"# A Markdown export", "Only a whole JSON export"),
        (b'[{"title": "From another app"}]', "not an export of DML Chat"),
        (b'{"version": 1, "chats": {}}', "lacks the field `chats`"),
        (b'{"version": 1, "chats": []} {}', "Extra data"),
        (b'{"version": 1, "chats": [' + b"[" * 100_000, "not valid JSON"),
        (b'{"version": 1,\n"chats": [\xff]}', "not valid JSON"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_export_is_refused_by_its_cause(history, tmp_path, content, message):
    (tmp_path / "other.json").write_bytes(content)

    with pytest.raises(UserError, match=message):
        imported(history, tmp_path / "other.json")


def test_an_export_whose_end_is_missing_imports_nothing(history, tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_BYTES", 1)
    exporting.write_export(many_chats(50), path := tmp_path / "cut.json", "json")
    path.write_bytes(cut := path.read_bytes()[:-200])

    with pytest.raises(UserError, match=f"in line {cut.count(10) + 1:,}"):
        imported(history, path)
    assert history.entries() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("chunk_characters", [1, 7, 100])
def test_an_export_imports_however_it_was_saved_and_is_read(tmp_path, monkeypatch, encoding, chunk_characters):
    monkeypatch.setattr(json_stream, "_CHUNK_CHARACTERS", chunk_characters)
    export = json.loads((SAMPLES / "export.json").read_bytes()) | {"later": [1.5e30, None], "size": 10**30}
    export["chats"][0]["turns"][0] |= {"prompt": '🎉 \\ "]}, \u2028'}
    text = json.dumps(export, sort_keys=True, indent=1, ensure_ascii=chunk_characters == 7).replace("\n", "\r\n")
    (tmp_path / "chats.json").write_bytes(text.encode(encoding))

    (chat,) = ChatReader().read(tmp_path / "chats.json")

    assert len(chat.turns) == 3 and chat.turns[0].prompt == '🎉 \\ "]}, \u2028'


def test_export_and_import_hold_only_a_few_chats_at_a_time(history, tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_BYTES", 100_000)
    history.merge(many_chats(200, reply="x" * 30_000))
    tracemalloc.start()
    try:
        exporting.write_export(exporting.load_all(history), tmp_path / "all.md", "markdown")
        exporting.write_export(exporting.load_all(history), tmp_path / "all.json", "json")
        gained = imported(History(None), tmp_path / "all.json")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert gained == 200 and peak_bytes < (tmp_path / "all.json").stat().st_size / 3


def test_what_is_exported_is_imported_even_if_a_turn_has_lost_its_parent(history, tmp_path):
    chat, other = talk(history, "a", "A", "b", "B", "c", "C"), History(None)
    history.remove_turn(chat.chat.id, chat.turns[1].id)  # as a retry in another process does
    history.merge([Chat(title="No turns")])
    exporting.write_export(exporting.load_all(history), tmp_path / "all.json", "json")

    assert imported(other, tmp_path / "all.json") == 1
    assert [turn.prompt for turn in Tree(other.load(chat.chat.id)).shown] == ["a", "c"]


def test_a_store_and_an_export_of_format_1_open_whole(history, home):
    home.mkdir()
    shutil.copy(SAMPLES / "history.sqlite", history_path())

    history.recover()

    (chat,) = exporting.load_all(history)
    assert (chat.title, chat.pinned, chat.settings.system) == ("Lighthouses", True, "Be brief.")
    assert [turn.origin for turn in chat.turns] == ["sent", "continued", "sent"]
    first, last = Tree(chat).shown
    assert (first.attachments[0].name, first.request.options.seed, first.outcome.output_tokens) == ("notes.txt", 7, 8)
    assert last.state == "interrupted" and history.search("灯台", 5)[0].turn == last.id
    assert history.note("draft", chat.id, Draft).text == "Unsent" and history.note("window", "chat", str) == chat.id
    assert history.note("preset", "Brief", ChatSettings) == chat.settings
    assert to_json([*ChatReader().read(SAMPLES / "export.json")]) == to_json([chat.portable()])
