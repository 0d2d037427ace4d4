"""The base class of the Lab's tabs, and the cards, grids and buttons that they show their results with."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import (
    QDialog,
    QFrame,
    QGridLayout,
    QLayout,
    QLineEdit,
    QPlainTextEdit,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from engine.case import Outcome
from engine.inference import outcome_facts, outcome_headline
from engine.lab import Job
from ui.desktop import dialogs
from ui.desktop.diagnostics.findings import facts_grid, finding_text, shortened
from ui.desktop.diagnostics.report_dialog import ReportDialog
from ui.desktop.lab.workbench import Workbench
from ui.desktop.theme import theme
from ui.desktop.widgets import (
    PANE_MARGINS,
    Button,
    CopyButton,
    Icon,
    IconButton,
    Item,
    Label,
    Page,
    caption_for,
    column,
    frame,
    refill,
    row,
)

# The icon and the colour for each status. Each has an icon of its own, so that colour is never the only cue.
LOOKS = {
    "ok": ("check-circle-outline", "ok"),
    "error": ("alert-outline", "warning"),
    "wrong": ("not-equal-variant", "danger"),
    "crash": ("close-octagon-outline", "danger"),
    "hang": ("timer-sand", "danger"),
    "invalid-input": ("help-circle-outline", "warning"),
    "running": ("play-outline", "accent"),
    "waiting": ("dots-horizontal", "muted"),
    "skipped": ("debug-step-over", "muted"),
}
_SHOWN_LINES = 3000


class Pane(Page):
    """One tab of the Lab: a sentence about what it does, then its controls, then its results.

    If it `needs_case`, the view moves the one CaseBar into its `case_slot` while it is showing, and its results are
    cleared when another Case is opened.
    """

    def __init__(self, bench: Workbench, about: str, *controls: Item, needs_case: bool = False) -> None:
        self.case_slot, self.results = column(), column(spacing=12)
        content = column(Label(about, "muted", wrap=True), self.case_slot, *controls, self.results, None, spacing=12)
        content.setContentsMargins(*PANE_MARGINS)
        super().__init__(content)
        self.bench, self.needs_case = bench, needs_case
        if needs_case:
            bench.opened.connect(self.show_results)

    def start_button(self, text: str, on_click: Callable[[], object], icon: str = "play") -> Button:
        """Return the button that starts this tab's job. It is disabled while a job runs or a needed Case is missing."""
        button, bench = Button(text, on_click, icon, "primary"), self.bench

        def refresh() -> None:
            button.setEnabled(not bench.is_busy and (bench.subject is not None or not self.needs_case))

        bench.progressed.connect(refresh)
        bench.opened.connect(refresh)
        refresh()
        return button

    def issue_buttons(self, job: Job) -> list[Button]:
        """Return the button that writes up a finished job for the runtime's makers, if it found a failure."""
        run, controller = job.concluded, self.bench.controller
        if not (run and run.outcome and run.outcome.status != "ok"):
            return []
        return [
            Button(
                "Copy as issue",
                lambda: dialogs.show(ReportDialog(controller, run, self.window(), copy_issue=True)),
                "content-copy",
            )
        ]

    def show_results(self, *widgets: QWidget) -> None:
        """Replace the results with these widgets. Without any, clear them."""
        refill(self.results, widgets)


def at_bottom(widget: QWidget) -> QVBoxLayout:
    """Put an empty caption above a widget, so that it lines up with the captioned fields beside it."""
    widget.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Preferred)
    return column(Label(role="caption"), widget, spacing=3)


def file_field(box: QLineEdit, caption: str) -> QVBoxLayout:
    """Return a captioned field for a file's path, with a button that chooses the file."""

    def choose() -> None:
        dialogs.choose_file(box.window(), caption, lambda path: box.setText(str(path)))

    box.setAccessibleName(caption)
    button = IconButton(f"Choose: {caption}", "folder-outline", choose)
    return column(caption_for(box, "caption"), row(box, button, spacing=2), spacing=3)


def path_in(box: QLineEdit) -> Path | None:
    """Return the path in a field, without the quotation marks that Explorer's "Copy as path" adds."""
    return Path(text) if (text := box.text().strip(' "')) else None


def result_card(status: str, title: str, lines: Iterable[str] = (), *more: Item) -> QFrame:
    """Return a card with the icon for `status`, a title, lines of text, and any `more` widgets or layouts."""
    head = row(Icon(*LOOKS[status], size=22), Label(shortened(title), "heading", wrap=True), spacing=10)
    body = (Label(shortened(line), wrap=True) for line in lines)
    return frame(column(head, *body, *more, spacing=8, margins=14), "card")


def grid_of(header: Sequence[str], rows: Iterable[tuple[str | None, Sequence[str]]]) -> QGridLayout:
    """Return a table. Each row is a status, shown as an icon unless it is None, and the texts of its cells.

    The last column takes the spare width.
    """
    grid = QGridLayout()
    grid.setHorizontalSpacing(14)
    grid.setVerticalSpacing(6)
    for place, name in enumerate(header, 1):
        grid.addWidget(Label(name, "caption"), 0, place)
    for line, (status, texts) in enumerate(rows, 1):
        if status:
            grid.addWidget(Icon(*LOOKS[status]), line, 0, Qt.AlignmentFlag.AlignTop)
        for place, text in enumerate(texts, 1):
            wraps = place == len(texts) or len(text) > 28
            grid.addWidget(Label(shortened(text), wrap=wraps), line, place, Qt.AlignmentFlag.AlignTop)
    grid.setColumnStretch(len(header), 1)
    return grid


def card(title: str, *items: Item) -> QFrame:
    return frame(column(Label(title, "strong", wrap=True), *items, margins=14), "card")


def text_box(name: str, text: str, height: int | None = None) -> QPlainTextEdit:
    box = QPlainTextEdit(text, readOnly=True)
    box.setAccessibleName(name)
    box.setFont(theme().code_font)
    box.setTabChangesFocus(True)
    if height:
        box.setFixedHeight(height)
    return box


def folder_button(folder: Path) -> Button:
    return Button("Show in folder", lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(folder)), "folder-outline")


def outcome_grid(outcome: Outcome) -> QLayout:
    """Return a grid with the facts of a run, its runtime and its reply."""
    return facts_grid({"Runtime": outcome.runtime, **outcome_facts(outcome), "Reply": outcome.text})


def log_button(outcome: Outcome, text: str = "Show the log") -> Button:
    button: Button = Button(text, lambda: dialogs.show(OutcomeDialog(outcome, button.window())), "text-box-outline")
    return button


class OutcomeDialog(QDialog):
    """Shows how a run ended, its likeliest cause if it failed, and the end of the worker's log."""

    def __init__(self, outcome: Outcome, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Result and log")
        self.resize(theme().widened(860), 600)
        log = "\n".join(map(str, outcome.log[-_SHOWN_LINES:]))
        self.log = text_box("The runtime's log", log)
        self.log.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        cause = [finding_text(finding) for finding in outcome.findings[:1]]
        summary = result_card(outcome.status, outcome_headline(outcome), (), *cause, outcome_grid(outcome))
        buttons = row(CopyButton(lambda: log, "Copy the log", ""), None, Button("Close", self.reject))
        layout = column(summary, self.log, buttons, spacing=12, margins=20)
        layout.setStretchFactor(self.log, 1)
        self.setLayout(layout)
