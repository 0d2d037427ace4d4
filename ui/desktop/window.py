"""The main window: the rail, the dropdowns, the current view and the side panel."""

import asyncio
from pathlib import Path

from PySide6.QtCore import QSize
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QMainWindow, QStackedWidget, QWidget

from engine.diagnostics.last_run import Run
from ui.desktop import dialogs
from ui.desktop.chat.view import ChatView
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.view import DiagnosticsView
from ui.desktop.lab.view import LabView
from ui.desktop.models.view import ModelsView
from ui.desktop.rail import Rail, RailButton
from ui.desktop.side_panel import SidePanel
from ui.desktop.theme import app_icon, theme
from ui.desktop.toolbar import Toolbar
from ui.desktop.widgets import Notice, column, frame, row


class Window(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.closed = asyncio.Event()
        self.controller = controller = Controller()
        theme().choose(controller.service.settings.values.theme)
        self.setWindowTitle("DML Chat")
        self.setAcceptDrops(True)
        self.setWindowIcon(app_icon())
        self.toolbar, self.notice, self.side = Toolbar(controller), Notice(), SidePanel(controller)
        self.chat, self.models = ChatView(controller), ModelsView(controller)
        self.diagnostics, self.lab = DiagnosticsView(controller), LabView(controller)
        self._buttons: dict[QWidget, RailButton] = {
            self.chat: RailButton("Chat", "message-text-outline"),
            self.models: RailButton("Models", "cube-outline"),
            self.diagnostics: RailButton("Diagnostics", "stethoscope"),
            self.lab: RailButton("Lab", "flask-outline"),
        }
        self._views = QStackedWidget()
        for number, (view, button) in enumerate(self._buttons.items(), 1):
            self._views.addWidget(view)
            button.clicked.connect(lambda _=False, view=view: self.show_view(view))
            QShortcut(QKeySequence(f"Ctrl+{number}"), self, button.click)
        middle = column(self.toolbar, column(self.notice, margins=(16, 8, 16, 0)), self._views, spacing=0)
        middle.setStretchFactor(self._views, 1)
        self.setCentralWidget(frame(row(Rail(controller, list(self._buttons.values())), middle, self.side, spacing=0)))
        self.resize(self.screen().availableSize().boundedTo(QSize(1240, 800)))

        QShortcut(QKeySequence("Esc"), self, self.chat.stop)
        QShortcut(QKeySequence.StandardKey.New, self, self.chat.ask_to_clear)
        controller.problem.connect(self.notice.show_text)
        controller.transfer_changed.connect(lambda progress: self.notice.hide() if progress else None)
        controller.report_requested.connect(self._on_report_requested)
        controller.lab_requested.connect(self._on_lab_requested)
        self.chat.turn_started.connect(self.notice.hide)
        self.chat.cleared.connect(self.side.forget_reply)
        self.chat.welcome.models_requested.connect(self._on_models_requested)
        controller.start()
        self.show_view(self.chat)

    def show_view(self, view: QWidget) -> None:
        self._buttons[view].setChecked(True)
        self._views.setCurrentWidget(view)
        view.setFocus()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        path = next(Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile())
        if self._views.currentWidget() is self.diagnostics and path.is_file():
            self.diagnostics.setCurrentWidget(self.diagnostics.explain)
            self.diagnostics.explain.open(path)
        elif self._views.currentWidget() is self.lab and path.is_file():
            self.lab.open(path)
        else:
            self.controller.add(path)

    def closeEvent(self, event: QCloseEvent) -> None:
        self.closed.set()
        super().closeEvent(event)

    def _on_models_requested(self) -> None:
        self.models.tabs.setCurrentWidget(self.models.catalog)
        self.show_view(self.models)

    def _on_lab_requested(self, run: Run | None) -> None:
        if run:
            self.lab.open_run(run)
        self.show_view(self.lab)

    def _on_report_requested(self, run: Run | None) -> None:
        from ui.desktop.diagnostics.report_dialog import ReportDialog

        async def open_dialog() -> None:
            await self.chat.finish_turn()  # a reply under way is stopped, and becomes the run to report
            dialogs.show(ReportDialog(self.controller, run or self.controller.service.run_to_report(), self))

        self.controller.spawn(open_dialog())
