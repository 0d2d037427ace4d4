"""The "Live log" tab, which shows the log of chat's workers as it arrives, with filters and a search."""

from typing import get_args

from PySide6.QtCore import QTimer
from PySide6.QtGui import QColor, QShowEvent, QSyntaxHighlighter
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPlainTextEdit, QWidget

from engine.case import LogLine, Severity
from engine.events import Event, Logged
from engine.inference import TAIL_LINES, WorkerLog
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import PANE_MARGINS, CopyButton, Dropdown, Label, column, row

_SEVERITIES = get_args(Severity)
_SEVERITY_COLOURS = {"error": "danger", "warning": "warning", "verbose": "muted"}


class _Highlighter(QSyntaxHighlighter):
    """Colours each line by its severity, which is the line's second word."""

    def highlightBlock(self, text: str) -> None:
        severity = "".join(text.split(maxsplit=2)[1:2])
        if colour := _SEVERITY_COLOURS.get(severity):
            self.setFormat(0, len(text), QColor(getattr(theme().colours, colour)))


class LogPane(QWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._log = WorkerLog()
        self._unshown: list[LogLine] | None = None  # the lines still to append, or None to draw the whole log again
        self.capture = QCheckBox("Keep capture on during chat")
        self.capture.setChecked(controller.service.host.options.capture)
        self.source, self.severity = Dropdown("Source", characters=9), Dropdown("Lowest severity", characters=9)
        self.source.addItem("All sources")
        self.severity.addItems(["All levels", "Info and up", "Warnings and up", "Errors"])
        self.search = QLineEdit(placeholderText="Search the log", clearButtonEnabled=True)
        self.search.setAccessibleName("Search the log")
        self.text = QPlainTextEdit(readOnly=True, placeholderText="Nothing here yet. Lines arrive while a model runs.")
        self.text.setAccessibleName("Log")
        self.text.setFont(theme().code_font)
        self.text.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._highlighter = _Highlighter(self.text.document())
        hint = Label(
            "Capture switches on debug layers and verbose logs, from the next message on. It slows the model down.",
            "small",
            wrap=True,
        )
        filters = row(self.source, self.severity, self.search, CopyButton(self.text.toPlainText, role=""))
        self.setLayout(
            column(column(self.capture, hint, spacing=2), filters, self.text, spacing=10, margins=PANE_MARGINS)
        )
        self._frame = QTimer(self, singleShot=True, interval=100)
        self._frame.timeout.connect(self._draw)
        self.capture.toggled.connect(controller.set_capture)
        for changed in self.source.currentIndexChanged, self.severity.currentIndexChanged, self.search.textChanged:
            changed.connect(self._redraw)
        controller.happened.connect(self._on_event)
        theme().changed.connect(self._highlighter.rehighlight)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._redraw()

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, Logged):
            return
        self._log.append(event.line)
        if self.source.findText(event.line.source) < 0:
            self.source.addItem(event.line.source)
        if self.isVisible():
            if self._unshown is not None:
                self._unshown.append(event.line)
            if not self._frame.isActive():
                self._frame.start()

    def _redraw(self) -> None:
        self._unshown = None
        self._draw()

    def _draw(self) -> None:
        if self._unshown is None or self.text.blockCount() + len(self._unshown) > 2 * TAIL_LINES:
            self.text.setPlainText(self._filtered(self._log.lines()))
            self.text.verticalScrollBar().setValue(self.text.verticalScrollBar().maximum())
        elif added := self._filtered(self._unshown):
            self.text.appendPlainText(added)
        self._unshown = []

    def _filtered(self, lines: list[LogLine]) -> str:
        source = self.source.currentText() if self.source.currentIndex() else None
        severities, wanted = _SEVERITIES[self.severity.currentIndex() :], self.search.text().casefold()
        return "\n".join(
            str(line)
            for line in lines
            if line.severity in severities and source in (None, line.source) and wanted in line.text.casefold()
        )
