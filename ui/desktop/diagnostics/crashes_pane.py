"""The "Recent crashes" tab, which lists what Windows' event log holds about the runtime and the GPUs."""

from __future__ import annotations  # so that the rules are imported only when the tab is shown

import asyncio
import datetime

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame

from engine import diagnostics
from engine.base import UserError, off_loop
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.findings import finding_text
from ui.desktop.widgets import PANE_MARGINS, Button, CopyButton, Label, Page, column, frame, refill, row

_ABOUT = (
    "These are the crashes of any program inside ONNX Runtime, DirectML or a graphics driver, and the resets of a GPU, "
    "from Windows' event log."
)


class CrashesPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._results = column(spacing=12)
        head = row(Label(_ABOUT, "muted", wrap=True), Button("Refresh", self._refresh, "refresh"))
        super().__init__(column(head, self._results, None, spacing=12, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        self._reading = self._controller.spawn_instead(self._reading, self._read())

    async def _read(self) -> None:
        try:
            crashes = await off_loop(lambda: diagnostics.recent_crashes())
            nothing = f"There were none in the last {diagnostics.CRASH_DAYS} days."
        except UserError as error:
            crashes, nothing = [], str(error)
        refill(self._results, [*map(_card, crashes)] or [Label(nothing, wrap=True)])


def _card(crash: diagnostics.LoggedCrash) -> QFrame:
    when = datetime.datetime.fromisoformat(crash.time).astimezone().strftime("%Y-%m-%d %H:%M")
    head = row(Label(f"{when} · {crash.what}", "small", wrap=True), CopyButton(lambda: crash.text, "Copy the entry"))
    cause = finding_text(crash.findings[0]) if crash.findings else Label("The cause is not known.")
    return frame(column(head, cause, spacing=4, margins=(14, 8, 14, 12)), "card")
