"""Images in the window."""

from msgspec.structs import replace
from PIL import Image
from PySide6.QtGui import QGuiApplication, QImage
from PySide6.QtWidgets import QApplication

from engine.chats import History, export_text, import_chats, load_all, write_export
from engine.models.library import Library
from tests.support import until
from tests.support.window import drop, reply_to
from ui.desktop.chat.pictures import Thumbnail


async def test_a_dropped_and_a_pasted_image_reach_a_model_that_sees_and_are_kept(
    open_window, home, tiny, family_files, tmp_path, history
):
    Library(home / "models").add(tiny, "blind", None, "cpu", lambda _: None)
    Library(home / "models").add(family_files / "gemma3-vision", "seer", "fp32", "cpu", lambda _: None)
    (sideways := Image.Exif())[0x0112] = 6
    Image.new("RGB", (60, 30), "red").save(tmp_path / "photo.jpg", exif=sideways)
    (pasted := QImage(20, 10, QImage.Format.Format_RGB32)).fill(0x0000FF)
    window = await open_window()
    window.controller.device, state = "cpu", window.chat.state
    await state.configure(replace(state.conversation.chat.settings, max_tokens=2))

    drop(window, tmp_path / "photo.jpg")
    QGuiApplication.clipboard().setImage(pasted)
    window.chat.composer.editor.paste()
    await until(lambda: len(state.draft.attachments) == 2 and window.suggestion.isVisible())
    assert window.suggestion.label.text() == "blind cannot see images. seer can."
    await reply_to(window, "What?")
    assert "cannot see" in window.notice.label.text() and len(state.draft.attachments) == 2

    window.controller.select(model="seer")
    costs = await until(lambda: (usage := window.chat.composer.meter.usage) and list(usage.attachments.values()))
    turn = (await reply_to(window, "What?")).turn
    assert turn.outcome.status == "ok" and turn.outcome.prompt_tokens > sum(costs) > 2
    assert len(state.run_of(turn).case.messages[0].images) == 2
    QGuiApplication.clipboard().clear()
    await window.controller.close()

    again = await open_window()
    shown = await until(
        lambda: (found := again.findChildren(Thumbnail)) and all(each.pixmap for each in found) and found
    )
    assert sorted(each.pixmap.size().toTuple() for each in shown) == [(20, 10), (30, 60)]
    shown[0].click()
    (await until(QApplication.activeModalWidget)).reject()
    write_export(load_all(history), tmp_path / "all.json", "json")
    import_chats(elsewhere := History(None), tmp_path / "all.json")
    assert next(load_all(elsewhere)).turns[0].attachments == turn.attachments
    assert "Attached: photo.jpg" in "".join(export_text(load_all(history), "markdown"))


async def test_without_a_model_that_sees_the_catalogs_is_offered(open_window, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.webp")
    window = await open_window()
    window.controller.service.budget_bytes = lambda _: 64 * 2**30

    drop(window, tmp_path / "a.webp")

    await until(window.suggestion.isVisible)
    assert window.suggestion.accept.text() == "Get it" and "can, and is a download of" in window.suggestion.label.text()
