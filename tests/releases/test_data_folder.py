"""An earlier release fills a data folder, and the present code opens all of it."""

import contextlib
import json
import sqlite3

from engine.base.migrations import backups_of
from engine.chats.records import ChatSettings, Draft
from engine.chats.schema import HISTORY_VERSION
from engine.chats.store import history_path
from engine.service import Service
from tests.reference import cases
from tests.support import dmlchat, dmlchat_json
from tests.support.chats import files_holding

# What only the window of a59c08d could store, through the calls that its window made.
AS_IN_THE_WINDOW = """
from engine.chat.attachments import Attachment
from engine.history.conversation import Conversation
from engine.history.records import ChatSettings, Draft
from engine.history.store import History, usual_path
from engine.service import Service

Service().settings.update(theme="dark", model="llama", adapter="poet", idle_minutes=5)
history = History(usual_path())
chat = Conversation(history, history.load(history.search("lighthouse", 1)[0].id))
chat.send("Edited", [Attachment("tides.txt", "High at noon")], chat.request("llama", "cpu", None), chat.turns[1])
chat.save_draft(Draft("Unsent"))
history.change(chat.chat.id, pinned=True)
history.set_note("preset", "Brief", ChatSettings(max_tokens=5))
history.delete(history.search("quokka", 1)[0].id)
history.close()
"""


def missing_from(now, then, path="$"):
    """Yield each place where `now` lacks or changes something of `then`. It may add fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from missing_from(now[key], value, f"{path}.{key}") if key in now else [f"{path}.{key}"]
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        for index, pair in enumerate(zip(now, then, strict=True)):
            yield from missing_from(*pair, f"{path}[{index}]")
    elif now != then:
        yield f"{path}: {then!r} became {now!r}"


def test_all_that_a_release_stored_opens_whole(release, home, tmp_path):
    case, report, export = (tmp_path / name for name in ("case.json", "report.zip", "chats.json"))
    on_cpu = "--model", "llama", "--device", "cpu", "--max-tokens", 6
    release.dmlchat("models", "add", cases.write_model(tmp_path / "llama", "llama"), "--device", "cpu")
    release.dmlchat("adapters", "add", cases.write_adapter(tmp_path / "poet", "everything"))
    release.dmlchat("chat", *on_cpu, "--system", "Be brief", stdin="A lighthouse 灯台\nAnd then?\n".encode())
    release.dmlchat("chat", *on_cpu, stdin=b"A quokka\n")
    release.run("-c", AS_IN_THE_WINDOW)
    asked = release.dmlchat_json("ask", "Hi", *on_cpu, "--adapter", "poet", "--temperature", 1, "--save-case", case)
    release.dmlchat("matrix", case, "--vary", "top_k=5")
    release.dmlchat("report", "--include-prompts", "--no-rerun", "--out", report)
    release.dmlchat("chats", "export", "--all", "--out", export)
    listings = (
        ["chats", "export", "--all"],
        ["chats", "search", "灯台"],
        ["models"],
        ["adapters"],
        ["runtimes"],
        ["devices"],
    )
    then = [release.dmlchat_json(*listing) for listing in listings]
    assert history_path() in files_holding(home, "quokka")  # that release left a deleted chat's words in the index

    now = [dmlchat_json(*listing) for listing in listings]

    assert list(missing_from(now, then)) == []
    (chat,) = now[0]["chats"]
    assert len(chat["turns"]) == 3 and history_path() not in files_holding(home, "quokka")
    service = Service()
    assert service.problems() == [] and (service.settings.values.theme, service.default_model()) == ("dark", "llama")
    assert service.run_to_report().outcome.text == asked["text"]
    with contextlib.closing(service.open_history()) as history:
        assert history.note("draft", chat["id"], Draft) == Draft("Unsent")
        assert history.note("preset", "Brief", ChatSettings).max_tokens == 5
    dmlchat_json("report", "--no-rerun", "--out", tmp_path / "new.zip")
    for file in case, report, tmp_path / "new.zip":
        replayed = dmlchat_json("replay", file)
        assert (replayed["status"], replayed["notices"], asked.keys() - replayed.keys()) == ("ok", [], set())
        assert replayed["text"] == asked["text"] or file.name == "new.zip"  # which keeps the prompt private
    assert dmlchat_json("chats", "import", export)["imported"] == 0
    resumed = json.loads(dmlchat("chat", *on_cpu, "--resume", chat["id"], "--json", stdin=b"More\n").stdout)
    assert resumed["output_tokens"] == 6 and resumed["prompt_tokens"] > len("A lighthouse High at noon Edited More")

    (backup,) = backups_of(history_path())
    for path, version, turns in (backup, 1, 3), (history_path(), HISTORY_VERSION, 4):
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("SELECT user_version, count(*) FROM pragma_user_version, turns").fetchone() == (
                version,
                turns,
            )
    assert "newer DML Chat" in release.dmlchat_json("chats", "list", status=1)["error"]
    assert not list(home.glob("*damaged*"))
