"""The Matrix tab, which runs the open Case on combinations of runtimes, devices and options, and fills in a grid."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QCheckBox, QHeaderView, QLineEdit, QTableWidget, QTableWidgetItem

from engine.case import Case
from engine.diagnostics import Cell, arrange_matrix, matrix_as_markdown
from engine.lab import Job, for_runtimes, parse_variation, plan_cells, run_matrix, split_list
from ui.desktop import dialogs
from ui.desktop.lab.parts import LOOKS, OutcomeDialog, Pane
from ui.desktop.lab.workbench import Workbench
from ui.desktop.theme import theme
from ui.desktop.widgets import CopyButton, Label, column, field, frame, row, set_tooltip

_ABOUT = (
    "Runs the Case in every combination of the runtimes, devices and options below. Missing releases are installed. "
    "The next report of this Case includes the grid."
)
_TINT = 36  # the opacity of a cell's status colour, out of 255
_CELL_WIDTH = 150


class MatrixPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.runtimes = QLineEdit(placeholderText="For example: 0.6.0, 0.13.1, own")
        self.other = QLineEdit(placeholderText="For example: top_k=50,1000; context=512,4096")
        self.all_devices, self.optimization = QCheckBox("Every device"), QCheckBox("Every optimisation level")
        self.share_buffer = QCheckBox("Shared KV buffer on and off")
        self.adapter = QCheckBox("With and without adapters")
        self.table = QTableWidget()
        self.copy = CopyButton(lambda: matrix_as_markdown(self.cells), "Copy as Markdown", "")
        self.table.setAccessibleName("Results")
        self.table.setCornerButtonEnabled(False)
        set_tooltip(
            self.runtimes, "Releases of the runtime. \"own\" is the app's own. If this is empty, the Case's is used."
        )
        self.table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.table.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
        self.table.setTabKeyNavigation(False)
        self.table.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.table.horizontalHeader().setMinimumSectionSize(_CELL_WIDTH)
        self._grid = frame(
            column(self.table, row(Label("Click a cell to see its result and log.", "small"), None, self.copy))
        )
        boxes = row(
            column(self.all_devices, self.optimization), column(self.share_buffer, self.adapter), None, spacing=24
        )
        fields = row(field(self.runtimes, "Runtimes"), field(self.other, "Other options"), spacing=10)
        super().__init__(bench, _ABOUT, fields, boxes, start := row(None), self._grid, needs_case=True)
        self.start = self.start_button("Run", lambda: bench.begin_with_case(self._run))
        start.addWidget(self.start)
        for box in self.runtimes, self.other:
            box.returnPressed.connect(self.start.click)
        self.cells: list[Cell] = []
        self._grid.hide()
        self.table.cellClicked.connect(self._on_cell_chosen)
        self.table.cellActivated.connect(self._on_cell_chosen)
        bench.opened.connect(self._grid.hide)
        theme().changed.connect(self._render)

    async def _run(self, job: Job, case: Case) -> None:
        vary = dict(map(parse_variation, filter(str.strip, self.other.text().split(";"))))
        if self.optimization.isChecked():
            vary["optimization"] = ["none", "basic", "extended", "all"]
        if self.share_buffer.isChecked():
            vary["share_buffer"] = ["on", "off"]
        if self.adapter.isChecked():
            service = self.bench.controller.service
            vary["adapter"] = [
                "none",
                *([case.adapter] if case.adapter else await service.adapters_for(case.model.name)),
            ]
        devices = [device.id for device in job.devices.usable() if self.all_devices.isChecked()]
        case, notice = for_runtimes(case, split_list(self.runtimes.text()), vary)
        if notice:
            self.bench.noticed.emit(notice)
        self.cells = plan_cells(job, case, split_list(self.runtimes.text()), devices, vary)
        self._grid.show()
        await run_matrix(job, case, self.cells, self.bench.repeat, self._render)

    def _render(self) -> None:
        table, (rows, columns, places) = self.table, arrange_matrix(self.cells)
        table.setRowCount(len(rows))
        table.setColumnCount(len(columns))
        table.setVerticalHeaderLabels(rows)
        table.setHorizontalHeaderLabels([name.replace(", ", "\n") for name in columns])
        for (runtime, heading), cell in places.items():
            icon, colour = LOOKS[cell.status]
            item = QTableWidgetItem(theme().icon(icon, colour), cell.summary or cell.status)
            tint = QColor(getattr(theme().colours, colour))
            tint.setAlpha(0 if cell.status == "waiting" else _TINT)
            item.setBackground(tint)
            table.setItem(rows.index(runtime), columns.index(heading), item)
        height = 2 * table.fontMetrics().lineSpacing() + 16
        table.verticalHeader().setDefaultSectionSize(height)
        around = table.horizontalHeader().sizeHint().height() + table.horizontalScrollBar().sizeHint().height()
        table.setFixedHeight(len(rows) * height + around)

    def _on_cell_chosen(self, line: int, place: int) -> None:
        rows, columns, places = arrange_matrix(self.cells)
        if self.findChild(OutcomeDialog):  # a double click also counts as a click, and must not open two dialogs
            return
        if outcome := (cell := places[rows[line], columns[place]]).outcome:
            dialogs.show(OutcomeDialog(outcome, self))
        elif cell.summary:
            self.bench.noticed.emit(cell.summary)
