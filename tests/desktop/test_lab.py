import numpy as np
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QPushButton

from engine.base.files import write_json
from engine.runtimes.store import THIS_PYTHON, RuntimeEntry, own_runtime
from tests.lab.test_received import report_with
from tests.support import case, until
from tests.support.graphs import write_squares
from tests.support.window import choose, click, drop, reply_to, text_of
from ui.desktop.diagnostics.report_dialog import ReportDialog
from ui.desktop.lab.parts import OutcomeDialog


async def finished(lab):
    await until(lambda: not lab.bench.is_busy, 120)


async def test_a_dropped_report_shows_as_text_and_replays_on_a_chosen_model(open_window, service, tiny, tmp_path):
    def hostile(report):
        report["findings"][0]["title"] = "<img src=x>"
        report["case"].update(runtime=None, model={"name": "theirs"})
        for run in "original", "rerun":
            report[run]["runtime"] = None
        next(row for row in report["versions"] if row["name"] == "Python")["value"] = "2.7"

    await service.add(tiny, "cpu", print)
    window = await open_window()
    window.show_view(lab := window.lab)
    assert not lab.replay.start.isEnabled()

    drop(window, report_with(tmp_path, hostile))
    await until(lambda: lab.replay.differences and not lab.bench.is_busy)
    lab.replay.start.click()
    await finished(lab)
    assert "not in the library" in lab.notice.label.text()
    choose(lab.case_bar.models, "tiny")
    lab.replay.start.click()
    await finished(lab)

    assert "<img src=x>" in text_of(lab.replay) and "2.7" in text_of(lab.replay)
    assert lab.replay.result.outcome.findings[0].id == "top-k-above-vocabulary"


async def test_the_grid_fills_opens_and_copies(open_window, tiny, tmp_path):
    write_json(path := tmp_path / "case.json", case(tiny))
    window = await open_window()
    window.show_view(lab := window.lab)
    lab.open(path)
    await finished(lab)
    lab.tabs.setCurrentWidget(pane := lab.matrix)

    pane.other.setText("context=2,64")
    pane.start.click()
    await until(lambda: pane.table.item(0, 1) and pane.table.item(0, 1).text() == "running")
    await finished(lab)
    pane.table.cellClicked.emit(0, 0)
    pane.copy.click()

    assert pane.table.item(0, 0).text().startswith("error") and pane.table.item(0, 1).text() == "ok"
    dialog = pane.findChild(OutcomeDialog)
    assert "max_length" in dialog.log.toPlainText()
    assert QGuiApplication.clipboard().text().endswith("| `ok` |\n")
    dialog.reject()


async def test_a_job_can_be_cancelled_and_chat_works_meanwhile(open_window, service, checkpoint, tiny, tmp_path):
    write_json(path := tmp_path / "case.json", case(tiny, max_tokens=None, context=100_000))
    await service.add(tiny, "cpu", print)
    window = await open_window()
    window.controller.set_context(128)
    (lab := window.lab).open(path)
    await finished(lab)
    lab.replay.start.click()

    await reply_to(window, "Hello")
    assert lab.bench.is_busy and window.controller.service.run_to_report().outcome.text
    lab.activity.cancel.click()
    await finished(lab)

    assert lab.replay.result is None and lab.replay.start.isEnabled() and lab.notice.isHidden()


async def test_a_probe_lists_the_inputs_becomes_the_open_case_and_is_copied_as_an_issue(open_window, tmp_path):
    np.savez(tmp_path / "real.npz", x=np.full((1, 4), 300))
    window = await open_window()
    window.show_view(lab := window.lab)

    drop(window, write_squares(tmp_path / "m.onnx"))
    drop(window, tmp_path / "real.npz")
    await until(lambda: "x (float16 [?, 4])" in lab.probe.declared.text())
    lab.probe.start.click()
    await finished(lab)
    await click(lab.probe, "Copy as issue")
    await until(lambda: "The node at fault is square" in QGuiApplication.clipboard().text())
    window.findChild(ReportDialog).reject()
    lab.replay.start.click()
    await finished(lab)

    assert "Where the error grows" in text_of(lab.probe) and lab.replay.result.verdict == "reproduced"
    assert lab.bisect.last.currentText().startswith("ort-")


async def test_a_new_case_starts_from_the_chosen_model_or_from_a_folder(open_window, service, checkpoint, tiny):
    name = (await service.add(checkpoint, "cpu", print, precision="fp32")).name
    window = await open_window()
    window.show_view(lab := window.lab)
    await until(lambda: window.controller.model)

    models = []
    lab.case_bar.new.click()
    for _ in range(2):
        lab.replay.start.click()
        await finished(lab)
        models.append((lab.replay.result.verdict, lab.replay.result.outcome.model))
        lab.case_bar.use_folder(tiny)

    assert models == [("succeeded", name), ("succeeded", str(tiny))]


async def test_only_a_release_that_can_chat_is_offered_and_the_list_follows_a_change(open_window, home):
    def offered():
        names = (each.accessibleName() for each in pane.findChildren(QPushButton) if each.isVisible())
        return [name for name in names if name.endswith("in chat")]

    for name, package in ("0.6.0", "onnxruntime-genai"), ("ort-1.20.0", "onnxruntime"):
        (folder := home / "runtimes" / name).mkdir(parents=True)
        write_json(folder / "runtime.json", RuntimeEntry(packages={package: name}, python_version=THIS_PYTHON))
    window = await open_window()
    window.show_view(window.lab)
    window.lab.tabs.setCurrentWidget(pane := window.lab.runtimes)
    await until(lambda: "ort-1.20.0" in text_of(pane) and offered() == ["Use 0.6.0 in chat"])

    await window.controller.service.use_runtime("0.6.0")  # as the Settings dialog does

    await until(lambda: offered() == [f"Use {own_runtime().name} in chat"])
