"""The "Explain a log" tab, which names the known failures in a log that the user pastes or opens."""

import asyncio
from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QPlainTextEdit

from engine import diagnostics
from engine.base import off_loop
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.findings import facts_grid, finding_cards
from ui.desktop.dialogs import choose_file
from ui.desktop.theme import theme
from ui.desktop.widgets import PANE_MARGINS, Button, Label, Page, clear, column, frame, refill, row

_SHOWN_CHARACTERS, _SHOWN_LINE_CHARACTERS = 100_000, 2000  # more would stall the window


class ExplainPane(Page):
    def __init__(self, controller: Controller) -> None:
        self.box = QPlainTextEdit(
            placeholderText="Paste an error, a log, a package list or an Event Viewer entry, or drop a minidump"
        )
        self.box.setAccessibleName("Log to explain")
        self.box.setFont(theme().code_font)
        self.box.setTabChangesFocus(True)
        self.box.setFixedHeight(170)
        self._results = column()
        hint = Label("The text is analysed on this computer, and is not sent anywhere.", "small", wrap=True)
        open_file = Button(
            "Open a file…",
            lambda: choose_file(self, "Open a log, a minidump or a report", self.open),
            "file-document-outline",
        )
        super().__init__(column(self.box, row(hint, open_file), self._results, None, margins=PANE_MARGINS))
        self._controller = controller
        self._explaining: asyncio.Task[None] | None = None
        self._pause = QTimer(self, singleShot=True, interval=250)
        self._pause.timeout.connect(lambda: self._begin(self.box.toPlainText()))
        self.box.textChanged.connect(self._pause.start)

    def open(self, path: Path) -> None:
        """Explain a file. The box shows only the start of a long one, but all of it is analysed."""

        def read_file() -> "diagnostics.Reading":
            with path.open("rb") as file:
                return diagnostics.read_input(file, path.name)

        async def read() -> None:
            reading = await off_loop(read_file)
            lines = reading.text[:_SHOWN_CHARACTERS].splitlines()
            self.box.setPlainText("\n".join(line[:_SHOWN_LINE_CHARACTERS] for line in lines))
            self._pause.stop()
            self._begin(reading.text, reading)

        self._controller.spawn(read())

    def _begin(self, text: str, reading: "diagnostics.Reading | None" = None) -> None:
        self._explaining = self._controller.spawn_instead(self._explaining, self._explain(text, reading))

    async def _explain(self, text: str, reading: "diagnostics.Reading | None") -> None:
        explanation = await diagnostics.explain_in_process(text) if text.strip() or reading else None
        if explanation is None:
            clear(self._results)
            return
        explanation = reading.completed(explanation) if reading else explanation
        refill(self._results, finding_cards(explanation.findings) or [Label(explanation.headline, "strong", wrap=True)])
        if facts := explanation.facts():
            self._results.addWidget(frame(column(facts_grid(facts), margins=14), "card"))
        steps = column(
            Label("What to do next", "strong"),
            *(Label(f"• {step}", wrap=True) for step in explanation.next_steps),
            margins=14,
        )
        if explanation.suggests_probe:
            model = explanation.clues.model or ""
            steps.addWidget(
                Button("Probe the model…", lambda: self._controller.probe_requested.emit(model), "flask-outline")
            )
        self._results.addWidget(frame(steps, "card"))
