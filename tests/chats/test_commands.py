import json
import subprocess

from tests.support import command, dmlchat, dmlchat_json
from tests.support.chats import REQUEST, answer, talk, write_pdf


def test_a_chat_in_the_terminal_is_saved_and_can_be_resumed(history, tiny, tmp_path):
    chat = "chat", "--model", tiny, "--device", "cpu"

    done = dmlchat(*chat, "--max-tokens", 4, "--context", 99, stdin=f"\ufeffOne 灯\r\n\n{'x' * 200}\nTwo".encode())

    (entry,) = dmlchat_json("chats", "list")["chats"]
    assert done.returncode == 1 and "context holds 99" in done.stderr and "Cut at the reply limit" in done.stderr
    (tmp_path / "more.txt").write_text("Three\r\n", encoding="utf-16")
    with (tmp_path / "more.txt").open("rb") as more:
        assert subprocess.run(command(*chat, "--resume", entry["id"]), stdin=more, capture_output=True).returncode == 0
    turns = history.load(entry["id"]).turns
    assert entry["title"] == "One 灯" and [turn.prompt for turn in turns] == ["One 灯", "Two", "Three"]
    assert [turn.outcome.output_tokens for turn in turns] == [4] * 3
    assert turns[1].outcome.prompt_tokens > turns[0].outcome.prompt_tokens + 4


def test_chat_prints_one_outcome_a_line_also_for_a_message_that_is_refused(history, tiny):
    chat = "chat", "--model", tiny, "--device", "cpu", "--max-tokens", 4, "--context", 200, "--json"

    done = dmlchat(*chat, stdin=f"{'One ' * 20}\n{'x' * 300}\nTwo\n".encode())

    first, refused, second = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and (refused["status"], refused.keys()) == ("error", first.keys())
    assert [turn.reply for turn in history.load(history.entries()[0].id).turns] == [first["text"], second["text"]]
    assert "context holds 200" in refused["error"] and second["reused_tokens"] > first["reused_tokens"] == 0
    (line,) = dmlchat(*chat, "--resume", "nope").stdout.splitlines()
    assert "no chat" in json.loads(line)["error"]


def test_chats_are_searched_exported_and_imported(history, tmp_path, monkeypatch):
    chat = talk(history, "Use --force?", "[bold]Yes").chat
    talk(history, "Other", "No")

    assert [entry["id"] for entry in dmlchat_json("chats", "search", "--force")["chats"]] == [chat.id]
    assert "[bold]Yes" in dmlchat("chats", "search", "yes").stdout
    assert "## Assistant\n\n[bold]Yes" in dmlchat("chats", "export", chat.id).stdout
    assert dmlchat_json("chats", "export", chat.id)["chats"][0]["title"] == "Use --force?"
    assert "no chat" in dmlchat_json("chats", "export", "nope", status=1)["error"]
    dmlchat("chats", "export", "--all", "--out", tmp_path / "all.json")
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "elsewhere"))
    assert dmlchat_json("chats", "import", tmp_path / "all.json")["imported"] == 2


def test_the_list_keeps_each_chat_on_one_line_and_printed_json_is_ascii(history):
    plain, wide = talk(history, "Tides", "high tide").chat, talk(history, "灯台 🎉", "low\x1b\x7f tide").chat
    history.change(plain.id, pinned=True)

    header, first, second = dmlchat("chats", "search", "tide").stdout.splitlines()
    printed = dmlchat("chats", "export", "--all", "--format", "json").stdout

    assert header.split() == ["Id", "Updated", "Title", "Found"] and header.index("Found") == first.rindex("Tides")
    assert first.startswith(plain.id) and "Tides (pinned)" in first and second.endswith("灯台 🎉 low tide")
    assert printed.isascii() and json.loads(printed)["chats"][1]["turns"][0]["reply"] == wide.turns[0].reply


def test_a_chat_that_is_continued_in_two_places_says_that_it_has_branched(history, tiny):
    elsewhere = talk(history, "a", "A")
    arguments = command("chat", "--model", tiny, "--device", "cpu", "--max-tokens", 2, "--json")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def notices_of(message):
        app.stdin.write(f"{message}\n")
        app.stdin.flush()
        return json.loads(app.stdout.readline())["notices"]

    with subprocess.Popen([*arguments, "--resume", elsewhere.chat.id], text=True, **pipes) as app:
        alone = notices_of("b")
        answer(elsewhere, elsewhere.send("c", (), REQUEST), "C")
        (branched,), afterwards = notices_of("d"), notices_of("e")
        answer(elsewhere, elsewhere.send("f", (), REQUEST), "F")
        _, printed = app.communicate()

    assert alone == afterwards == [] and "another branch" in branched and printed.count(branched) == 2
    assert elsewhere.branched_elsewhere() and not elsewhere.branched_elsewhere()


def test_ask_attaches_files(tiny, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n")
    files = "--file", tmp_path / "a.py", "--file", write_pdf(tmp_path / "b.pdf", "Hello PDF")

    dmlchat_json(
        "ask", "Why?", "--model", tiny, "--device", "cpu", "--max-tokens", 1, *files, "--save-case", tmp_path / "c"
    )

    (message,) = json.loads((tmp_path / "c").read_bytes())["messages"]
    assert message["content"] == "File: a.py\n```\nx = 1\n```\n\nFile: b.pdf\n```\nHello PDF\n```\n\nWhy?"
    assert "not a file" in dmlchat_json("ask", "Why?", "--file", tmp_path / "gone", status=1)["error"]
