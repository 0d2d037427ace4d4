import json
import shutil

import pytest
from markdown_it import MarkdownIt

from engine.base.errors import UserError
from engine.base.files import to_json
from engine.chats import exchange
from engine.chats.branches import Tree
from engine.chats.records import ChatSettings, Draft
from engine.chats.store import History, history_path
from tests.support import ROOT
from tests.support.chats import REQUEST, answer, talk

SAMPLES = ROOT / "tests" / "formats" / "chats-1"


def imported(history, path):
    return exchange.import_chats(history, exchange.read_export(path), lambda _: None)


def test_an_export_imports_whole_and_again_adds_only_what_is_new(history, tmp_path):
    chat, other, path = talk(history, "a \0 🎉", "A", "b", "B"), History(None), tmp_path / "all.json"
    answer(chat, chat.regenerate(chat.turns[0], REQUEST), "A2")
    chat.configure(ChatSettings(system="S", stop=("\n",)))
    exchange.write_export(exchange.load_all(history), path, "json")

    assert (imported(other, path), imported(other, path)) == (1, 0)
    assert to_json(exchange.load_all(other)) == to_json(exchange.load_all(history))
    other.change(chat.chat.id, title="Mine")
    answer(chat, chat.send("c", (), REQUEST), "C")
    exchange.write_export(exchange.load_all(history), path, "json")
    assert imported(other, path) == 1
    assert [(entry.title, entry.excerpt) for entry in other.search("c", 5)] == [("Mine", "c C")]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda export: export.update(version=2), "newer DML Chat"),
        (lambda export: export.pop("chats"), "missing required field `chats`"),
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


def test_in_markdown_no_text_becomes_html_or_swallows_the_next_turn(history):
    chat = talk(
        history,
        "<script>x</script> ``` *",
        "```python\nopen_block",
        "# not a heading",
        "![x](http://example.com/x.png) <img src=x>",
        "plain",
        "<think>hm</think>**bold**",
    )

    html = MarkdownIt("commonmark").render(exchange.chats_as_markdown([chat.chat]))

    assert "<script" not in html and "<img" not in html and "<strong>bold" in html and "<p>plain</p>" in html
    assert (html.count("<h1>"), html.count("<h2>You"), html.count("<h2>Assistant")) == (1, 3, 3)


def test_a_store_and_an_export_of_format_1_open_whole(history, home):
    home.mkdir()
    shutil.copy(SAMPLES / "history.sqlite", history_path())

    history.recover()

    (chat,) = exchange.load_all(history)
    assert (chat.title, chat.pinned, chat.settings.system) == ("Lighthouses", True, "Be brief.")
    assert [turn.origin for turn in chat.turns] == ["sent", "continued", "sent"]
    first, last = Tree(chat).shown
    assert (first.attachments[0].name, first.request.options.seed, first.outcome.output_tokens) == ("notes.txt", 7, 8)
    assert last.state == "interrupted" and history.search("灯台", 5)[0].turn == last.id
    assert history.note("draft", chat.id, Draft).text == "Unsent" and history.note("window", "chat", str) == chat.id
    assert history.note("preset", "Brief", ChatSettings) == chat.settings
    assert to_json(exchange.read_export(SAMPLES / "export.json")) == to_json([chat])
