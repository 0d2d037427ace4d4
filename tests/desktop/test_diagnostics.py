import json
import sys
import zipfile

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication

from engine.case import DeviceInUse, Outcome
from engine.diagnostics.last_run import Run
from engine.models.library import Library
from tests.support import case, until
from tests.support.models import make_too_new, write_scripted_checkpoint
from tests.support.window import cards, choose, click, reply_to, text_of
from ui.desktop.about import AboutDialog
from ui.desktop.diagnostics.report_dialog import ReportDialog


@pytest.fixture
async def window(open_window, home, tmp_path):
    write_scripted_checkpoint(tmp_path / "scripted", "Fine, thanks")
    Library(home / "models").add(tmp_path / "scripted", None, "fp32", "cpu", lambda _: None)
    window = await open_window()
    window.controller.device = "cpu"
    return window


async def finished_report(window):
    dialog = await until(lambda: window.findChild(ReportDialog))
    await until(lambda: dialog.files and dialog.copy.isEnabled())
    return dialog


async def test_one_click_on_a_failure_card_makes_a_report_that_can_be_read_first(window, home):
    make_too_new(home / "models" / "scripted" / "cpu")
    await reply_to(window, "My private question")
    assert "ONNX format is newer" in text_of(cards(window)[0])

    cards(window)[0].buttons[-1].click()
    dialog = await finished_report(window)

    assert zipfile.ZipFile(dialog.path).namelist() == [dialog.names.item(i).text() for i in range(dialog.names.count())]
    dialog.copy.click()
    assert QGuiApplication.clipboard().text() == dialog.preview.toPlainText() and "came back" in dialog.status.text()
    assert b"private question" not in zipfile.ZipFile(dialog.path).read("case.json")
    dialog.prompts.click()
    await until(dialog.copy.isEnabled)
    assert b"private question" in zipfile.ZipFile(dialog.path).read("case.json")


async def test_the_report_asks_before_it_repeats_a_run_that_hung_the_gpu(window):
    hang = Outcome(status="hang", device=DeviceInUse("gpu:0", "GPU", "dml", ""))
    window.controller.report_requested.emit(Run(case=case("scripted"), outcome=hang))
    dialog = await until(lambda: window.findChild(ReportDialog))
    assert dialog.skip.isVisible() and not dialog.activity.isVisible()

    dialog.skip.click()

    assert json.loads((await finished_report(window)).files["report.json"])["repeat"] == "not repeated"


async def test_capture_during_chat_fills_the_live_log_which_can_be_filtered(window, open_window):
    window.show_view(window.diagnostics)
    log = window.diagnostics.log
    log.capture.click()

    await reply_to(window, "Hello")
    await until(lambda: "Generating from" in log.text.toPlainText())

    log.search.setText("PLACED ON")
    assert all("placed on" in line for line in log.text.toPlainText().splitlines()) and log.text.toPlainText()
    log.search.clear()
    choose(log.source, "app")
    assert {line.split()[2] for line in log.text.toPlainText().splitlines()} == {"app"}
    choose(log.severity, "Errors")
    assert log.text.toPlainText() == ""
    assert (await open_window()).diagnostics.log.capture.isChecked()


async def test_a_pasted_log_is_explained(window):
    window.diagnostics.explain.box.setPlainText("Exception(1) tid(4) 887A0006 <b>x</b>")

    await until(lambda: "The GPU was reset or removed" in text_of(window.diagnostics.explain))
    assert "DXGI_ERROR_DEVICE_HUNG" in text_of(window.diagnostics.explain)


async def test_the_check_up_shows_the_self_test_and_the_versions(window):
    window.diagnostics.system.check.click()

    await until(lambda: "No problem was found." in text_of(window.diagnostics.system))
    assert {"passed", "Loaded in the worker", "numpy"} <= set(text_of(window.diagnostics.system).splitlines())


async def test_the_full_check_shows_its_rows_and_copies_them(window, monkeypatch):
    monkeypatch.setattr("engine.lab.full_check.runner._QUICK", float("inf"))
    window.show_view(window.diagnostics)
    window.diagnostics.setCurrentWidget(pane := window.diagnostics.system)

    pane.full.click()

    await until(lambda: " 0 failed " in text_of(pane), 120)
    assert {"LoRA switching", "passed", "not tried"} <= set(text_of(pane).splitlines())
    assert pane.checkup.as_markdown().startswith("# DML Chat: full check")


async def test_about_shows_the_licence_of_each_package(window):
    about = AboutDialog(window.controller, window)

    (numpy,) = await until(lambda: about.names.findItems("numpy ", Qt.MatchFlag.MatchStartsWith))
    about.names.setCurrentItem(numpy)

    assert "Redistribution and use in source and binary forms" in about.text.toPlainText()


async def test_a_shorter_context_and_an_override_are_one_click_away(window, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 1)
    await reply_to(window, "Hello")
    assert "will not fit" in text_of(cards(window)[0])

    for label in "Use a context of 256", "Load it anyway":
        next(button for button in cards(window)[0].buttons if button.text() == label).click()
        await window.chat.state.reply_over()

    assert [(turn.outcome.context, turn.outcome.text) for turn in window.chat.conversation.turns] == [
        (256, "Fine, thanks")
    ]


async def test_a_program_takes_input_and_ends_with_its_cause_and_a_report(open_window, tmp_path):
    (tmp_path / "app.py").write_text("print('<b>ready'); raise RuntimeError('onnxruntime: ' + input())")
    window = await open_window()
    window.show_view(window.diagnostics)
    window.diagnostics.setCurrentWidget(pane := window.diagnostics.capture)

    pane.command.setText(f'"{sys.executable}" app.py')
    pane.folder.setText(str(tmp_path))
    pane.start.click()
    await until(lambda: "<b>ready" in pane.output.toPlainText())
    pane.input.setText("887A0005")
    pane.input.returnPressed.emit()
    await click(pane, "Show the report")
    await until(lambda: window.findChild(ReportDialog) and window.findChild(ReportDialog).issue.isEnabled())

    assert "The GPU was reset" in text_of(pane) and b"887A0005" in window.findChild(ReportDialog).files["issue.md"]
    window.findChild(ReportDialog).reject()


async def test_an_explained_log_leads_to_the_probe_and_the_system_pane_is_never_empty(open_window):
    window = await open_window()
    window.show_view(view := window.diagnostics)
    view.setCurrentWidget(view.system)
    await until(lambda: "onnxruntime-genai" in text_of(view.system))
    view.system.copy.click()
    view.setCurrentWidget(view.explain)

    view.explain.box.setPlainText(
        "InferenceSession('deep.onnx') RuntimeError: Exception during initialization: 80070057"
    )
    await click(view.explain, "Probe the model…")
    await until(lambda: window.lab.probe.isVisible())

    assert window.lab.probe.file.text() == "deep.onnx" and "| Packages |" in QGuiApplication.clipboard().text()
