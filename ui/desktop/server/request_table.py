"""The table of the server's latest requests, with the newest at the top, and below it the remarks on one of them."""

import time
from functools import partial

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QColor, QShowEvent
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QTableWidget, QTableWidgetItem, QWidget

from ui.desktop.server.control import ServerControl
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, column
from ui.server.request_log import Entry

# The heading of each column, and its width in digits. The columns with 0 share the width that is left.
_COLUMNS = {"Time": 8, "Model": 0, "Device": 0, "Tokens": 15, "Seconds": 7, "Result": 12, "": 8}
_RESULT, _BUTTON = len(_COLUMNS) - 2, len(_COLUMNS) - 1
_COLOURS = {"failed": "danger", "refused": "warning", "running": "accent", "cancelled": "muted", "waiting": "muted"}
_INTERVAL_MS = 250  # drawing at every change would take processor time from the worker
_NONE_YET = "Requests appear here as they arrive. Their text is never shown, and by default it is not saved."


class RequestTable(QWidget):
    def __init__(self, server: ServerControl) -> None:
        super().__init__()
        self._server, self._shown = server, list[tuple[Entry, list[str]]]()
        self.table, self.remarks = QTableWidget(0, len(_COLUMNS)), Label(_NONE_YET, "muted", wrap=True)
        self.table.setAccessibleName("Requests")
        self.table.setHorizontalHeaderLabels(list(_COLUMNS))
        self.table.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        self.table.horizontalHeader().setMinimumSectionSize(72)
        self.table.verticalHeader().hide()
        self.table.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.table.setTabKeyNavigation(False)
        self.table.setShowGrid(False)
        self.table.setWordWrap(False)
        self.table.setMinimumHeight(160)
        self.setLayout(column(self.table, self.remarks))
        self._clock = QTimer(self, singleShot=True, interval=_INTERVAL_MS)
        self._clock.timeout.connect(self._refresh)
        server.requests_changed.connect(self._on_requests_changed)
        self.table.itemSelectionChanged.connect(self._show_remarks)
        theme().changed.connect(self._restyle)
        self._restyle()

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _on_requests_changed(self) -> None:
        if self.isVisible() and not self._clock.isActive():
            self._clock.start()

    def _restyle(self) -> None:
        """Size the rows and the columns for the text size, and colour the rows for the theme."""
        digit, header = self.fontMetrics().horizontalAdvance("0"), self.table.horizontalHeader()
        for index, digits in enumerate(_COLUMNS.values()):
            header.setSectionResizeMode(
                index, QHeaderView.ResizeMode.Fixed if digits else QHeaderView.ResizeMode.Stretch
            )
            header.resizeSection(index, digits * digit + 20)
        self.table.verticalHeader().setDefaultSectionSize(2 * self.fontMetrics().lineSpacing() + 14)
        for at, (entry, _) in enumerate(self._shown):
            self._fill(at, entry)

    def _refresh(self) -> None:
        """Rows are added and removed one by one, so that the selection and the buttons stay with their requests."""
        entries = list(self._server.log.entries)
        kept, known = set(entries), {entry for entry, _ in self._shown}
        for at in reversed([at for at, (entry, _) in enumerate(self._shown) if entry not in kept]):
            del self._shown[at]
            self.table.removeRow(at)
        for entry in (entry for entry in entries if entry not in known):
            self._shown.insert(0, (entry, []))
            self.table.insertRow(0)
        for at, (entry, cells) in enumerate(self._shown):
            if cells != _cells(entry):
                self._fill(at, entry)
        self._show_remarks()

    def _fill(self, at: int, entry: Entry) -> None:
        self._shown[at] = entry, (cells := _cells(entry))
        for index, text in enumerate(cells):
            item = QTableWidgetItem(text)
            if index == _RESULT:
                item.setForeground(QColor(getattr(theme().colours, _COLOURS.get(entry.state, "ok"))))
            self.table.setItem(at, index, item)
        if entry.run and not self.table.cellWidget(at, _BUTTON):
            report = partial(self._server.controller.report_requested.emit, entry.run)
            self.table.setCellWidget(at, _BUTTON, Button("Report", report, "bug-outline", "flat"))

    def _show_remarks(self) -> None:
        """Show the remarks on the selected request, or else on the latest one that has any."""
        selected = [index.row() for index in self.table.selectionModel().selectedRows()]
        entries = [self._shown[at][0] for at in selected] or [entry for entry, _ in self._shown if entry.remarks]
        if entries:
            entry, where = entries[0], filter(None, [entries[0].model, entries[0].device])
            self.remarks.setText(f"{_cells(entry)[0]}  {' '.join(entry.remarks) or ' on '.join(where)}")
        else:
            self.remarks.setText("" if self._shown else _NONE_YET)


def _cells(entry: Entry) -> list[str]:
    counts = {"in": entry.prompt_tokens, "out": entry.output_tokens}
    tokens = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    return [
        time.strftime("%H:%M:%S", time.localtime(entry.arrived_at)),
        f"{entry.model or '–'}\n{entry.route}",
        entry.device or "",
        tokens + (f"\n{entry.reused_tokens:,} cached" if entry.reused_tokens else ""),
        "" if entry.seconds is None else f"{entry.seconds:.2f}",
        entry.state.capitalize() + (f" ({entry.status})" if entry.state in ("refused", "failed") else ""),
    ]
