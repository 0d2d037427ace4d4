"""The System tab, which does what `dmlchat doctor` does, and on Windows helps to install the debug layers."""

from __future__ import annotations  # so that the check-up is imported only when it runs

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QGridLayout, QWidget

from engine import diagnostics, lab
from engine.base import UserError, off_loop
from engine.diagnostics import DEBUG_LAYER_PACKAGE, GRAPHICS_TOOLS_COMMAND, configured_feed, debug_layer_status
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.findings import finding_cards
from ui.desktop.dialogs import choose_file, choose_folder, confirm
from ui.desktop.slow_imports import import_tools
from ui.desktop.widgets import PANE_MARGINS, Button, CopyButton, Label, Page, clear, column, frame, refill, row

_ROLES = {
    "fine": "ok",
    "passed": "ok",
    "known bad": "danger",
    "failed": "danger",
    "unknown": "muted",
    "not run": "muted",
    "not tried": "muted",
}


class SystemPane(Page):
    def __init__(self, controller: Controller) -> None:
        self.check = Button("Run the check-up", lambda: self._begin(self._check_up), "stethoscope", "primary")
        self._activity, self._results = ActivityBar(self._on_cancel), column()
        self.layer_status = Label(wrap=True)
        self._layers = self._layers_card()
        self.copy = CopyButton(lambda: self.checkup.as_markdown() if self.checkup else "", "Copy", "")
        self.full = Button("Run the full check", lambda: self._begin(self._check_fully), "clipboard-check-outline")
        about_full = Label("Tries every GPU, provider and backend, in up to five minutes.", "muted", wrap=True)
        others = row(
            Button(
                "Check another Python…",
                lambda: choose_file(self, "Choose its python program", self.check_python),
                "language-python",
            ),
            Button(
                "Check an app's folder…",
                lambda: choose_folder(self, "Choose the folder with its .exe", self.check_folder),
                "folder-outline",
            ),
            None,
            self.copy,
        )
        text = Label(
            "Checks the installation, runs a built-in model on each device, and compares its result with the CPU's.",
            "muted",
            wrap=True,
        )
        super().__init__(
            column(
                row(text, self.check),
                row(about_full, self.full),
                others,
                self._activity,
                self._layers,
                self._results,
                None,
                spacing=12,
                margins=PANE_MARGINS,
            )
        )
        self._controller = controller
        self._task: asyncio.Task[None] | None = None
        self.checkup: diagnostics.Checkup | lab.FullCheck | None = None
        self._listing: asyncio.Task[None] | None = None
        self._layers.hide()

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        if self._listing is None:
            self._listing = self._controller.spawn(self._list_versions())
        with contextlib.suppress(UserError):  # without DirectML, the card about debug layers stays hidden
            self.layer_status.setText(str(debug_layer_status()))
            self._layers.show()

    def _layers_card(self) -> QFrame:
        choose = Button("Choose a file…", lambda: choose_file(self, "DirectML.Debug.dll, or its package", self.install))
        return frame(
            column(
                Label("Debug layers", "strong"),
                row(self.layer_status, Button("Download…", self._on_download_clicked, "download"), choose),
                row(
                    Label(
                        "Direct3D's layer comes with Graphics Tools. Install it in PowerShell, as administrator.",
                        wrap=True,
                    ),
                    CopyButton(lambda: GRAPHICS_TOOLS_COMMAND, "Copy the command", role=""),
                ),
                margins=14,
            ),
            "card",
        )

    def install(self, source: Path | None) -> None:
        """Install DirectML's debug layer from a file, or from a NuGet feed if `source` is None."""

        async def install() -> None:
            status = await self._controller.service.install_debug_layer(source, None, self._activity.show_progress)
            self.layer_status.setText(str(status))

        self._begin(install)

    def check_python(self, python: Path) -> None:
        async def check() -> None:
            await import_tools()
            devices = self._controller.service.devices
            self._show(await diagnostics.check_python(python, devices, self._activity.show_progress), str(python))

        self._begin(check)

    def check_folder(self, folder: Path) -> None:
        async def check() -> None:
            await import_tools()
            self._show(await off_loop(diagnostics.check_folder, folder, self._controller.service.devices), str(folder))

        self._begin(check)

    async def _list_versions(self) -> None:
        overview = await off_loop(lambda: diagnostics.overview(self._controller.service.devices))
        if self.checkup is None:
            self._show(overview)

    def _on_download_clicked(self) -> None:
        feed = configured_feed()
        question = f"Download {DEBUG_LAYER_PACKAGE} (about 200 MB) from {feed}? Microsoft's licence for it applies."
        confirm(self, "DirectML debug layer", question, "Download", lambda: self.install(None))

    def _begin(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            self.check.setEnabled(False)
            self.full.setEnabled(False)
            try:
                await work()
            finally:
                self._activity.show_progress(None)
                self.check.setEnabled(True)
                self.full.setEnabled(True)

        if self._task is None or self._task.done():
            self._task = self._controller.spawn(run())

    def _on_cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _check_up(self) -> None:
        await import_tools()
        self._show(await self._controller.service.check_up(self._activity.show_progress))

    async def _check_fully(self) -> None:
        await import_tools()
        self.checkup = checked = await self._controller.service.check_fully(self._activity.show_progress)
        clear(self._results)
        self._results.addWidget(Label(checked.summary, "danger" if checked.count("failed") else "ok"))
        for title, rows in itertools.groupby(checked.checks, lambda each: each.section):
            self._results.addWidget(_table(title, [(each.name, each.detail, each.status) for each in rows]))

    def _show(self, checkup: diagnostics.Checkup, subject: str | None = None) -> None:
        """Show a check-up of the app's own installation, or else of `subject`."""
        self.checkup = checkup
        widgets: list[QWidget] = [Label(subject, "strong", wrap=True)] if subject else []
        widgets += finding_cards(checkup.findings)
        if checkup.self_tests:
            widgets += [] if checkup.findings else [Label("No problem was found.", "ok")]
            widgets.append(_table("Self-test", [(test.name, test.result, test.status) for test in checkup.self_tests]))
        for title, rows in itertools.groupby(checkup.versions, lambda each: each.section):
            widgets.append(_table(title, [(r.name, f"{r.value}\n{r.reason}".strip(), r.verdict) for r in rows]))
        refill(self._results, widgets)


def _table(title: str, rows: list[tuple[str, str, str]]) -> QFrame:
    grid = QGridLayout()
    grid.setColumnMinimumWidth(0, 200)
    grid.setColumnStretch(1, 1)
    grid.setColumnMinimumWidth(2, 80)
    grid.setHorizontalSpacing(14)
    for index, (name, value, verdict) in enumerate(rows):
        cells = Label(name, "muted", wrap=" " in name), Label(value, wrap=True), Label(verdict, _ROLES[verdict])
        for position, cell in enumerate(cells):
            cell.setAlignment(Qt.AlignmentFlag.AlignTop)
            grid.addWidget(cell, index, position)
    return frame(column(Label(title, "strong"), grid, margins=14), "card")
