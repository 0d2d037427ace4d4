"""Collections, and attachments that are too long for the context."""

import asyncio
import os
import shutil

import pytest

from engine.base.errors import UserError
from engine.chats import exporting
from engine.chats.conversation import Conversation
from engine.chats.documents import scanning
from engine.chats.documents.index import Index
from engine.chats.records import ChatSettings
from engine.chats.responder import Responder
from engine.prompt.attachments import Attachment, read_attachment
from engine.prompt.documents import isolation
from tests.reference.encoders import write_encoder
from tests.support import dmlchat_json
from tests.support.chats import files_holding, write_pdf

FILLER = "The committee met and adjourned without a decision. " * 12


def quiet(_):
    pass


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "Papiere ü").joinpath("sub", ".git").mkdir(parents=True)
    write_pdf(root / "tides.pdf", "Nothing here", "", "High tide is at noon")
    (root / "sub" / "keys.txt").write_text("The spare keys hang behind the boiler.", encoding="utf-16")
    (root / "灯台.md").write_text("灯台の管理人は毎朝海を見る。", encoding="utf-8")
    (root / "sub" / ".git" / "config").write_text("hidden boiler")
    return root


async def found(service, collection, query):
    sources, _ = await service.finder.find(query, [collection], [], "cpu", quiet, 5)
    return [source.label for source in sources]


async def test_a_collection_follows_its_folder_and_says_what_it_cannot_read(service, folder, monkeypatch):
    write_pdf(folder / "scan.pdf", "")
    write_pdf(folder / "locked.pdf", "Secret", password="x")
    (folder / "photo.jpg").write_bytes(b"")
    collection, read, read_document = await service.finder.add(folder), [], scanning.read_document
    monkeypatch.setattr(
        scanning, "read_document", lambda path, reader: read.append(path.name) or read_document(path, reader)
    )

    assert await found(service, collection, "When is it high?") == ["tides.pdf, page 3"]
    assert await found(service, collection, 'HANGING key" OR (*') == ["keys.txt"]
    assert await found(service, collection, "管理人は誰") == ["灯台.md"]
    summary = await service.finder.summary(collection)
    assert (summary.name, summary.files, len(read)) == ("Papiere ü", 3, 6)
    assert all(why in file.reason for file, why in zip(summary.unread, ["password", "image", "scan"], strict=True))

    (folder / "tides.pdf").unlink()
    (folder / "sub" / "keys.txt").write_text("The tide took the keys.")
    assert await found(service, collection, "tide") == ["keys.txt"] and not await found(service, collection, "boiler")
    assert read[6:] == ["keys.txt"]

    folder.rename(folder.with_name("unplugged"))
    sources, (notice,) = await service.finder.find("tide", [collection], [], "cpu", quiet, 5)
    assert len(sources) == 1 and "not connected" in notice
    await service.finder.remove(collection)
    assert files_holding(service.home, "took the keys") == [] and service.finder.collections.all() == []


async def test_indexing_resumes_and_outlasts_a_hanging_reader_and_a_damaged_index(service, folder, monkeypatch):
    def stop_at_the_second(progress):
        if progress.done == 1:
            raise KeyboardInterrupt

    shutil.copy(folder / "tides.pdf", folder / "a-hangs.pdf")
    hanging = "import engine.prompt.documents.pdf as p, time; real = p.pdf_text\n"
    hanging += "p.pdf_text = lambda data, name, *rest: time.sleep(99) if 'hangs' in name else real(data, name, *rest)\n"
    monkeypatch.setattr(
        isolation, "_START", isolation._START.replace("child.serve()", f"exec({hanging!r}); child.serve()")
    )
    monkeypatch.setattr(isolation, "TIME_LIMIT_S", 4)
    collection, steps = await service.finder.add(folder), []
    index = Index(path := service.finder.collections.index_path(collection))
    with pytest.raises(KeyboardInterrupt):
        scanning.scan(folder, index, stop_at_the_second)
    index.close()
    monkeypatch.setattr(isolation, "TIME_LIMIT_S", 60)

    await service.finder.update(collection, "cpu", steps.append)

    assert [step.total for step in steps] == [3] * 3 and await found(service, collection, "noon") == [
        "tides.pdf, page 3"
    ]
    assert "took over 4 seconds" in (await service.finder.summary(collection)).unread[0].reason
    await service.finder.close()
    (folder / "a-hangs.pdf").unlink()
    path.write_bytes(b"damaged" * 1000)
    assert await found(service, collection, "boiler") == ["keys.txt"]


