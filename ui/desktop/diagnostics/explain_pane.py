"""The "Explain a log" tab, which names the known failures in a log that the user pastes or opens."""

from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QPlainTextEdit

from engine.base import in_thread, off_loop
from engine.diagnostics import explain_log, read_log
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.findings import finding_cards
from ui.desktop.dialogs import choose_file
from ui.desktop.theme import theme
from ui.desktop.widgets import PANE_MARGINS, Button, Label, Page, clear, column, row

_SHOWN_CHARACTERS = 200_000


class ExplainPane(Page):
    def __init__(self, controller: Controller) -> None:
        self.box = QPlainTextEdit(placeholderText="Paste an error, a log or a pip list, from Python, C# or C++")
        self.box.setAccessibleName("Log to explain")
        self.box.setFont(theme().code_font)
        self.box.setTabChangesFocus(True)
        self.box.setFixedHeight(170)
        self._results = column()
        hint = Label("The text is analysed on this computer, and is not sent anywhere.", "small", wrap=True)
        open_file = Button("Open a log…", lambda: choose_file(self, "Open a log", self.open), "file-document-outline")
        super().__init__(column(self.box, row(hint, open_file), self._results, None, margins=PANE_MARGINS))
        self._controller = controller
        self._text = ""
        self._pause = QTimer(self, singleShot=True, interval=250)
        self._pause.timeout.connect(lambda: controller.spawn(self._explain(self.box.toPlainText())))
        self.box.textChanged.connect(self._pause.start)

    def open(self, path: Path) -> None:
        """Explain a log file. The box shows only the start of a long one, but all of it is analysed."""

        def read_file() -> str:
            with path.open("rb") as file:
                return read_log(file, path.name)

        async def read() -> None:
            text = await off_loop(read_file)
            self.box.setPlainText(text[:_SHOWN_CHARACTERS])
            self._pause.stop()
            await self._explain(text)

        self._controller.spawn(read())

    async def _explain(self, text: str) -> None:
        self._text = text
        explanation = await in_thread(lambda _: explain_log(text))
        if text is not self._text:
            return  # the text has changed meanwhile, so this result is out of date
        clear(self._results)
        for card in finding_cards(explanation.findings):
            self._results.addWidget(card)
        if text.strip() and not explanation.findings:
            self._results.addWidget(Label("No known failure was found in this text.", "strong"))
        for code in explanation.codes:
            self._results.addWidget(Label(f"{code.name}: {code.meaning}", "muted", wrap=True))
