"""The "Your program" tab, which runs a command that the user types, and ends with its diagnosis and its report."""

from __future__ import annotations  # so that the tools are imported only when a program is run

import sys
from collections import deque
from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPlainTextEdit, QWidget

from engine import diagnostics, programs
from engine.base import Progress, UserError, describe, off_loop, words_of
from engine.inference import outcome_facts
from ui.desktop import dialogs
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.findings import facts_grid, finding_cards
from ui.desktop.slow_imports import import_tools
from ui.desktop.theme import theme
from ui.desktop.widgets import PANE_MARGINS, Button, Label, Page, clear, column, field, frame, refill, row

_ABOUT = (
    "Runs your own program, in Python, C# or C++, and says why it fails. It records the program's output, the DLLs "
    "that it loads and where it crashes. Nothing is sent anywhere."
)
_SHOWN_LINES, _SHOWN_CHARACTERS, _SHOWN_FRAMES, _REDRAW_MS = 300, 500, 8, 100


class CapturePane(Page):
    def __init__(self, controller: Controller) -> None:
        self.command = QLineEdit(placeholderText="python my_script.py")
        self.folder = QLineEdit(placeholderText="Your home folder")
        self.minidump = QCheckBox("Write a minidump if it crashes (it can hold private text)")
        self.start = Button("Run", self._on_run_clicked, "play", "primary")
        self.output = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.input = QLineEdit(placeholderText="Type the program's input, and press Enter")
        self._activity, self._results = ActivityBar(self._on_stop_clicked), column(spacing=12)
        self.output.setAccessibleName("The program's output")
        self.output.setFont(theme().code_font)
        self.output.setMaximumBlockCount(_SHOWN_LINES)
        self.output.setFixedHeight(170)
        self.input.setAccessibleName("The program's input")
        browse = Button(
            "Choose…",
            lambda: dialogs.choose_folder(self, "The folder to run it in", lambda path: self.folder.setText(str(path))),
            "folder-outline",
        )
        place = column(Label("Run it in", "caption"), row(self.folder, browse), spacing=3)
        self.folder.setAccessibleName("Run it in")
        controls = field(self.command, "Command"), place, row(self.minidump, None, self.start)
        super().__init__(
            column(
                Label(_ABOUT, "muted", wrap=True),
                *controls,
                self._activity,
                self._results,
                self.output,
                self.input,
                None,
                spacing=12,
                margins=PANE_MARGINS,
            )
        )
        self._controller = controller
        self._watcher: programs.Watcher | None = None
        self._unshown: deque[str] = deque(maxlen=_SHOWN_LINES)  # a program can write faster than a window can draw
        self._redraw = QTimer(self, interval=_REDRAW_MS)
        self.report: diagnostics.Report | None = None
        self._redraw.timeout.connect(self._show_output)
        self.command.returnPressed.connect(self.start.click)
        self.input.returnPressed.connect(self._on_input)
        self.minidump.setVisible(sys.platform == "win32")
        self.output.hide()
        self.input.hide()

    def _on_run_clicked(self) -> None:
        self._set_running(True)
        self._controller.spawn(self._run())

    def _on_stop_clicked(self) -> None:
        if self._watcher:
            self._watcher.stop()

    def _on_input(self) -> None:
        if self._watcher:
            self._controller.spawn(off_loop(self._watcher.send, self.input.text()))
        self.input.clear()

    async def _run(self) -> None:
        self.report = None
        clear(self._results)
        self.output.clear()
        try:
            await import_tools()
            self._watcher = watcher = programs.Watcher(list(words_of(self.command.text())))
            watcher.working_folder = Path(self.folder.text().strip(' "') or Path.home())
            watcher.minidump, watcher.takes_input = self.minidump.isChecked(), True
            watcher.on_line = lambda line: self._unshown.append(line.text[:_SHOWN_CHARACTERS])
            self._activity.show_progress(Progress("The program is running"))
            self.report = await self._controller.service.capture(watcher, self._activity.show_progress)
            widgets = self._diagnosis(self.report)
        except (UserError, OSError) as error:
            widgets = [Label(describe(error), "danger", wrap=True)]
        finally:
            self._watcher = None
            self._set_running(False)
        refill(self._results, widgets)

    def _set_running(self, is_running: bool) -> None:
        self._show_output()
        self.start.setEnabled(not is_running)
        self.input.setVisible(is_running)
        self.output.setVisible(is_running or not self.output.document().isEmpty())
        self._redraw.start() if is_running else self._redraw.stop()
        if not is_running:
            self._activity.show_progress(None)

    def _show_output(self) -> None:
        if lines := [self._unshown.popleft() for _ in range(len(self._unshown))]:
            self.output.appendPlainText("\n".join(lines))

    def _diagnosis(self, report: diagnostics.Report) -> list[QWidget]:
        from ui.desktop.diagnostics.report_dialog import ReportDialog  # which needs the tools

        outcome, program = report.original, report.program
        assert outcome and program
        facts = {name: value for name, value in outcome_facts(outcome).items() if name != "Stage"} | {
            "Model": outcome.model,
            "Native stack": "\n".join(outcome.crash.native_stack[:_SHOWN_FRAMES]) if outcome.crash else None,
            "Handled, so not the cause": "\n".join(program.handled[:3]),
            **(report.layer_steps if outcome.status != "ok" else {}),
        }
        buttons = row(
            Button(
                "Show the report",
                lambda: dialogs.show(ReportDialog(self._controller, report, self.window())),
                "file-document-outline",
                "primary",
            )
        )
        if report.case.graph and outcome.status != "ok":
            buttons.addWidget(
                Button("Probe the model", lambda: self._controller.probe_requested.emit(outcome.model), "flask-outline")
            )
        buttons.addStretch()
        title = Label(diagnostics.report_headline(report), "heading", wrap=True)
        notices = (Label(notice, wrap=True) for notice in outcome.notices)
        head = frame(column(title, *notices, buttons, margins=14), "card")
        loaded = [
            Label(f"{path} ({version or 'no version'})", "small", wrap=True)
            for path, version in outcome.libraries.items()
        ]
        details = column(
            facts_grid(facts), *([Label("What it loaded", "strong"), *loaded] if loaded else []), spacing=4, margins=14
        )
        return [head, *finding_cards(outcome.findings[:3]), frame(details, "card")]