async def test_an_embedding_model_is_used_once_it_is_there_and_leaves_no_trace(service, folder, tmp_path):
    collection = await service.finder.add(folder)
    assert await found(service, collection, "zzz") == []
    await service.add(write_encoder(tmp_path / "encoder"), "cpu", quiet)

    both = await asyncio.gather(*(found(service, collection, "zzz") for _ in range(2)))

    assert [len(each) for each in both] == [4, 4] and service.run_to_report() is None
    await service.embedder.unload()
    next(service.library.find("encoder").path.glob("*.onnx")).write_bytes(b"broken")
    sources, notices = await service.finder.find("boiler", [collection], [], "cpu", quiet, 5)
    assert len(sources) == 1 and "found by their words" in notices[0]


async def test_a_folder_past_the_limit_or_under_a_taken_name_is_refused(service, folder, monkeypatch):
    first = await service.finder.add(folder, "Docs")
    assert await service.finder.add(folder) == first == await service.finder.add(folder, "docs")
    with pytest.raises(UserError, match="Choose another name"):
        await service.finder.add(folder / "sub", "DOCS")
    monkeypatch.setattr(scanning, "MOST_FILES", 2)
    for path, why in (folder, "over 2 files"), (folder / "tides.pdf", "not a folder"):
        with pytest.raises(UserError, match=why):
            await service.finder.add(path, "Other")
    assert service.finder.collections.all() == [first]


async def test_what_fits_goes_in_whole_and_the_rest_is_searched_in_later_turns_too(service, history, tiny, tmp_path):
    pages = [FILLER] * 6 + [f"{FILLER[:200]} The lighthouse keeper is Ada."] + [FILLER] * 3 + ["The ferry is blue."]
    book, note = read_attachment(write_pdf(tmp_path / "book.pdf", *pages)), Attachment("note.txt", "Bring a coat.")
    chat = Conversation(history)
    await chat.configure(ChatSettings(context=2000, max_tokens=2))

    async def say(text, *files):
        turn = await chat.send(text, files, chat.request(str(tiny), "cpu", None))
        assert (await Responder(service.host, chat, turn, service.aids()).run()).status == "ok"
        return history.load(chat.chat.id).turns[-1], "\n".join(
            each.content for each in service.run_to_report().case.messages
        )

    first, seen = await say("Who keeps the lighthouse?", book, note)
    assert (first.searched, first.sources[0].label) == (
        (0,),
        "book.pdf, page 7",
    ) and "book.pdf" in first.outcome.notices[0]
    assert "is Ada" in seen and "Bring a coat." in seen and "ferry" not in seen
    second, seen = await say("What colour has that ferry, if any?")
    assert (
        second.sources[0].page == 11
        and "is blue" in seen
        and chat.tree.case(chat.turns[1]) == service.run_to_report().case
    )

    chat = Conversation(history, type(chat.chat)(settings=chat.chat.settings))
    whole, _ = await say("Read this.", Attachment("a.txt", f"{FILLER}\n\n{FILLER}\n\nThe code is 4711."))
    later, seen = await say(f"{'Hm. ' * 200}Which code?")
    assert not whole.sources and later.outcome.left_out and "4711" in later.sources[0].text
    assert tmp_path.name not in "".join(exporting.export_text(exporting.load_all(history), "json"))


def test_the_commands_index_search_and_answer_with_sources(folder, tiny):
    asking = "ask", "When is high tide?", "--model", tiny, "--device", "cpu", "--max-tokens", 2

    added = dmlchat_json("collections", "add", folder, "--name", "docs")
    passages = dmlchat_json("collections", "search", "docs", "spare keys")["passages"]
    source, *_ = dmlchat_json(*asking, "--collection", "docs")["sources"]

    assert [(each["name"], each["files"]) for each in added["collections"]] == [("docs", 3)]
    assert [(os.path.relpath(each["path"], folder), each["page"]) for each in passages] == [
        (f"sub{os.sep}keys.txt", None)
    ]
    assert source == {"path": str(folder.resolve() / "tides.pdf"), "page": 3, "text": "High tide is at noon"}
    assert dmlchat_json("collections", "remove", "docs")["collections"] == []
