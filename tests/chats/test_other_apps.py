"""Importing the chats of ChatGPT and of LM Studio."""

import json
import zipfile

import pytest

from engine.base.errors import UserError
from engine.chats import import_chats, import_sources
from engine.chats.branches import Tree
from tests.support import dmlchat_json

THEN = 1_700_000_000


def node(parent, role, *parts, after_s=0, recipient="all", metadata=None, **content):
    content = {"content_type": "text", **({"parts": list(parts)} if parts else {}), **content}
    message = {"author": {"role": role}, "content": content, "create_time": THEN + after_s, "recipient": recipient}
    return {"parent": parent, "message": message | {"metadata": metadata or {"model_slug": "gpt-x"}}}


def from_chatgpt():
    """Its first message was edited, and one reply regenerated. It shows the oldest branch."""
    cited = 'Rain in \ue200entity\ue202["city","Oslo",0]\ue201.\ue200cite\ue202turn0search1\ue201 \ud83c'
    picture, files = {"content_type": "image_asset_pointer"}, {"attachments": [{"mime_type": "application/pdf"}]}
    mapping = {
        "root": {"parent": None, "message": None},
        "about": node("root", "user", content_type="user_editable_context", user_instructions="Be brief."),
        "u1": node("about", "user", picture, "Weather?", after_s=1, metadata=files),
        "thought": node("u1", "assistant", after_s=2, content_type="thoughts", thoughts=[{"content": "Look it up."}]),
        "call": node("thought", "assistant", after_s=3, recipient="web", content_type="code", text="search()"),
        "result": node("call", "tool", "Wet", after_s=4),
        "a1": node("result", "assistant", cited, after_s=5),
        "u2": node("a1", "user", "Thanks", after_s=6),
        "edit": node("about", "user", "Time?", after_s=30),
        "again": node("u1", "assistant", "Sun.", after_s=20),
        "a2": node("u2", "assistant", "Welcome", after_s=7),
        "loop": node("loop", "user", "Never reached"),
    }
    times = {"create_time": THEN, "update_time": THEN + 30}
    return {"id": "one", "title": "Weather", "current_node": "a2", "mapping": mapping, **times}


def from_lm_studio(created_ms=THEN * 1000):
    def text(words):
        return {"type": "text", "text": words}

    def reply(*steps):
        return {
            "role": "assistant",
            "senderInfo": {"senderName": "qwen"},
            "steps": [*steps, {"type": "debugInfoBlock"}],
        }

    thinking = {"style": {"type": "thinking"}, "content": [text("Hm.")], "stepIdentifier": f"{(THEN + 9) * 1000}-0.5"}
    messages = [
        [{"role": "user", "content": [text("Hi"), {"type": "file", "fileType": "image"}]}],
        [reply({"content": [text("One")]}), reply(thinking, {"content": [text("Two"), {"type": "toolCallRequest"}]})],
        [{"role": "user", "content": [text("More")]}],
    ]
    return {
        "name": None, "pinned": True, "createdAt": created_ms, "systemPrompt": "",
        "perChatPredictionConfig": {"fields": [{"key": "llm.prediction.systemPrompt", "value": "Rhyme."}]},
        "messages": [{"versions": each, "currentlySelected": len(each) - 1} for each in messages],
    }  # fmt: skip


def saved(path, document, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding=encoding)
    return path


def test_chatgpts_chats_keep_their_branches_and_dates_and_the_rest_is_named(history, tmp_path):
    export = saved(tmp_path / "conversations.json", [from_chatgpt(), {"id": "empty", "mapping": {}}, {"mapping": 5}])

    imported = import_chats(history, export)

    tree = Tree(chat := history.load(imported.chats[0].id))
    first = "<think>\nLook it up.\n</think>\n\nRain in Oslo. \ufffd"
    assert [(turn.prompt, turn.reply) for turn in tree.shown] == [("Weather?", first), ("Thanks", "Welcome")]
    versions = [(each.origin, each.created - THEN, each.reply) for each in tree.versions(tree.shown[0])]
    assert versions == [("sent", 5, first), ("regenerated", 20, "Sun."), ("edited", 30, "")]
    assert (chat.title, chat.created, chat.updated, chat.settings.system) == ("Weather", THEN, THEN + 30, "Be brief.")
    assert tree.shown[0].request.model == "gpt-x" and [hit.id for hit in history.search("Oslo", 5)] == [chat.id]
    left_out = "images (1), files (1), tool steps (2), empty chats (1), unreadable chats (1)"
    assert imported.summary() == f"Imported 1 of 1 chat. Left out: {left_out}."


def test_a_later_export_in_a_zip_of_several_files_adds_only_what_is_new(history, tmp_path):
    import_chats(history, saved(tmp_path / "conversations.json", [from_chatgpt()], "utf-8-sig"))
    grown = from_chatgpt()
    grown["mapping"]["a3"] = node("edit", "assistant", "Noon", after_s=31)
    grown["mapping"]["u3"] = node("a2", "user", "Bye", after_s=40)
    with zipfile.ZipFile(export := tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mine/conversations-000.json", json.dumps([grown]))
        archive.writestr("mine/conversations-001.json", json.dumps([from_chatgpt() | {"id": "two"}]))
        archive.writestr("mine/shared_conversations.json", "[1]")

    assert [import_chats(history, export).gained for _ in range(2)] == [2, 0]
    assert sorted(len(history.load(entry.id).turns) for entry in history.entries()) == [4, 6]


def test_a_zip_that_cannot_be_imported_says_why(history, tmp_path, monkeypatch):
    monkeypatch.setattr(import_sources, "EXPANDED_LIMIT_BYTES", 100)
    for name, content, keep, why in (
        ("conversations.json", " " * 101, None, "would expand to over"),
        ("conversations.json", "[]", -9, "incomplete"),
        ("conversations.json", "[] []", None, "Extra data"),
        ("photo.png", "", None, "holds no conversations.json"),
    ):
        with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
            archive.writestr(name, content)
        path.write_bytes(path.read_bytes()[:keep])

        with pytest.raises(UserError, match=why):
            import_chats(history, path)


def test_the_command_imports_lm_studios_folder_and_a_damaged_file_costs_only_itself(history, tmp_path):
    one = saved(tmp_path / "conversations" / "1.conversation.json", from_lm_studio())
    saved(one.parent / "Work" / "2.conversation.json", from_lm_studio(created_ms=1e30))
    (one.parent / "3.conversation.json").write_text('{"messages": [')

    tree = Tree(chat := history.load(import_chats(history, one).chats[0].id))
    printed = dmlchat_json("chats", "import", one.parent)

    assert [(turn.prompt, turn.reply) for turn in tree.shown] == [("Hi", "<think>\nHm.\n</think>\n\nTwo"), ("More", "")]
    assert [(each.reply[-3:], each.created - THEN) for each in tree.versions(tree.shown[0])] == [("One", 0), ("Two", 9)]
    assert (chat.title, chat.pinned, chat.settings.system, chat.turns[0].request.model) == (
        "Hi",
        True,
        "Rhyme.",
        "qwen",
    )
    assert (printed["imported"], printed["left_out"]) == (1, {"images": 2, "tool steps": 2, "unreadable chats": 1})
