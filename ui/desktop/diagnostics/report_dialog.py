"""The dialog that makes a bug report, and lets the user read each of its files before sharing it."""

import asyncio
import time
from collections.abc import Awaitable
from pathlib import Path

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication
from PySide6.QtWidgets import QCheckBox, QDialog, QListWidget, QPlainTextEdit, QWidget

from engine.base import UserError, describe, format_bytes, in_thread, off_loop
from engine.diagnostics import (
    ISSUE_NAME,
    Report,
    Run,
    model_files,
    render_report,
    repeat_sentence,
    report_headline,
    risk_of_repeating,
    write_report,
)
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.dialogs import choose_target
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, CopyButton, Dropdown, IconButton, Label, column, frame, row


class ReportDialog(QDialog):
    """Makes a report on `run`, or on a self-test if that is None, and saves it in the data folder.

    It starts as soon as it opens, unless repeating the run is risky. In that case it asks first. In place of a run, it
    takes a report that has been gathered. With `copy_issue`, the issue is copied once it is ready.
    """

    def __init__(
        self, controller: Controller, run: Run | Report | None, parent: QWidget, *, copy_issue: bool = False
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Report")
        self.resize(900, 620)
        self._controller, self._copy_issue = controller, copy_issue
        self._run = run if isinstance(run, Run) else None
        self._report = run if isinstance(run, Report) else None
        self._task: asyncio.Task[None] | None = None
        self._repeat = False
        self.files: dict[str, bytes] = {}
        self.path = controller.service.home / "reports" / f"dmlchat-report-{time.strftime('%Y%m%d-%H%M%S')}.zip"

        self.title, self.status = Label("Making a report", "heading", wrap=True), Label(role="muted", wrap=True)
        self.activity = ActivityBar(self.reject)
        self.allow = Button("Run it again", lambda: self._gather(repeat=True), "refresh")
        self.skip = Button("Report without running it", lambda: self._gather(repeat=False), role="primary")
        self._question = frame(row(self.skip, self.allow, None))
        self.names, self.preview = QListWidget(), QPlainTextEdit(readOnly=True)
        self.names.setAccessibleName("Files in the report")
        self.names.setFixedWidth(190)
        self.preview.setAccessibleName("The selected file")
        self.preview.setFont(theme().code_font)
        self.prompts = QCheckBox("Include prompts and replies")
        self.minidump = QCheckBox("Add a minidump (runs again; it can hold private text)")
        self.copy = CopyButton(lambda: self.files["summary.md"].decode(), "Copy summary", "")
        self.issue = CopyButton(lambda: self.files[ISSUE_NAME].decode(), "Copy as issue", "primary")
        self.model = Dropdown("The model in the report", 18)
        for text, part in (
            ("Without the model", None),
            ("With its graph, without weights", "graph"),
            ("With the whole model", "whole"),
        ):
            self.model.addItem(text, part)
        self._actions = frame(
            row(
                self.issue,
                self.copy,
                IconButton("Show in folder", "folder-outline", self._on_show_clicked),
                Button("Save as…", lambda: choose_target(self, "Save the report", self.path.name, self._save_as)),
            )
        )
        layout = column(self.title, self.status, self.activity, self._question, spacing=10, margins=20)
        layout.addLayout(row(self.names, self.preview), 1)
        layout.addLayout(column(row(self.model, 12, self.prompts, None), self.minidump))
        layout.addLayout(row(self._actions, None, Button("Close", self.reject)))
        self.setLayout(layout)
        self.names.currentTextChanged.connect(self._on_file_selected)
        self.prompts.toggled.connect(lambda: self._begin(self._pack()))
        self.model.activated.connect(lambda: self._begin(self._pack()))
        self.minidump.toggled.connect(lambda: self._gather(self._repeat))
        self.finished.connect(self._on_finished)
        self.minidump.hide()
        self._set_ready(False)
        if self._report:
            self._question.hide()
            self._begin(self._pack())
        elif risk := risk_of_repeating(self._run):
            self.status.setText(f"{risk} The report has the debug layers' logs only if it is run again.")
        else:
            self._gather(repeat=True)

    def _gather(self, repeat: bool) -> None:
        """Collect the report's contents and save them. With `repeat`, the Case first runs again with capture on."""

        async def gather() -> None:
            self._report = await self._controller.service.report(
                self._run,
                self.activity.show_progress,
                device=self._controller.device,
                repeat=repeat,
                minidump=self.minidump.isChecked(),
            )
            await self._pack()

        self._repeat = repeat
        self._question.hide()
        what = "The run is repeated" if self._run else "Nothing has run yet, so a self-test runs"
        is_repeated = repeat and not (self._run and self._run.program)
        self.status.setText(f"{what} with the debug layers and verbose logs on." if is_repeated else "")
        self._begin(gather())

    def _begin(self, work: Awaitable[None]) -> None:
        """Run `work` with the buttons disabled, and show in the dialog why it failed, if it does."""

        async def run_and_show() -> None:
            try:
                await work
            except (UserError, OSError) as error:
                self.status.setText(describe(error))
            except Exception as error:
                self.status.setText(f"The report failed through a bug in DML Chat: {error!r}")
                self._controller.bugs.report(error)
            self.activity.show_progress(None)
            self._set_ready(bool(self.files))

        self._set_ready(False)
        self._task = self._controller.spawn(run_and_show())

    async def _pack(self) -> None:
        """Turn the report into files, with or without the prompts, and then list them and save the zip."""
        report, include_prompts = self._report, self.prompts.isChecked()
        assert report
        service, part, model, problem = self._controller.service, self.model.currentData(), None, ""
        try:
            if part:
                model = await off_loop(
                    model_files, report, service.library, service.devices, part, with_inputs=include_prompts
                )
        except UserError as error:
            self.model.setCurrentIndex(0)
            problem = f"{error}\n"
        self.files = await off_loop(render_report, report, include_prompts=include_prompts, model=model)
        wants_issue, self._copy_issue = self._copy_issue and ISSUE_NAME in self.files, False
        selected = list(self.files).index(ISSUE_NAME) if wants_issue else max(0, self.names.currentRow())
        self.names.clear()
        self.names.addItems(list(self.files))
        self.names.setCurrentRow(min(selected, len(self.files) - 1))
        self.title.setText(report.findings[0].title if report.findings else report_headline(report))
        self.minidump.setVisible(
            self.minidump.isChecked() or bool(report.rerun and report.rerun.crash and report.rerun.crash.code)
        )
        self.issue.setVisible(ISSUE_NAME in self.files)
        self.prompts.setVisible(not report.program)
        self.prompts.setText("Include real inputs" if report.case.graph else "Include prompts and replies")
        await self._write(self.path)
        if wants_issue:
            QGuiApplication.clipboard().setText(self.files[ISSUE_NAME].decode())
        copied = "The issue is on the clipboard. Read it before you post it.\n" * wants_issue
        self.status.setText(f"{problem}{copied}{self.status.text()}")

    async def _write(self, path: Path) -> None:
        assert self._report
        await in_thread(lambda _: write_report(self.files, path))
        size = format_bytes(path.stat().st_size)
        self.status.setText(f"{repeat_sentence(self._report)} Nothing was uploaded.\nSaved as {path} ({size})")

    def _save_as(self, path: Path) -> None:
        self._begin(self._write(path))

    def _set_ready(self, ready: bool) -> None:
        for widget in self._actions, self.model, self.prompts, self.minidump:
            widget.setEnabled(ready)

    def _on_file_selected(self, name: str) -> None:
        content = self.files.get(name, b"")
        if name.endswith(".dmp"):
            self.preview.setPlainText("A minidump: a copy of the stacks. Private text has not been removed from it.")
        elif name.startswith("model/"):
            self.preview.setPlainText(f"One of the model's files, of {format_bytes(len(content))}.")
        else:
            self.preview.setPlainText(content.decode())

    def _on_show_clicked(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(self.path.parent))

    def _on_finished(self) -> None:
        if self._task:
            self._task.cancel()
