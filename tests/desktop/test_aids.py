"""Documents, tools and comparisons, as a user meets them in the window."""

import pytest
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QApplication, QPlainTextEdit

from engine.chats.records import ChatSettings
from engine.models.library import Library
from tests.support import is_gone, until
from tests.support.chats import write_pdf
from tests.support.tools import COMMAND, write_caller
from tests.support.window import choose, choose_in_tools, click, drop, reply_to, send, settled, text_of, turns
from ui.desktop.aids.server_form import ServerForm


async def test_a_server_is_added_by_its_form_and_each_call_is_approved_in_the_chat(open_window, home, tmp_path):
    Library(home / "models").add(write_caller(tmp_path / "caller", "pids"), None, "fp32", "cpu", lambda _: None)
    window = await open_window()
    window.controller.device, state = "cpu", window.chat.state
    await choose_in_tools(window, "Tool servers (MCP)…")
    await click(dialog := QApplication.activeModalWidget(), "Add a server…")
    form = dialog.findChild(ServerForm)
    form.name.setText("kit")
    form.target.setText("no-such-program --flag")
    form.save.click()
    await until(lambda: "was not found" in form.problem.text())
    form.target.setText(" ".join(f'"{word}"' for word in COMMAND))
    form.save.click()
    await until(lambda: "Tools: add, fail" in text_of(dialog), 120)
    dialog.accept()

    view = await send(window, "Who are you?")
    await until(lambda: state.awaiting_approval, 120)
    (card,) = view.rounds.cards
    assert (card.arguments.toPlainText(), card.call.result, view.reply.text) == ('{"a": 2, "b": 3}', "", "")
    await click(card, "Always allow")
    await until(lambda: not state.is_busy, 120)
    assert (view.reply.text, card.status.text()) == ("It is five.", "Done") and card.result.isHidden()
    card.toggle.click()
    pids = [int(pid) for pid in card.result.toPlainText().split()]
    assert (await reply_to(window, "Again")).turn.calls[0].state == "done" and not any(map(is_gone, pids))

    await choose_in_tools(window, "Use kit")
    assert not (await reply_to(window, "And without")).turn.calls
    await window.controller.close()
    await until(lambda: all(map(is_gone, pids)))
    assert [len(view.rounds.cards) for view in turns(await open_window())[:2]] == [1, 1]


@pytest.mark.parametrize("count", [2, 25])
async def test_a_dropped_folder_is_attached_or_indexed_and_a_source_opens(open_scripted, tmp_path, monkeypatch, count):
    (folder := tmp_path / "Papers").mkdir()
    for number in range(count - 1):
        (folder / f"{number}.txt").write_text("Nothing of note.\n\n" * 400)
    write_pdf(folder / "tides.pdf", "Minutes. " * 70, "High tide is at noon", *["Minutes. " * 70] * 4)
    opened, window = [], await open_scripted("At noon.")
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened.append(url.toLocalFile()) or True)
    await window.chat.state.configure(ChatSettings(context=2000))
    composer = window.chat.composer

    drop(window, folder)
    if count == 2:
        await until(lambda: len(composer.chips.costs) == 2 and "long files are searched" in composer.meter.label.text())
    else:
        await until(lambda: [label.text() for label in composer.tools.details.values()] == ["25 files"])
    view = await reply_to(window, "When is high tide?")
    await click(view, "tides.pdf, page 2")

    dialog = await until(QApplication.activeModalWidget)
    assert dialog.findChild(QPlainTextEdit).toPlainText() == "High tide is at noon"
    await click(dialog, "Open the file")
    assert await until(lambda: opened) == [(folder / "tides.pdf").as_posix()]


async def test_the_collections_dialog_lists_what_could_not_be_read(open_window, tmp_path):
    (folder := tmp_path / "Papers").mkdir()
    (folder / "a.txt").write_text("Text")
    (folder / "b.png").write_bytes(b"")
    window = await open_window()
    await choose_in_tools(window, "Collections of documents…")
    dialog = QApplication.activeModalWidget()

    dialog.add(folder)

    await until(lambda: "1 file, and 1 that could not be read" in text_of(dialog))
    assert "only by their words" in text_of(dialog) and window.chat.conversation.chat.settings.collections == (
        "Papers",
    )
    await click(dialog, "Unread files")
    assert "b.png is an image" in QApplication.activeModalWidget().findChild(QPlainTextEdit).toPlainText()
    QApplication.activeModalWidget().accept()
    await click(dialog, "Remove")
    await until(lambda: "Papers" not in text_of(dialog))


async def test_one_message_goes_to_two_models_and_one_reply_is_kept(open_scripted):
    window = await open_scripted("The first.")
    await window.chat.state.configure(ChatSettings(max_tokens=12))
    await choose_in_tools(window, "Compare two replies")
    choose(window.chat.composer.comparison.devices, "CPU")
    assert window.chat.composer.comparison.models.currentText() == "tiny"

    await reply_to(window, "Hello")

    (view,) = turns(window)
    first, second = window.chat.conversation.chat.turns
    assert (first.request.model, second.request.model, first.prompt) == ("scripted", "tiny", second.prompt)
    assert first.request.options.seed == second.request.options.seed and view.other.reply.text == "The first."
    assert "tok/s" in view.footer.text() and "tok/s" in view.other.footer.text()
    view.highlight("The first")
    assert not view.other.reply.pages[0].extraSelections()  # a search counts only the branch that is shown
    view.other.use.click()
    await settled(window)
    assert turns(window)[0].turn is first and not turns(window)[0].other

    await window.chat.state.configure(ChatSettings())
    window.controller.select(model="tiny")
    view = await send(window, "Endless")
    await until(lambda: view.reply.text)
    window.escape()
    await until(lambda: not window.chat.state.is_busy)
    assert len(window.chat.conversation.chat.turns) == 3  # Stop ends the whole comparison
